"""How an MoE layer's tokens reach its experts.

Without an exchange they are all local. `AllReduce`, `expert_parallel.AllToAll` and
`workers.FFNWorkers` spread them over devices, as their `placement` says.
"""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.ops import Implementation, Routing
from moe_jax.ops.core.target import NO_HINTS, Hints
from moe_jax.ops.products import held_ffn
from moe_jax.parallel.meshes import Axes
from moe_jax.parallel.placement import Placement
from moe_jax.quant import Weight

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """Routed experts as a function. It is a pytree whose leaves all have the experts on axis 0."""

    gate: Weight
    up: Weight
    down: Weight
    activation_group: int | None = dataclasses.field(metadata=STATIC)
    implementation: Implementation = dataclasses.field(metadata=STATIC)

    def __call__(
        self, x: Float[Array, "T H"], routing: Routing, hints: Hints = NO_HINTS
    ) -> Float[Array, "T H"]:
        stacks, group = (self.gate, self.up, self.down), self.activation_group
        return held_ffn(x, routing, stacks, group, self.implementation, hints)


class Exchange(Protocol):
    """A pytree, so that another placement needs no new compilation."""

    def __call__(self, x: Float[Array, "T H"], routing: Routing, experts: Experts) -> Any:
        """Each token's weighted sum of its experts, or the message that asks for it."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AllReduce:
    """Inside `shard_map`, where every device has every token, each runs the experts that it holds.

    The result is this device's term. The caller's all-reduce adds the shared experts' terms too.
    """

    placement: Placement
    axes: Axes = dataclasses.field(metadata=STATIC)

    def __call__(self, x: Array, routing: Routing, experts: Experts) -> Array:
        holders, ids = self.placement.locate(routing.experts, jnp.arange(len(x))[:, None])
        ids = jnp.where(holders == lax.axis_index(self.axes), ids, -1)
        return experts(x, Routing(ids, routing.weights), Hints(1 / self.placement.num_workers))

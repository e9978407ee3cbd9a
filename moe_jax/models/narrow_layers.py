"""The layers that change when a device holds only its share of them."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from moe_jax.models.sharding import Sharding
from moe_jax.nn import MLA, MoE
from moe_jax.nn.basic import MLP, Frozen, Linear
from moe_jax.ops import Routing


class NarrowMoE(MoE):
    """Some of the experts and of the shared expert's columns. The devices' results add up.

    Attention leaves every token on every device, so none has to be sent to its experts.
    """

    def __init__(self, hidden: int, sharding: Sharding, *, num_shared: int, **options: Any):
        super().__init__(hidden, **options)  # The shared expert follows, narrower.
        self.axes = sharding.axes
        self.placement: nnx.Variable = Frozen(())  # Set on loading, like the weights.
        if width := sharding.share.shared_width:
            init, dtype, rngs = options["kernel_init"], options["param_dtype"], options["rngs"]
            self.shared = nnx.data(MLP(hidden, width, init, dtype, rngs))

    def _experts(self, rows: Array, routing: Routing) -> Array:
        turn = jnp.arange(len(rows))[:, None]
        holders, ids = self.placement.get_value().locate(routing.experts, turn)
        ids = jnp.where(holders == lax.axis_index(self.axes), ids, -1)
        return super()._experts(rows, Routing(ids, routing.weights))


class NarrowMLA(MLA):
    """MLA without a compressed query, where `q_kv` would mix weights that are split and whole."""

    def __init__(self, hidden: int, **options: Any):
        super().__init__(hidden, **options)
        common = options["kernel_init"], options["param_dtype"], options["rngs"]
        self.q_kv = Linear(hidden, self.kv_rank + self.rotary.width, *common)
        self.q = Linear(hidden, self.num_heads * (self.nope_dim + self.rotary.width), *common)

    def _queries(self, x: Array, projected: Array) -> Array:
        return self.q(x)

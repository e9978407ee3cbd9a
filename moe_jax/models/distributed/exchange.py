"""How tokens reach the experts when every device has the rest of the model."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.ops import Routing
from moe_jax.parallel.exchange import AllReduce, Experts
from moe_jax.parallel.expert_parallel import AllToAll, exchange_own_tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AllToAllIfSplit(AllToAll):
    """Inside the decoder's `shard_map`. In `Decoder.step` no token travels: all have them all."""

    def __call__(self, x: Array, routing: Routing, experts: Experts) -> Array:
        is_split = not jax.typeof(x).manual_axis_type.varying.isdisjoint(self.axes)
        if is_split and self.placement.num_workers > 1:
            return exchange_own_tokens((x, routing.experts, routing.weights), experts, self)
        term = AllReduce(self.placement, self.axes)(x, routing, experts)
        return lax.psum(term.astype(jnp.float32), self.axes)

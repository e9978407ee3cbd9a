"""DeepSeek Sparse Attention's indexer, which chooses the tokens that a query attends to."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import Linear, RMSNorm, check_sizes, unless_pallas
from moe_jax.nn.rotary import Rotary
from moe_jax.ops import Implementation

_KEY_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Indexer:
    """The settings of an indexer, for `MLA(indexer=)`. The defaults are DeepSeek-V3.2's.

    Attributes:
        top_k: how many tokens each query attends to.
        head_dim: of its queries and its one key. The first `rope_dim` features are rotated.
        rope_interleaved: as in `MLA`, whose own setting may differ.
    """

    top_k: int = 2048
    num_heads: int = 64
    head_dim: int = 128
    rope_interleaved: bool = False

    def __post_init__(self) -> None:
        check_sizes(top_k=self.top_k, num_heads=self.num_heads, head_dim=self.head_dim)


class IndexFeatures(NamedTuple):
    q: Float[Array, "*T J D"]
    weights: Float[Array, "*T J"]
    k: Float[Array, "*T D"]


class IndexProjections(nnx.Module):
    """An indexer's weights. No gradient goes through them to their inputs."""

    implementation: Implementation = None

    def __init__(
        self,
        settings: Indexer,
        hidden: int,
        q_rank: int,
        rotary: Rotary,
        init: Initializer,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ):
        heads, width = settings.num_heads, settings.head_dim
        if width < rotary.width:
            raise ValueError(f"the indexer's head_dim={width} is less than rope_dim={rotary.width}")
        self.settings = settings
        self.rotary = dataclasses.replace(rotary, interleaved=settings.rope_interleaved)
        self.q = Linear(q_rank, heads * width, init, param_dtype, rngs)
        self.k = Linear(hidden, width, init, param_dtype, rngs)
        self.k_norm = RMSNorm(width, _KEY_EPS, jnp.float32, param_dtype)
        self.k_bias: nnx.Variable = nnx.Param(jnp.zeros(width, param_dtype))
        self.head_weights = Linear(hidden, heads, init, jnp.float32, rngs)

    def __call__(
        self, x: Float[Array, "*T H"], q_latent: Float[Array, "*T R"], positions: Int[Array, "*T"]
    ) -> IndexFeatures:
        (x, q_latent), how = lax.stop_gradient((x, q_latent)), self.implementation
        heads, width = self.settings.num_heads, self.settings.head_dim
        q = self.rotary(self.q(q_latent).reshape(*x.shape[:-1], heads, width), positions, how)
        k = self._layer_norm(self.k(x, jnp.float32)).astype(x.dtype)
        k = self.rotary(k[..., None, :], positions, how)[..., 0, :]
        weights = self.head_weights(x.astype(jnp.float32)) * (heads * width) ** -0.5
        return IndexFeatures(q, weights, k)

    def _layer_norm(self, k: Array) -> Array:
        # XLA's sums depend on the batch's shape, and those of the ops do not.
        shares, how = (
            jnp.full((k.shape[-1], 1), 1 / k.shape[-1]),
            unless_pallas(self.implementation),
        )
        mean = ops.matmul(k, shares, implementation=how)
        return self.k_norm(k - mean) + self.k_bias[...].astype(jnp.float32)


def rows_as_sequences(batch: int, length: int) -> dict[str, Array | int]:
    """The paged ops' keywords for arrays [B, T, ...] as caches, in which each row is one page."""
    lens = jnp.full(batch, length)
    table = jnp.arange(batch)[:, None]
    return {"block_table": table, "kv_lens": lens, "q_lens": lens, "max_q_len": length}


def choose_in_segments(
    features: IndexFeatures,
    segment_ids: Int[Array, "B T"] | None,
    top_k: int,
    implementation: Implementation,
) -> Int[Array, "B T K"]:
    """`choose_tokens` with no cache. A segment's tokens need not be next to each other."""
    batch, length = features.k.shape[:2]

    def choose(features: IndexFeatures, starts: Array | None) -> Array:
        q, weights = (lax.collapse(a, 0, 2) for a in features[:2])
        options = {"top_k": top_k, "starts": starts, "implementation": implementation}
        chosen = ops.choose_tokens(
            q, weights, features.k, **options, **rows_as_sequences(batch, length)
        )  # type: ignore[arg-type]
        return chosen.reshape(batch, length, top_k)

    if segment_ids is None:
        return choose(features, None)
    take = jax.vmap(lambda row, at: row[at])
    order = jnp.argsort(segment_ids, axis=1, stable=True)
    in_order = take(segment_ids, order)
    starts = jax.vmap(jnp.searchsorted)(in_order, in_order)
    chosen = choose(IndexFeatures(*(take(a, order) for a in features)), starts.ravel())
    return take(jnp.where(chosen < 0, -1, take(order, chosen)), jnp.argsort(order, axis=1))

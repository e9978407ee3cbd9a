"""DeepSeek Sparse Attention's indexer, which chooses the tokens that a query attends to."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import Linear, RMSNorm, check_sizes, unless_pallas
from moe_jax.nn.causal import tokens_at
from moe_jax.nn.paging import StepPlan, rows_as_sequences, widened
from moe_jax.nn.rotary import Rotary
from moe_jax.ops import Implementation

_KEY_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Indexer:
    """The settings of an indexer, for `MLA(indexer=)`. The defaults are DeepSeek-V3.2's.

    Attributes:
        top_k: how many tokens each query attends to.
        num_heads: of its queries, which share one key.
        head_dim: of its queries and its key. The layer's first `rope_dim` features are rotated.
        rope_interleaved: as in `MLA`, whose own setting may differ.
    """

    top_k: int = 2048
    num_heads: int = 64
    head_dim: int = 128
    rope_interleaved: bool = False

    def __post_init__(self) -> None:
        check_sizes(top_k=self.top_k, num_heads=self.num_heads, head_dim=self.head_dim)


class IndexFeatures(NamedTuple):
    """Query t gives token s the score `sum(weights[t, j] * relu(q[t, j] . k[s]) for j)`."""

    q: Float[Array, "*T J D"]
    weights: Float[Array, "*T J"]
    k: Float[Array, "*T D"]

    @property
    def is_finite(self) -> Bool[Array, "*T"]:
        q, weights, k = map(jnp.isfinite, self)
        return q.all((-2, -1)) & weights.all(-1) & k.all(-1)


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

    @jax.named_scope("indexer")
    def __call__(
        self, x: Float[Array, "*T H"], q_latent: Float[Array, "*T R"], positions: Int[Array, "*T"]
    ) -> IndexFeatures:
        (x, q_latent), how = lax.stop_gradient((x, q_latent)), self.implementation
        heads, width = self.settings.num_heads, self.settings.head_dim
        q = self.rotary(self.q(q_latent).reshape(*x.shape[:-1], heads, width), positions, how)
        k = self._layer_norm(self.k(x, jnp.float32)[..., None, :]).astype(x.dtype)
        in_float32 = x.astype(jnp.float32), self.head_weights.kernel.get_value()
        weights = ops.matmul(*in_float32, implementation=unless_pallas(how))  # Hopper would refuse.
        weights *= (heads * width) ** -0.5
        return IndexFeatures(q, weights, self.rotary(k, positions, how)[..., 0, :])

    def must_choose(self, max_length: int) -> bool:
        """Shorter sequences keep all their tokens, and dense attention is then faster."""
        return max_length > self.settings.top_k

    @jax.named_scope("indexer")
    def choose_in_cache(
        self, features: IndexFeatures, keys: Float[Array, "P S D"], plan: StepPlan
    ) -> Int[Array, "T K"]:
        return ops.choose_tokens(
            widened(features.q, keys.shape[-1]),
            features.weights,
            keys,
            top_k=self.settings.top_k,
            implementation=self.implementation,
            **plan.sequences,
        )

    @jax.named_scope("indexer")
    def choose_in_rows(
        self, features: IndexFeatures, segment_ids: Int[Array, "B T"] | None
    ) -> Int[Array, "B T K"]:
        """A segment's tokens need not be next to each other, so the rows are sorted by id."""
        if segment_ids is None:
            return self._choose_from(features, None)
        order = jnp.argsort(segment_ids, axis=1, stable=True).astype(jnp.int32)
        features, ids = tokens_at((features, segment_ids), order)
        is_first = ids != jnp.roll(ids, 1, axis=1)
        starts = lax.cummax(is_first * jnp.arange(ids.shape[1]), axis=1)
        chosen = self._choose_from(features, starts.ravel())
        chosen = jnp.where(chosen < 0, -1, tokens_at(order, chosen))
        return tokens_at(chosen, jnp.argsort(order, axis=1))

    def _choose_from(self, features: IndexFeatures, starts: Array | None) -> Int[Array, "B T K"]:
        batch, length = features.k.shape[:2]
        chosen = ops.choose_tokens(
            lax.collapse(features.q, 0, 2),
            lax.collapse(features.weights, 0, 2),
            features.k,
            top_k=self.settings.top_k,
            starts=starts,
            implementation=unless_pallas(self.implementation),
            **rows_as_sequences(batch, length),
        )
        return chosen.reshape(batch, length, self.settings.top_k)

    def _layer_norm(self, k: Float[Array, "... D"]) -> Float[Array, "... D"]:
        # The mean is a product because XLA, unlike the ops, orders a sum by the batch's shape.
        shares = jnp.full((k.shape[-1], 1), 1 / k.shape[-1], jnp.float32)
        mean = ops.matmul(k, shares, implementation=unless_pallas(self.implementation))
        return self.k_norm(k - mean) + self.k_bias[...].astype(jnp.float32)

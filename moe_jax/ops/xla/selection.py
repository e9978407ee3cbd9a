"""From the attention that compressed entries drew to the blocks of tokens that are selected."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

FORCED_BLOCKS = 3


def block_scores(
    weights: Float[Array, "... C"], *, block: int, stride: int, select_block: int
) -> Float[Array, "... J"]:
    """Spreads each entry's weight over the strides that it covers, and sums those by block."""
    per_entry, per_block = block // stride, select_block // stride
    leading = [(0, 0)] * (weights.ndim - 1)
    spare = -(weights.shape[-1] + per_entry) % per_block + per_entry
    strides = sum(jnp.pad(weights, [*leading, (u, spare - u)]) for u in range(per_entry))
    return jnp.reshape(strides, (*weights.shape[:-1], -1, per_block)).sum(axis=-1)


def top_blocks(
    scores: Float[Array, "... J"], positions: Int[Array, "..."], select_block: int, count: int
) -> Int[Array, "... count"]:
    """The first block, the latest two and the best others: ascending, then -1. NaN scores 0."""
    scores = jnp.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(0, max(count - scores.shape[-1], 0))])
    blocks, own = jnp.arange(scores.shape[-1]), positions[..., None] // select_block
    scores = jnp.where((blocks == 0) | (blocks >= own - 1), jnp.inf, jnp.nan_to_num(scores))
    best = jnp.sort(lax.top_k(jnp.where(blocks <= own, scores, -1), count)[1])
    return jnp.where(best <= own, best, -1)

"""Native Sparse Attention's compressed branch on Hopper: a kernel weighs entries, and XLA picks."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from moe_jax.ops.backends import Tiles
from moe_jax.ops.xla.selection import block_scores, top_blocks
from moe_jax.ops.xla.tiles import query_positions
from pallas_kernels.gpu.attention import attention
from pallas_kernels.gpu.attention_schedule import Mask, Tiling
from pallas_kernels.gpu.key_stream import Plan
from pallas_kernels.gpu.key_weights import key_weights

SPECULATIVE_QUERIES = 8  # Up to this many for each sequence count as decode.
_MOST_WEIGHTS = 2**25  # That prefill holds at a time. The kernel indexes them in 32 bits.


def compressed_attention(
    *operands: Any,
    scale: float,
    max_q_len: int,
    block: int,
    stride: int,
    select_block: int,
    num_selected: int,
    tiles: Tiles,
) -> tuple[Array, Array, Array]:
    """Decode keeps its logits. Prefill has too many, and recomputes them for a chunk at a time."""
    q, k_cache, v_cache, block_table, kv_lens, q_lens = operands
    tokens, key_heads, entries = len(q), k_cache.shape[2], block_table.shape[1] * k_cache.shape[1]
    settings = dict(tiles)
    longest_chunk = max(_MOST_WEIGHTS // (key_heads * entries), 1)
    chunk = min(settings.pop("chunk", longest_chunk), longest_chunk)
    if chunk < 1:
        raise ValueError(f"tile settings must be positive: {tiles}")
    mask, tiling = Mask(causal=True, block=block, stride=stride), Tiling(**settings)
    kv_lens = kv_lens.clip(0, mask.most_tokens(entries))
    _, positions = query_positions(tokens, kv_lens, q_lens)
    plan = Plan.of(
        q, k_cache, block_table, kv_lens, q_lens, max_q_len=max_q_len, mask=mask, tiling=tiling
    )

    def select(weights: Float32[Array, "t G C"], positions: Int32[Array, " t"]) -> Array:
        is_seen = jnp.arange(entries) < mask.keys_in(positions + 1)[:, None, None]
        weights = jnp.where(is_seen, weights[..., :entries], 0)
        scores = block_scores(weights, block=block, stride=stride, select_block=select_block)
        return top_blocks(scores, positions[:, None], select_block, num_selected)

    if max_q_len <= SPECULATIVE_QUERIES and tokens <= SPECULATIVE_QUERIES * len(kv_lens):
        out, lse, products = attention(plan, q, k_cache, v_cache, scale=scale, keep_products=True)
        weights = jnp.exp(scale * products - lse[..., None])
        return (
            out,
            lse,
            select(weights.reshape(tokens, key_heads, plan.group, -1).sum(2), positions),
        )

    out, lse = attention(plan, q, k_cache, v_cache, scale=scale)
    chunks = -(-tokens // chunk)
    chunk = -(-tokens // chunks)

    def select_chunk(number: Array, blocks: Array) -> Array:
        start = jnp.minimum(number * chunk, tokens - chunk)  # The last overlaps its neighbour.
        q_part, lse_part, own = (
            lax.dynamic_slice_in_dim(x, start, chunk) for x in (q, lse, positions)
        )
        sequences = (block_table, *_lens_in_chunk(kv_lens, q_lens.clip(0, tokens), start, chunk))
        weights = key_weights(
            q_part, lse_part, k_cache, *sequences, scale=scale, mask=mask, tiling=tiling
        )
        return lax.dynamic_update_slice_in_dim(blocks, select(weights, own), start, 0)

    blocks = jnp.zeros((tokens, key_heads, num_selected), jnp.int32)
    return out, lse, lax.fori_loop(0, chunks, select_chunk, blocks)


def _lens_in_chunk(kv_lens: Array, q_lens: Array, start: Array, size: int) -> tuple[Array, Array]:
    """The lengths of a call that has only these queries."""
    ends = jnp.cumsum(q_lens) - start
    return kv_lens - jnp.maximum(ends - size, 0), ends.clip(0, size) - (ends - q_lens).clip(0, size)

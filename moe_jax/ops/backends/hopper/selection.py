"""Sparse attention's choices on Hopper: NSA's blocks, and an indexer's tokens."""

from collections.abc import Callable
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
from pallas_kernels.gpu.key_weights import TEAM_ROWS, index_scores, key_weights
from pallas_kernels.gpu.top_k import LONGEST_SEGMENT, padded_length, top_positions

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
    chunk = _chunk_size(settings, key_heads * entries)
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

    def select_chunk(start: Array, size: int) -> Array:
        q_part, lse_part, own = (
            lax.dynamic_slice_in_dim(x, start, size) for x in (q, lse, positions)
        )
        sequences = _sequences_in_chunk(block_table, kv_lens, q_lens, tokens, start, size)
        weights = key_weights(
            q_part, lse_part, k_cache, *sequences, scale=scale, mask=mask, tiling=tiling
        )
        return select(weights, own)

    return out, lse, _in_chunks(select_chunk, chunk, (tokens, key_heads, num_selected))


def choose_tokens(*operands: Any, top_k: int, max_q_len: int, tiles: Tiles) -> Int32[Array, "T K"]:
    """One kernel scores a chunk of queries, and another picks from those scores."""
    q, weights, k_cache, block_table, kv_lens, q_lens, starts = operands
    tokens, length, settings = len(q), block_table.shape[1] * k_cache.shape[1], dict(tiles)
    segment, team_rows = settings.pop("segment", LONGEST_SEGMENT), settings.pop("team_rows", 128)
    if not 0 < segment <= LONGEST_SEGMENT or team_rows not in TEAM_ROWS:
        raise ValueError(
            f"segment must be from 1 to {LONGEST_SEGMENT}, and team_rows in {TEAM_ROWS}: {tiles}"
        )
    capacity = padded_length(length, top_k, segment)
    chunk, tiling = _chunk_size(settings, capacity), Tiling(**settings)
    kv_lens = kv_lens.clip(0, length)
    ends = (query_positions(tokens, kv_lens, q_lens)[1] + 1).clip(0, length)
    starts = jnp.zeros_like(ends) if starts is None else starts.clip(0, length)

    def choose(start: Array, size: int) -> Array:
        q_part, weights_part, *bounds = (
            lax.dynamic_slice_in_dim(x, start, size) for x in (q, weights, starts, ends)
        )
        sequences = _sequences_in_chunk(block_table, kv_lens, q_lens, tokens, start, size)
        scores = index_scores(
            *(q_part, weights_part, k_cache, *sequences),
            capacity=capacity,
            max_q_len=min(max_q_len, size),
            team_rows=team_rows,
            tiling=tiling,
        )
        return top_positions(scores, *bounds, length=length, k=top_k, segment=segment)

    return _in_chunks(choose, chunk, (tokens, top_k))


def _chunk_size(settings: dict[str, int], weights_per_query: int) -> int:
    """The most queries in a chunk. Removes "chunk" from the settings."""
    longest = max(_MOST_WEIGHTS // weights_per_query, 1)
    if (chunk := settings.pop("chunk", longest)) < 1:
        raise ValueError(f"tile settings must be positive, but chunk is {chunk}")
    return min(chunk, longest)


def _in_chunks(choose: Callable[[Any, int], Array], longest: int, shape: tuple[int, ...]) -> Array:
    """Joins the results of `choose(first query, number of queries)`."""
    tokens, chunks = shape[0], -(-shape[0] // longest)
    if chunks == 1:
        return choose(0, tokens)
    size = -(-tokens // chunks)

    def add_chunk(number: Array, chosen: Array) -> Array:
        start = jnp.minimum(number * size, tokens - size)  # The last overlaps its neighbour.
        return lax.dynamic_update_slice_in_dim(chosen, choose(start, size), start, 0)

    return lax.fori_loop(0, chunks, add_chunk, jnp.zeros(shape, jnp.int32))


def _sequences_in_chunk(
    block_table: Array, kv_lens: Array, q_lens: Array | None, tokens: int, start: Array, size: int
) -> tuple[Array, Array, Any]:
    """The block table and the lengths of a call that has only these of the `tokens` queries."""
    if q_lens is None:
        table, lens = (lax.dynamic_slice_in_dim(x, start, size) for x in (block_table, kv_lens))
        return table, lens, None
    q_lens = q_lens.clip(0, tokens)
    ends = jnp.cumsum(q_lens) - start
    own = ends.clip(0, size) - (ends - q_lens).clip(0, size)
    return block_table, kv_lens - jnp.maximum(ends - size, 0), own

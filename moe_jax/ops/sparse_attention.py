"""Native Sparse Attention's compressed and selected branches (arXiv 2502.11089)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax import reference
from moe_jax.ops import checks, xla
from moe_jax.ops.cached_attention import (
    attention_results,
    grouped_operands,
    lse_without_keys,
    paging,
)
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op
from moe_jax.ops.indexing import on_any_sharding
from moe_jax.ops.xla.selection import FORCED_BLOCKS
from moe_jax.ops.xla.tiles import query_positions


def nsa_compressed_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    *,
    scale: float,
    block: int,
    stride: int,
    select_block: int,
    num_selected: int,
    q_lens: Int[Array, " B"] | None = None,
    max_q_len: int | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attends over compressed entries, and picks the blocks of tokens that drew most attention.

    Returns `[T, N, V]`, and each query's blocks for each key head: int32 `[T, G, num_selected]`,
    ascending, then -1. With `return_lse`, the log-sum-exp is a third result.

    The query at position t sees entry i once `i * stride + block - 1 <= t`, and gives zeros if it
    sees none. A block's score is the entries' probability, summed over the query heads of a key
    head and weighted by the overlap. The first block and the query's latest two are always picked.
    The lower index wins a tie.

    Args:
        q: as in `paged_attention`, like `scale`, `q_lens` and `max_q_len`.
        k_cache: entry i of sequence b is at `[block_table[b, i // S], i % S]`.
        v_cache: likewise.
        block_table: each sequence's pages of entries.
        kv_lens: each sequence's length in tokens, not in entries.
        block: how many tokens an entry was compressed from.
        stride: the distance between entries, in tokens. It must divide both block sizes.
        select_block: how many tokens a selected block has.
        num_selected: how many blocks to pick, the three that are always picked included.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    operands, sizes = grouped_operands(q, k_cache, v_cache)
    sequences, options = paging(sizes, block_table, kv_lens, q_lens, max_q_len, scale)
    options |= checked_blocks(block, stride, select_block, num_selected)
    table, lens, counts = sequences
    if table.shape[1] == 0:  # Sequences shorter than `block` have no entries, but do have blocks.
        sequences = (jnp.pad(table, [(0, 0), (0, 1)]), lens.clip(max=block - 1), counts)
    entries = sequences[0].shape[1] * sizes["S"]
    checks.indexable("the tokens that block_table covers", entries * stride + block + select_block)
    out, lse, blocks = apply(
        _COMPRESSED, *operands, *sequences, implementation=implementation, **options
    )
    if sequences[0].size == 0:
        blocks = jnp.full_like(blocks, -1)
    return (out, blocks, lse_without_keys(lse, sequences[0])) if return_lse else (out, blocks)


def nsa_selected_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    blocks: Int[Array, "T G n"],
    *,
    scale: float,
    select_block: int,
    q_lens: Int[Array, " B"] | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Causal `paged_attention` that reads only the given blocks. Returns `[T, N, V]`.

    Block j is a sequence's `select_block` tokens from `j * select_block` on. It is fastest if
    `select_block` divides the page size. The other arguments are those of `paged_attention`.

    Args:
        blocks: for each query and key head, in any order. A block that is negative, repeated or
            in the query's future is skipped.
    """
    (q, k_cache, v_cache), sizes = grouped_operands(q, k_cache, v_cache)
    sequences, options = paging(sizes, block_table, kv_lens, q_lens, None, scale)
    blocks = checks.integers("blocks", blocks)
    checks.shapes(q=(q, "T N D"), k_cache=(k_cache, "P S G D"), blocks=(blocks, "T G n"))
    # A longer block holds no more keys, and would only lengthen each query's list of pages.
    capacity = max(sequences[0].shape[1], 1) * sizes["S"]
    select_block = min(checks.positive("select_block", select_block), capacity)
    checks.indexable("selected blocks x select_block", blocks.shape[2] * select_block)
    span = math.gcd(sizes["S"], select_block)
    pages, lens = _selected_spans(
        blocks, *sequences, num_pages=sizes["P"], page_size=sizes["S"], select_block=select_block
    )
    caches = (_in_spans(cache, span) for cache in (k_cache, v_cache))
    out, lse = apply(
        _SELECTED, q, *caches, pages, lens, implementation=implementation, scale=options["scale"]
    )
    return (out, lse) if return_lse else out


def checked_blocks(block: int, stride: int, select_block: int, num_selected: int) -> dict[str, int]:
    given = {"block": block, "stride": stride, "select_block": select_block}
    sizes = {name: checks.positive(name, size) for name, size in given.items()}
    for name in ("block", "select_block"):
        if sizes[name] % sizes["stride"]:
            raise ValueError(f"to score blocks, stride={stride} must divide {name}={sizes[name]}")
    sizes["num_selected"] = checks.positive("num_selected", num_selected)
    if num_selected < FORCED_BLOCKS:
        raise ValueError(
            f"num_selected must be at least {FORCED_BLOCKS}, for the first block and the latest "
            f"two, got {num_selected}"
        )
    return sizes


def _in_spans(cache: Float[Array, "P S G D"], span: int) -> Float[Array, "spans span G D"]:
    sharding = jax.typeof(cache).sharding
    pages, _, *row = sharding.spec
    kept = sharding.update(spec=jax.P(pages, None, *row)) if any(sharding.spec) else None
    return cache.reshape(-1, span, *cache.shape[2:], out_sharding=kept)


@on_any_sharding
def _selected_spans(
    blocks: Int[Array, "T G n"],
    block_table: Array,
    kv_lens: Array,
    q_lens: Array | None,
    *,
    num_pages: int,
    page_size: int,
    select_block: int,
) -> tuple[Int[Array, "T G W"], Int[Array, "T G"]]:
    """Each query's keys as a short sequence, in spans that lie in one page and in one block.

    Sorted, only the last block can be cut short by the query's position. So a length masks it.
    """
    span = math.gcd(page_size, select_block)
    shape = (*blocks.shape[:2], blocks.shape[2] * (select_block // span))
    if block_table.size == 0:
        return jnp.zeros(shape, jnp.int32), jnp.zeros(shape[:2], jnp.int32)
    capacity = block_table.shape[1] * page_size
    sequences, positions = query_positions(len(blocks), kv_lens.clip(0, capacity), q_lens)
    positions, skipped = positions[:, None, None], jnp.iinfo(jnp.int32).max
    is_past = (blocks >= 0) & (blocks <= positions // select_block)
    blocks = jnp.sort(jnp.where(is_past, blocks, skipped))
    is_repeat = jnp.diff(blocks, prepend=-1) == 0
    blocks = jnp.sort(jnp.where(is_repeat, skipped, blocks))

    starts = jnp.where(blocks == skipped, 0, blocks) * select_block
    lens = jnp.where(blocks == skipped, 0, jnp.minimum(positions + 1 - starts, select_block))
    keys = (starts[..., None] + jnp.arange(0, select_block, span, jnp.int32)).reshape(shape)
    pages = block_table.at[sequences[:, None, None], keys // page_size].get(mode="clip")
    slots = pages.clip(0, num_pages - 1) * page_size + keys % page_size
    return slots // span, lens.sum(axis=-1, dtype=jnp.int32)


def _compressed_results(q: Any, k: Any, v: Any, *_: Any, num_selected: int, **options: Any) -> Any:
    blocks = jax.ShapeDtypeStruct((len(q), k.shape[2], num_selected), jnp.int32)
    return *attention_results(q, v.shape[-1]), blocks


_COMPRESSED = Op(
    "nsa_compressed_attention",
    _compressed_results,
    reference.nsa_compressed_attention,
    xla.nsa_compressed_attention,
    xla.nsa_compressed_attention_backward,
)
_SELECTED = Op(
    "nsa_selected_attention",
    lambda q, k, v, *_, **options: attention_results(q, v.shape[-1]),
    reference.nsa_selected_attention,
    xla.nsa_selected_attention,
    xla.nsa_selected_attention_backward,
)

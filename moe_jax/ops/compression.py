"""Native Sparse Attention's compression of keys and values, at once or as a cache grows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moe_jax import reference
from moe_jax.ops import checks, xla
from moe_jax.ops.cached_attention import write_cache
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op
from moe_jax.ops.indexing import on_any_sharding
from moe_jax.ops.xla.compression import count_before, count_windows, cut_lengths


def nsa_compress(
    x: Float[Array, "T G D"],
    weight: Float[Array, "block G"],
    seq_lens: Int[Array, " B"],
    *,
    stride: int,
    implementation: Implementation = None,
) -> tuple[Float[Array, "T//stride G D"], Int[Array, " B"]]:
    """Sums each window of `block` tokens into one entry. Returns the entries and their counts.

    >>> x = jnp.arange(8.0).reshape(8, 1, 1)
    >>> entries, lens = nsa_compress(x, jnp.ones((3, 1)), [5, 3], stride=2)
    >>> entries.ravel().tolist(), lens.tolist()
    ([3.0, 9.0, 18.0, 0.0], [2, 1])

    A sequence's entry i is the sum over j of `weight[j, g] * x[i * stride + j, g]`, in float32 and
    rounded once to `x`'s dtype. One of n tokens has `(n - block) // stride + 1` entries, or none
    if it is shorter than a block. Entries are packed in order, and the rows after them are zero.

    Args:
        x: the tokens of all sequences, packed in order.
        weight: for each place in a window and each head, in any float dtype.
        seq_lens: a negative length counts as 0, and sequences are cut where `x` ends.
        stride: the distance between windows, at most `block`. It need not divide `block`.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    x, seq_lens = checks.floats("x", x), checks.integers("seq_lens", seq_lens)
    weight = checks.floats("weight", weight)
    sizes = checks.shapes(x=(x, "T G D"), weight=(weight, "block G"), seq_lens=(seq_lens, "B"))
    stride = _checked_stride(stride, sizes["block"])
    checks.indexable("tokens + block", sizes["T"] + sizes["block"])
    # Kernels count on room for a window. Without sequences, the result is zeros.
    sequences = seq_lens if sizes["T"] >= sizes["block"] else seq_lens[:0]
    operands = (x, weight.astype(jnp.float32), sequences)
    entries = apply(_COMPRESS, *operands, implementation=implementation, stride=stride)
    return entries, _entry_counts(seq_lens, tokens=sizes["T"], block=sizes["block"], stride=stride)


def nsa_compress_cache(
    compressed_cache: Float[Array, "P2 S2 G D"],
    cache: Float[Array, "P S G D"],
    weight: Float[Array, "block G"],
    compressed_table: Int[Array, "B W2"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    *,
    stride: int,
    q_lens: Int[Array, " B"] | None = None,
    num_tokens: int | None = None,
    implementation: Implementation = None,
) -> Float[Array, "P2 S2 G D"]:
    """Returns `compressed_cache` with the entries that each sequence's new tokens completed.

    Token by token or in chunks of any size, it writes bit for bit what `nsa_compress` gives in the
    same implementation. Under `jit` with `compressed_cache` donated, it is updated in place. An
    entry is skipped if its table has no valid page for it, or for one of its tokens.

    Args:
        compressed_cache: entry i of sequence b is at `[compressed_table[b, i // S2], i % S2]`.
        cache: token t of sequence b is at `[block_table[b, t // S], t % S]`.
        weight: as in `nsa_compress`, like `stride` and `implementation`.
        compressed_table: each sequence's pages of entries.
        block_table: each sequence's pages of tokens.
        kv_lens: each sequence's length, with its new tokens, which are in `cache` already.
        q_lens: how many new tokens each sequence has; None means one each.
        num_tokens: a static bound on `sum(q_lens)`, needed with `q_lens`.
    """
    compressed_cache = checks.floats("compressed_cache", compressed_cache)
    cache, weight = checks.floats("cache", cache), checks.floats("weight", weight)
    compressed_table = checks.integers("compressed_table", compressed_table)
    block_table = checks.integers("block_table", block_table)
    kv_lens = checks.integers("kv_lens", kv_lens)
    q_lens = None if q_lens is None else checks.integers("q_lens", q_lens)
    sizes = checks.shapes(
        cache=(cache, "P S G D"),
        compressed_cache=(compressed_cache, "P2 S2 G D"),
        weight=(weight, "block G"),
        block_table=(block_table, "B W"),
        compressed_table=(compressed_table, "B W2"),
        kv_lens=(kv_lens, "B"),
        q_lens=(q_lens, "B"),
    )
    block, stride = sizes["block"], _checked_stride(stride, sizes["block"])
    num_tokens = _checked_num_tokens(num_tokens, q_lens, sizes["B"])
    checks.indexable("new tokens + sequences x block", num_tokens + (sizes["B"] + 1) * block)
    if block_table.size == 0 or num_tokens == 0:
        return compressed_cache
    operands = (cache, compressed_table, block_table, kv_lens)
    options = {"compressed_pages": compressed_cache.shape[:2], "block": block, "stride": stride}
    if q_lens is None:
        windows, lens, slots = _last_windows(*operands, **options)
    else:
        windows, lens, slots = _completed_windows(
            *operands, q_lens, num_tokens=num_tokens, **options
        )
    entries = apply(
        _COMPRESS,
        windows,
        weight.astype(jnp.float32),
        lens,
        implementation=implementation,
        stride=stride,
    )
    how = None if implementation == "pallas" else implementation  # It has no kernel that writes.
    return write_cache(compressed_cache, entries[: len(slots)], slots, implementation=how)


def _checked_stride(stride: int, block: int) -> int:
    stride = checks.positive("stride", stride)
    if stride > block:
        raise ValueError(f"stride must be at most the block, weight's {block} rows, got {stride}")
    return stride


def _checked_num_tokens(num_tokens: int | None, q_lens: Array | None, sequences: int) -> int:
    if q_lens is None:
        return sequences
    if num_tokens is None:
        raise ValueError("q_lens needs num_tokens, a static bound on their sum")
    is_empty = isinstance(num_tokens, int) and num_tokens == 0
    num_tokens = 0 if is_empty else checks.positive("num_tokens", num_tokens)
    is_known = not isinstance(q_lens, jax.core.Tracer)
    if is_known and (total := np.asarray(q_lens).clip(0).sum(dtype=np.int64)) > num_tokens:
        raise ValueError(f"q_lens add up to {total}, which is more than num_tokens={num_tokens}")
    return num_tokens


@on_any_sharding
def _entry_counts(seq_lens: Array, *, tokens: int, block: int, stride: int) -> Array:
    return count_windows(cut_lengths(seq_lens, tokens), block, stride)


@on_any_sharding
def _last_windows(
    cache: Array,
    compressed_table: Array,
    block_table: Array,
    kv_lens: Array,
    *,
    compressed_pages: tuple[int, int],
    block: int,
    stride: int,
) -> tuple[Float[Array, "B*block G D"], Int[Array, " B"], Int[Array, " B"]]:
    """`_completed_windows` for decoding. With a window for every sequence, nothing is packed."""
    sequences, page_size = jnp.arange(len(kv_lens)), compressed_pages[1]
    starts = jnp.maximum(kv_lens, block) - block
    tokens = starts[:, None] + jnp.arange(block)
    pages, has_tokens = _look_up(block_table, sequences[:, None], tokens, *cache.shape[:2])
    windows = cache.at[pages, tokens % cache.shape[1]].get(mode="clip")

    entries = starts // stride
    pages, has_page = _look_up(compressed_table, sequences, entries, *compressed_pages)
    is_written = (kv_lens >= block) & (starts % stride == 0) & has_tokens.all(axis=1) & has_page
    windows = jnp.where(is_written[:, None, None, None], windows, 0)
    slots = jnp.where(is_written, pages * page_size + entries % page_size, -1)
    return windows.reshape(-1, *cache.shape[2:]), jnp.full_like(kv_lens, block), slots


@on_any_sharding
def _completed_windows(
    cache: Array,
    compressed_table: Array,
    block_table: Array,
    kv_lens: Array,
    q_lens: Array,
    *,
    compressed_pages: tuple[int, int],
    block: int,
    stride: int,
    num_tokens: int,
) -> tuple[Float[Array, "T G D"], Int[Array, " B"], Int[Array, " entries"]]:
    """The new entries' tokens as packed sequences, their lengths, and the entries' slots."""
    kv_lens = kv_lens.clip(0)
    q_lens = jnp.minimum(q_lens.clip(0), kv_lens)
    old_lens = kv_lens - q_lens
    done = count_windows(old_lens, block, stride)
    counts = count_windows(old_lens + cut_lengths(q_lens, num_tokens), block, stride) - done
    lens = jnp.where(counts > 0, (counts - 1) * stride + block, 0)

    # A sequence's first new token may complete an entry, and after that every stride-th does.
    active = min(len(kv_lens), num_tokens)
    most_entries = active + (num_tokens - active) // stride
    most_tokens = active * block + (most_entries - active) * stride

    sequences, places, is_used = _unpack(lens, most_tokens)
    tokens = done[sequences] * stride + places
    pages, is_found = _look_up(block_table, sequences, tokens, *cache.shape[:2])
    windows = cache.at[pages, tokens % cache.shape[1]].get(mode="clip")
    missing = jnp.pad(jnp.cumsum(~is_found, dtype=jnp.int32), (1, 0))
    windows = jnp.where((is_used & is_found)[:, None, None], windows, 0)

    sequences, places, is_used = _unpack(counts, most_entries)
    starts = (jnp.cumsum(lens) - lens)[sequences] + places * stride
    entries, page_size = done[sequences] + places, compressed_pages[1]
    pages, is_found = _look_up(compressed_table, sequences, entries, *compressed_pages)
    is_written = is_used & is_found & (missing[starts + block] == missing[starts])
    return windows, lens, jnp.where(is_written, pages * page_size + entries % page_size, -1)


def _unpack(lens: Int[Array, " B"], size: int) -> tuple[Array, Array, Bool[Array, " size"]]:
    """For each of `size` packed items: its sequence, its place there, and whether it exists."""
    ends, items = jnp.cumsum(lens, dtype=jnp.int32), jnp.arange(size, dtype=jnp.int32)
    return count_before(ends[:-1], size), items - count_before(ends, size, lens), items < ends[-1]


def _look_up(
    table: Array, sequences: Array, items: Array, num_pages: int, page_size: int
) -> tuple[Array, Array]:
    """The page of each item, and whether the table has a valid one."""
    pages = table.at[sequences, items // page_size].get(mode="fill", fill_value=-1)
    return pages, (pages >= 0) & (pages < num_pages)


def _results(x: Any, *_: Any, stride: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(x) // stride, *x.shape[1:]), x.dtype)


_COMPRESS = Op(
    "nsa_compress", _results, reference.nsa_compress, xla.nsa_compress, xla.nsa_compress_backward
)

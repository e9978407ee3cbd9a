"""Cuts paged attention into tiles of queries and chunks of keys."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.bounded_loops import Step, largest, looped, unrolled
from moe_jax.ops.xla.tile_sizes import Extent, Sizes


def key_heads(cache: Any) -> int:
    """A latent cache has no axis for its one head: adding one makes XLA copy it."""
    return cache.shape[2] if cache.ndim == 4 else 1


def query_positions(
    num_tokens: int, kv_lens: Int[Array, " B"], q_lens: Int[Array, " B"] | None
) -> tuple[Int[Array, " T"], Int[Array, " T"]]:
    """Each packed query's sequence, and its position there: negative for padding."""
    tokens = jnp.arange(num_tokens, dtype=jnp.int32)
    if q_lens is None:
        return tokens, kv_lens - 1
    q_ends = jnp.cumsum(q_lens.clip(0, num_tokens), dtype=jnp.int32)
    sequences = _owners(q_ends, tokens)
    return sequences, jnp.where(tokens < q_ends[-1], (kv_lens - q_ends)[sequences] + tokens, -1)


def _owners(ends: Int[Array, " B"], items: Int[Array, " X"]) -> Int[Array, " X"]:
    """The sequence that each item falls in. Those past the end fall in the last."""
    method = "compare_all" if len(ends) <= 256 else "scan_unrolled"
    return jnp.searchsorted(ends, items, side="right", method=method).clip(max=len(ends) - 1)


class Compression(NamedTuple):
    """Key i stands for the `block` tokens from `i * stride` on, and is seen after the last."""

    block: int = 1
    stride: int = 1

    def keys_in(self, tokens: Array) -> Array:
        return jnp.maximum((tokens - self.block + self.stride) // self.stride, 0)

    def most_tokens(self, keys: int) -> int:
        return keys * self.stride + self.block - 1


def _queries_of_tiles(
    sizes: Sizes, num_tokens: int, kv_lens: Array, q_lens: Array | None, max_q_len: int
) -> tuple[Int[Array, " X"], Int[Array, "X Q"], Int[Array, "X Q"]]:
    """Each tile's sequence and tokens, and how many queries follow each; negative past the last."""
    index = jnp.arange(sizes.tiles, dtype=jnp.int32)
    if q_lens is None:  # As a case of the rest, it would take XLA long to fold into constants.
        return jnp.minimum(index, num_tokens - 1), index[:, None], jnp.zeros_like(index)[:, None]
    q_lens = q_lens.clip(0, num_tokens)
    # A sequence that breaks the bound must not use up the tiles of later ones.
    counts = (jnp.minimum(q_lens, max_q_len) + sizes.queries - 1) // sizes.queries
    counts = jnp.where(kv_lens > 0, counts, 0)
    tile_ends, q_ends = jnp.cumsum(counts), jnp.cumsum(q_lens)
    sequences = _owners(tile_ends, index)
    own = sequences[:, None]
    first = (index[:, None] - tile_ends[own] + counts[own]) * sizes.queries
    later = q_lens[own] - 1 - first - jnp.arange(sizes.queries)
    return sequences, q_ends[own] - 1 - later, later


class Tiles(NamedTuple):
    """For each of `Q` queries in each of `X` tiles: its token, and the keys it sees."""

    sequences: Int[Array, " X"]
    tokens: Int[Array, "X Q"]  # T where the tile has no such query.
    starts: Int[Array, "X Q"]
    ends: Int[Array, "X Q"]


class Chunk(NamedTuple):
    """`C` keys for each tile in a batch."""

    offset: Int[Array, ""] | int  # How many keys the chunks before it have.
    spans: Int[Array, "X spans"]  # Indices into the cache cut into spans.
    heads: Int[Array, "X 1"] | None  # The one key head that each tile reads, if not all.
    is_seen: Bool[Array, "X Q C"]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The tiles, longest first, so that those in a batch need about as many chunks."""

    sizes: Sizes
    tiles: Tiles
    block_table: Int[Array, "B W"]
    num_pages: int
    page_size: int
    entry_size: int  # The keys that an entry of the table stands for: a page's, or one.
    kv_heads: int  # That a tile reads.
    own_heads: Int[Array, " B"] | None

    @classmethod
    def of(
        cls,
        q: Array,
        caches: Sequence[Any],
        block_table: Array,
        kv_lens: Array,
        q_lens: Array | None,
        *,
        max_q_len: int,
        causal: bool,
        window: int | None,
        target: Target,
        compression: Compression = Compression(),  # noqa: B008
        own_heads: Array | None = None,
        lists_slots: bool = False,
        choose_sizes: Callable[[Extent], Sizes] | None = None,
    ) -> "Schedule":
        """With `own_heads`, each sequence reads only that key head of the cache.

        With `lists_slots`, the table has a slot for each key in place of pages.
        """
        num_pages, page_size = caches[0].shape[:2]
        entry_size = 1 if lists_slots else page_size
        kv_heads = key_heads(caches[0]) if own_heads is None else 1
        extent = Extent(
            tokens=len(q),
            sequences=len(block_table),
            max_q_len=max_q_len,
            heads=q.shape[1],
            kv_heads=kv_heads,
            key_bytes=kv_heads * sum(cache.shape[-1] for cache in caches) * q.dtype.itemsize,
            page_size=entry_size,
            capacity=block_table.shape[1] * entry_size,
            window=window,
        )
        usual = Sizes.for_cpu if target.platform == "cpu" else Sizes.for_accelerator
        sizes = (choose_sizes or usual)(extent)
        kv_lens = kv_lens.clip(0, compression.most_tokens(extent.capacity))
        sequences, tokens, later = _queries_of_tiles(sizes, len(q), kv_lens, q_lens, max_q_len)
        own = sequences[:, None]
        is_query = (later >= 0) & (tokens < len(q))
        ends = jnp.where(is_query, compression.keys_in(kv_lens[own] - (later if causal else 0)), 0)
        starts = jnp.zeros_like(ends) if window is None else jnp.maximum(ends - window, 0)
        tiles = Tiles(sequences, jnp.where(is_query, tokens, len(q)), starts, ends)
        if sizes.tiles > sizes.batch > 1:
            order = jnp.argsort(starts[:, 0] - ends.max(-1))
            tiles = jax.tree.map(lambda field: field[order], tiles)
        return cls(sizes, tiles, block_table, num_pages, page_size, entry_size, kv_heads, own_heads)

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.block_table.shape[1] * self.entry_size

    def fold_batches(self, visit: Callable[[Tiles, Any], Any], state: Any) -> Any:
        """Visits the batches up to the last that sees a key."""
        batches = jax.tree.map(lambda x: x.reshape(-1, self.sizes.batch, *x.shape[1:]), self.tiles)
        if len(batches.ends) == 1:
            return visit(self.tiles, state)
        numbers = jnp.arange(1, len(batches.ends) + 1)

        def step(index: Array, state: Any) -> Any:
            return visit(jax.tree.map(lambda x: x[index], batches), state)

        count = largest(jnp.where(batches.ends.any((1, 2)), numbers, 0))
        return self._loop(count, len(numbers), step, state)

    def fold_chunks(self, tiles: Tiles, visit: Callable[[Chunk, Any], Any], state: Any) -> Any:
        """Visits the chunks from the first key that a tile sees to the last."""
        sizes, span = self.sizes, self.sizes.span
        first = tiles.starts[:, :1] // span * span
        needed = (largest(tiles.ends - first) + span - 1) // span
        heads = None if self.own_heads is None else self.own_heads[tiles.sequences, None]
        last_entry = self.num_pages * self.page_size // self.entry_size - 1

        def step(index: Array | int, state: Any, spans: int = sizes.spans) -> Any:
            offset = index * span * spans
            keys = first + offset + jnp.arange(span * spans)
            leaders = keys[:, ::span]
            entries = self.block_table.at[tiles.sequences[:, None], leaders // self.entry_size]
            slots = entries.get(mode="clip").clip(0, last_entry) * self.entry_size
            keys = keys[:, None, :]
            is_seen = (keys >= tiles.starts[..., None]) & (keys < tiles.ends[..., None])
            chunk = Chunk(offset, (slots + leaders % self.entry_size) // span, heads, is_seen)
            return visit(chunk, state)

        count = (needed + sizes.spans - 1) // sizes.spans
        if sizes.loops != "none":
            return self._loop(count, sizes.chunks, step, state)
        short = sizes.short_chunks()
        branches = [functools.partial(step, 0, spans=spans) for spans in short]
        branches.append(functools.partial(unrolled, count, sizes.chunks, step))
        return lax.switch((needed > jnp.array(short, int)).sum(), branches, state)

    def _loop(self, count: Array, most: int, step: Step, state: Any) -> Any:
        if self.sizes.loops == "dynamic":
            return lax.fori_loop(0, count, step, state)
        return looped(count, most, step, state)

    def in_spans(self, cache: Array) -> Array:
        """Single keys stay in their pages: an axis of one could make XLA copy the cache."""
        span = self.sizes.span
        return cache if span == 1 else cache.reshape(-1, span, *cache.shape[2:])

    def read(self, cache: Array, chunk: Chunk) -> Array:
        """Keys `[X, C, G, D]` from a cache in spans. Unseen ones may be NaN, so become zero."""
        # The barrier keeps a conversion of the keys from being hoisted onto the whole cache.
        cache, spans = lax.optimization_barrier((cache, chunk.spans))
        keys = self._at(cache, spans, chunk.heads).get(mode="clip")
        keys = keys.reshape(len(spans), -1, self.kv_heads, cache.shape[-1])
        return jnp.where(chunk.is_seen.any(1)[:, :, None, None], keys, 0)

    def add(self, cache: Array, chunk: Chunk, keys: Array) -> Array:
        """The transpose of `read`."""
        span = () if self.sizes.span == 1 else (self.sizes.span,)
        row = cache.shape[2:] if chunk.heads is None else cache.shape[3:]
        keys = keys.reshape(*chunk.spans.shape, *span, *row)
        return self._at(cache, chunk.spans, chunk.heads).add(keys)

    def _at(self, cache: Array, spans: Array, heads: Array | None) -> Any:
        place = divmod(spans, self.page_size) if self.sizes.span == 1 else (spans, slice(None))
        return cache.at[place if heads is None else (*place, heads)]

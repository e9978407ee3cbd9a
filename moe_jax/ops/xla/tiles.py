"""Cuts paged attention into tiles of queries and chunks of keys."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.ops.core.target import Target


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


@dataclasses.dataclass(frozen=True)
class Sizes:
    queries: int  # In a tile. They belong to one sequence.
    tiles: int  # At most, in the whole call.
    batch: int  # Tiles that are computed side by side.
    span: int  # Keys that are fetched as one piece. It divides the page size.
    spans: int  # In a chunk.

    @classmethod
    def choose(
        cls,
        q: Any,
        page_size: int,
        kv_heads: int,
        block_table: Any,
        max_q_len: int,
        window: int | None,
        target: Target,
    ) -> "Sizes":
        tokens, heads, _ = q.shape
        sequences, pages = block_table.shape
        is_cpu = target.platform == "cpu"
        most_rows, most_keys = (256, 256) if is_cpu else (2048, 1024)
        # No more than the mean, so that decoding sequences beside a prefill waste little.
        mean = -(-tokens // sequences)
        queries = max(1, min(max_q_len, mean, most_rows * kv_heads // heads, 256))
        longest_span = most_keys
        if window is not None and 4 * window <= most_keys:
            # In a tile or a chunk much longer than the window, most logits would be masked.
            longest_span = max(1 << (window - 1).bit_length(), 16)
            queries, most_keys = min(queries, 2 * longest_span), 4 * longest_span
        tiles = min(tokens, tokens // queries + sequences, sequences * -(-max_q_len // queries))
        span = max(n for n in range(1, min(page_size, longest_span) + 1) if page_size % n == 0)
        spans = min(most_keys // span, pages * page_size // span)
        most_logits = 2**15 if is_cpu else 2**25
        most_tiles = max(1, min(64, most_logits // (queries * heads * span * spans)))
        if is_cpu and sequences <= 64:  # Side by side, short sequences would wait for long ones.
            most_tiles = 1
        batch = -(-tiles // -(-tiles // most_tiles))
        return cls(queries, -(-tiles // batch) * batch, batch, span, spans)


def _queries_of_tiles(
    sizes: Sizes, num_tokens: int, q_lens: Array | None, max_q_len: int
) -> tuple[Int[Array, " X"], Int[Array, "X Q"], Int[Array, "X Q"]]:
    """Each tile's sequence and tokens, and how many queries follow each; negative past the last."""
    index = jnp.arange(sizes.tiles, dtype=jnp.int32)
    if q_lens is None:  # As a case of the rest, it would take XLA long to fold into constants.
        return jnp.minimum(index, num_tokens - 1), index[:, None], jnp.zeros_like(index)[:, None]
    q_lens = q_lens.clip(0, num_tokens)
    # A sequence that breaks the bound must not use up the tiles of later ones.
    counts = (jnp.minimum(q_lens, max_q_len) + sizes.queries - 1) // sizes.queries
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

    number: Int[Array, ""]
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
    kv_heads: int  # That a tile reads.
    own_heads: Int[Array, " B"] | None

    @classmethod
    def of(
        cls,
        q: Array,
        cache: Array,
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
    ) -> "Schedule":
        """With `own_heads`, each sequence reads only that key head of the cache."""
        num_pages, page_size = cache.shape[:2]
        kv_heads = key_heads(cache) if own_heads is None else 1
        sizes = Sizes.choose(q, page_size, kv_heads, block_table, max_q_len, window, target)
        kv_lens = kv_lens.clip(0, compression.most_tokens(block_table.shape[1] * page_size))
        sequences, tokens, later = _queries_of_tiles(sizes, len(q), q_lens, max_q_len)
        own = sequences[:, None]
        is_query = (later >= 0) & (tokens < len(q))
        ends = jnp.where(is_query, compression.keys_in(kv_lens[own] - (later if causal else 0)), 0)
        starts = jnp.zeros_like(ends) if window is None else jnp.maximum(ends - window, 0)
        tiles = Tiles(sequences, jnp.where(is_query, tokens, len(q)), starts, ends)
        if sizes.tiles > sizes.batch > 1:
            order = jnp.argsort(starts[:, 0] - ends.max(-1))
            tiles = jax.tree.map(lambda field: field[order], tiles)
        return cls(sizes, tiles, block_table, num_pages, page_size, kv_heads, own_heads)

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.block_table.shape[1] * self.page_size

    def fold_batches(self, visit: Callable[[Tiles, Any], Any], state: Any) -> Any:
        """Visits the batches up to the last that sees a key."""
        batches = jax.tree.map(lambda x: x.reshape(-1, self.sizes.batch, *x.shape[1:]), self.tiles)
        if len(batches.ends) == 1:
            return visit(self.tiles, state)
        numbers = jnp.arange(1, len(batches.ends) + 1)
        count = jnp.where(batches.ends.any((1, 2)), numbers, 0).max()
        return lax.fori_loop(
            0, count, lambda i, state: visit(jax.tree.map(lambda x: x[i], batches), state), state
        )

    def fold_chunks(self, tiles: Tiles, visit: Callable[[Chunk, Any], Any], state: Any) -> Any:
        """Visits the chunks from the first key that a tile sees to the last."""
        span, spans = self.sizes.span, self.sizes.spans
        first = tiles.starts[:, :1] // span * span
        count = ((tiles.ends - first).max() + span * spans - 1) // (span * spans)
        heads = None if self.own_heads is None else self.own_heads[tiles.sequences, None]

        def step(index: Array, state: Any) -> Any:
            keys = first + index * span * spans + jnp.arange(span * spans)
            leaders = keys[:, ::span]
            pages = self.block_table.at[tiles.sequences[:, None], leaders // self.page_size]
            slots = pages.get(mode="clip").clip(0, self.num_pages - 1) * self.page_size
            keys = keys[:, None, :]
            is_seen = (keys >= tiles.starts[..., None]) & (keys < tiles.ends[..., None])
            chunk = Chunk(index, (slots + leaders % self.page_size) // span, heads, is_seen)
            return visit(chunk, state)

        return lax.fori_loop(0, count, step, state)

    def in_spans(self, cache: Array) -> Array:
        return cache.reshape(-1, self.sizes.span, *cache.shape[2:])

    def read(self, cache: Array, chunk: Chunk) -> Array:
        """Keys `[X, C, G, D]` from a cache in spans. Unseen ones may be NaN, so become zero."""
        # The barrier keeps a conversion of the keys from being hoisted onto the whole cache.
        cache, spans = lax.optimization_barrier((cache, chunk.spans))
        keys = _at(cache, spans, chunk.heads).get(mode="clip")
        keys = keys.reshape(len(spans), -1, self.kv_heads, cache.shape[-1])
        return jnp.where(chunk.is_seen.any(1)[:, :, None, None], keys, 0)

    def add(self, cache: Array, chunk: Chunk, keys: Array) -> Array:
        """The transpose of `read`."""
        row = cache.shape[2:] if chunk.heads is None else cache.shape[3:]
        return _at(cache, chunk.spans, chunk.heads).add(keys.reshape(*chunk.spans.shape, -1, *row))


def _at(cache: Array, spans: Array, heads: Array | None) -> Any:
    return cache.at[spans] if heads is None else cache.at[spans, :, heads]

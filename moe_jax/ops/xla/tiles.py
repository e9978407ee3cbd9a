"""Cuts paged attention into tiles of queries and chunks of keys."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.ops.target import Target


def key_heads(cache: Any) -> int:
    """A latent cache has no axis for its one head: adding one makes XLA copy it."""
    return cache.shape[2] if cache.ndim == 4 else 1


@dataclasses.dataclass(frozen=True)
class Sizes:
    queries: int  # In a tile. They belong to one sequence.
    tiles: int  # At most, in the whole call.
    batch: int  # Tiles that are computed side by side.
    span: int  # Keys that are fetched as one piece. It divides the page size.
    spans: int  # In a chunk.

    @classmethod
    def choose(
        cls, q: Any, cache: Any, block_table: Any, max_q_len: int, target: Target
    ) -> "Sizes":
        (tokens, heads, _), page_size, kv_heads = q.shape, cache.shape[1], key_heads(cache)
        sequences, pages = block_table.shape
        is_cpu = target.platform == "cpu"
        most_rows, most_keys = (256, 256) if is_cpu else (2048, 1024)
        # No more than the mean, so that decoding sequences beside a prefill waste little.
        mean = -(-tokens // sequences)
        queries = max(1, min(max_q_len, mean, most_rows * kv_heads // heads, 256))
        tiles = min(tokens, tokens // queries + sequences, sequences * -(-max_q_len // queries))
        span = max(n for n in range(1, min(page_size, most_keys) + 1) if page_size % n == 0)
        spans = min(most_keys // span, pages * page_size // span)
        most_tiles = 1 if is_cpu else max(1, min(64, 2**25 // (queries * heads * span * spans)))
        batch = -(-tiles // -(-tiles // most_tiles))
        return cls(queries, -(-tiles // batch) * batch, batch, span, spans)


class Tiles(NamedTuple):
    """For each of `Q` queries in each of `X` tiles: its token, and the keys it sees."""

    sequences: Int[Array, " X"]
    tokens: Int[Array, "X Q"]  # T where the tile has no such query.
    starts: Int[Array, "X Q"]
    ends: Int[Array, "X Q"]


class Chunk(NamedTuple):
    """`C` keys for each tile in a batch."""

    spans: Int[Array, "X spans"]  # Indices into the cache cut into spans.
    is_seen: Bool[Array, "X Q C"]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The tiles, longest first, so that those in a batch need about as many chunks."""

    sizes: Sizes
    tiles: Tiles
    block_table: Int[Array, "B W"]
    num_pages: int
    page_size: int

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
    ) -> "Schedule":
        sizes = Sizes.choose(q, cache, block_table, max_q_len, target)
        num_pages, page_size = cache.shape[:2]
        kv_lens = kv_lens.clip(0, block_table.shape[1] * page_size)
        q_lens = jnp.ones_like(kv_lens) if q_lens is None else q_lens.clip(0, len(q))
        counts = (q_lens + sizes.queries - 1) // sizes.queries
        tile_ends, q_ends = jnp.cumsum(counts), jnp.cumsum(q_lens)

        index = jnp.arange(sizes.tiles)
        sequences = (index[:, None] >= tile_ends[:-1]).sum(-1)
        own = sequences[:, None]
        first = (index[:, None] - tile_ends[own] + counts[own]) * sizes.queries
        later = q_lens[own] - 1 - first - jnp.arange(sizes.queries)  # Queries after this one.
        tokens = q_ends[own] - 1 - later
        is_query = (later >= 0) & (tokens < len(q))
        ends = jnp.where(is_query, jnp.maximum(kv_lens[own] - (later if causal else 0), 0), 0)
        starts = jnp.zeros_like(ends) if window is None else jnp.maximum(ends - window, 0)
        tiles = Tiles(sequences, jnp.where(is_query, tokens, len(q)), starts, ends)
        if sizes.tiles > sizes.batch > 1:
            order = jnp.argsort(starts[:, 0] - ends.max(-1))
            tiles = jax.tree.map(lambda field: field[order], tiles)
        return cls(sizes, tiles, block_table, num_pages, page_size)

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

        def step(index: Array, state: Any) -> Any:
            keys = first + index * span * spans + jnp.arange(span * spans)
            heads = keys[:, ::span]
            pages = self.block_table.at[tiles.sequences[:, None], heads // self.page_size]
            slots = pages.get(mode="clip").clip(0, self.num_pages - 1) * self.page_size
            keys = keys[:, None, :]
            is_seen = (keys >= tiles.starts[..., None]) & (keys < tiles.ends[..., None])
            return visit(Chunk((slots + heads % self.page_size) // span, is_seen), state)

        return lax.fori_loop(0, count, step, state)

    def in_spans(self, cache: Array) -> Array:
        return cache.reshape(-1, self.sizes.span, *cache.shape[2:])

    def read(self, cache: Array, chunk: Chunk) -> Array:
        """Keys `[X, C, G, D]` from a cache in spans. Unseen ones may be NaN, so become zero."""
        # The barrier keeps a conversion of the keys from being hoisted onto the whole cache.
        cache, spans = lax.optimization_barrier((cache, chunk.spans))
        keys = jnp.take(cache, spans, axis=0, mode="clip")
        keys = keys.reshape(len(spans), -1, key_heads(cache), cache.shape[-1])
        return jnp.where(chunk.is_seen.any(1)[:, :, None, None], keys, 0)

"""How large paged attention's tiles of queries and chunks of keys are on each kind of device."""

import dataclasses
from typing import Literal

_FEW_QUERIES = 8  # In a tile that counts as decoding.
_MOST_SIDE_BY_SIDE = 64  # Of tiles that may differ much in length.
_SHORTEST_CHUNK = 256  # Fewer keys would save less than the launches take.
_LOOPED_BYTES = 2**28  # A chunk's keys and logits, in a loop.
_UNROLLED_BYTES = 2**30  # The same without a loop, where each chunk adds to the program.
_MOST_UNROLLED = 16
_ALWAYS_UNROLLED = 32  # Queries.
_MOST_SCORES = 2**24  # That a batch of tiles keeps until it has seen all its keys.


@dataclasses.dataclass(frozen=True)
class Extent:
    """What the shapes of a call say about its work."""

    tokens: int
    sequences: int
    max_q_len: int
    heads: int
    kv_heads: int
    key_bytes: int  # That a tile reads for each key, with its value.
    page_size: int
    capacity: int  # The most keys that a sequence can have.
    window: int | None

    def queries(self, most_rows: int) -> int:
        """No more than the mean, so that decoding sequences beside a prefill waste little."""
        mean = -(-self.tokens // self.sequences)
        return max(1, min(self.max_q_len, mean, most_rows * self.kv_heads // self.heads, 256))

    def tiles(self, queries: int) -> int:
        with_padding = self.tokens + self.sequences * (queries - 1)
        each = -(-self.max_q_len // queries)
        return min(self.tokens, with_padding // queries, self.sequences * each)

    def span(self, longest: int) -> int:
        return max(n for n in range(1, min(self.page_size, longest) + 1) if self.page_size % n == 0)

    def reach(self, queries: int, span: int) -> int:
        """The most spans that a tile reads. A window may start anywhere in one."""
        keys = self.capacity if self.window is None else self.window + queries + span - 2
        return -(-min(keys, self.capacity) // span)

    def short_window(self, chunk: int) -> int | None:
        """In a tile or a chunk much longer than the window, most logits would be masked."""
        if self.window is None or 4 * self.window > chunk:
            return None
        return max(1 << (self.window - 1).bit_length(), 16)


@dataclasses.dataclass(frozen=True)
class Sizes:
    queries: int  # In a tile. They belong to one sequence.
    tiles: int  # At most, in the whole call.
    batch: int  # Tiles that are computed side by side.
    span: int  # Keys that are fetched as one piece. It divides the page size.
    spans: int  # In a chunk.
    chunks: int  # At most, for a tile.
    loops: Literal["dynamic", "fixed", "none"]
    least_keys: int = 0  # That a batch is known to need.

    @classmethod
    def for_cpu(cls, extent: Extent, keys: int = 256) -> "Sizes":
        queries, longest_span = extent.queries(most_rows=256), 256
        if window := extent.short_window(keys):
            queries, longest_span, keys = min(queries, 2 * window), window, 4 * window
        span = extent.span(longest_span)
        spans = min(keys, extent.capacity) // span
        batch = min(_MOST_SIDE_BY_SIDE, 2**15 // (queries * extent.heads * span * spans))
        if extent.sequences <= 64:  # Side by side, short sequences would wait for long ones.
            batch = 1
        tiles, batch = _in_even_batches(extent.tiles(queries), batch)
        chunks = -(-extent.reach(queries, span) // spans)
        return cls(queries, tiles, batch, span, spans, chunks, "dynamic")

    @classmethod
    def for_accelerator(cls, extent: Extent) -> "Sizes":
        """Decoding is one batch with no loop. Its chunks are long, so that they are few."""
        queries, keys = extent.queries(most_rows=512), 1024
        if extent.max_q_len <= _FEW_QUERIES:
            queries = extent.max_q_len
        window = extent.short_window(keys)
        queries = min(queries, 2 * window) if window else queries
        tiles, span = extent.tiles(queries), extent.span(min(window or 128, 128))
        reach = extent.reach(queries, span)
        # A logit is held in float32, and its weight in 16 bits.
        span_bytes = span * (extent.key_bytes + 6 * queries * extent.heads)

        chunks = -(-tiles * reach * span_bytes // _UNROLLED_BYTES)
        is_few = tiles <= _MOST_SIDE_BY_SIDE and queries <= _FEW_QUERIES
        # Past the most chunks each one grows, which only a small batch can afford.
        is_few &= chunks <= _MOST_UNROLLED or tiles * queries <= _ALWAYS_UNROLLED
        if is_few or (extent.max_q_len == 1 and chunks <= _MOST_UNROLLED // 4):
            unit = -(-_SHORTEST_CHUNK // span)
            spans = min(-(-reach // (min(chunks, _MOST_UNROLLED) * unit)) * unit, reach)
            return cls(queries, tiles, tiles, span, spans, -(-reach // spans), "none")

        spans = min(keys // span, reach)
        batch = _LOOPED_BYTES // (spans * span_bytes)
        if spans < reach:
            batch = min(batch, _MOST_SIDE_BY_SIDE)
        tiles, batch = _in_even_batches(tiles, batch)
        return cls(queries, tiles, batch, span, spans, -(-reach // spans), "fixed")

    @classmethod
    def for_long_tiles(cls, extent: Extent, queries: int, tiles: int) -> "Sizes":
        """One tile at a time, since each has enough logits to fill the device."""
        span = extent.span(128)
        reach = extent.reach(queries, span)
        keys = 512 if queries * extent.heads > 2**15 else 1024
        spans = min(keys // span, reach)
        return cls(queries, tiles, 1, span, spans, -(-reach // spans), "fixed")

    def keeping_scores(self, extent: Extent, least_keys: int) -> "Sizes":
        """For queries that keep a score for each key: fewer at a time, in longer chunks."""
        if self.loops == "none":  # Its logits are bounded, and outnumber the scores.
            return dataclasses.replace(self, least_keys=least_keys)
        most = max(_MOST_SCORES // extent.capacity, 1)
        queries = min(self.queries, most)
        tiles, batch = _in_even_batches(extent.tiles(queries), min(self.batch, most // queries))
        reach = extent.reach(queries, self.span)
        spans = min(self.spans * (self.batch * self.queries // (batch * queries)), reach)
        return Sizes(queries, tiles, batch, self.span, spans, -(-reach // spans), self.loops)

    def short_chunks(self) -> list[int]:
        """Doubling numbers of spans, for when less than a chunk is needed."""
        shortest = -(-_SHORTEST_CHUNK // self.span)
        doubling = (shortest << i for i in range(self.spans.bit_length()))
        return [n for n in doubling if n < self.spans and n * self.span >= self.least_keys]


def _in_even_batches(tiles: int, most: int) -> tuple[int, int]:
    """The number of tiles with padding, and the size of a batch."""
    count = -(-tiles // max(most, 1))
    batch = -(-tiles // count)
    return count * batch, batch

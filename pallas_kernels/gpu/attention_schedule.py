"""Shares paged attention evenly among multiprocessors, whatever the lengths are.

A row is one head of one query. A tile is a run of rows of one sequence, and needs some blocks of
keys. The blocks of all tiles are laid end to end and cut into equal shares, one per worker, so a
worker has whole tiles and at most two pieces of tiles that it shares with its neighbours.
Where there are several key heads, each has its own workers, and all follow the same schedule.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.gpu.prefix_sums import count_at_most, running_total, search
from pallas_kernels.gpu.warpgroup import Scalar, ceil_div, multiprocessors

BLOCK = 64  # keys per step, and rows per warpgroup
TILE_OVERHEAD = 2  # loading a tile's queries and storing its output, in blocks


@dataclasses.dataclass(frozen=True)
class Tiling:
    blocks: int = dataclasses.field(default_factory=multiprocessors)
    least_share: int = 4  # in blocks of keys; shorter pieces cost more to merge than they save

    def __post_init__(self) -> None:
        if min(self.blocks, self.least_share) < 1:
            raise ValueError(f"tile settings must be positive: {self}")


class Tile(NamedTuple):
    sequence: Array
    first_row: Array
    end_row: Array
    keys: Array  # how many its last query sees
    keys_at_token_zero: Array  # causally, the query at packed position t sees this many plus t
    skipped: Array  # blocks before its first query's window
    blocks: Array


@dataclasses.dataclass(frozen=True)
class Mask:
    """Which keys a query sees. Key i stands for the `block` tokens from `i * stride` on."""

    causal: bool
    window: int | None = None
    block: int = 1
    stride: int = 1

    def most_tokens(self, keys: int) -> int:
        return keys * self.stride + self.block - 1

    def keys_in(self, tokens: Array) -> Array:
        return lax.div(jnp.maximum(tokens - (self.block - self.stride), 0), self.stride)

    def end(self, tile: Tile, token: Array) -> Array:
        """One past the last key that the query at this packed position sees."""
        if not self.causal:
            return tile.keys
        return jnp.minimum(self.keys_in(token + tile.keys_at_token_zero), tile.keys)

    def start(self, end: Array) -> Array | None:
        """The first key of a query with this end, if there is a window. It may be negative."""
        return None if self.window is None else end - self.window


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["tiles", "ends", "largest"],
    meta_fields=["workers", "least_share", "key_heads", "row_strides"],
)
@dataclasses.dataclass(frozen=True)
class Schedule:
    tiles: Int32[Array, "fields tiles"]
    ends: Int32[Array, " tiles"]  # where each tile's cost ends on the line
    largest: Int32[Array, "1"]  # of the costs
    workers: int
    least_share: int
    key_heads: int = 1
    row_strides: tuple[int, int] = (1, 0)

    def address(self, tile: Tile, key_head: Scalar) -> Array:
        """Where a tile's rows start in the queries and the results."""
        return tile.first_row * self.row_strides[0] + key_head * self.row_strides[1]


class Piece(NamedTuple):
    """The blocks of one tile that fall to one worker."""

    tile: Tile
    start: Array  # of the tile, on the line
    first_block: Array
    end_block: Array


def most_tiles(tokens: int, heads: int, sequences: int, tile_rows: int, packed: bool) -> int:
    if not packed or heads == tile_rows:
        return tokens
    return tokens * heads // tile_rows + sequences + 1


def fits_32_bits(tiles: int, blocks: int, *counts: int) -> bool:
    """Whether the counters hold this many tiles of this many blocks, and the other counts."""
    return max(2 * tiles * (blocks + TILE_OVERHEAD), *counts) < 2**31


def _cut_into_tiles(
    kv_lens: Array, q_lens: Array | None, tokens: int, heads: int, tile_rows: int
) -> tuple[Array, ...]:
    sequences = len(kv_lens)
    tile = jnp.arange(most_tiles(tokens, heads, sequences, tile_rows, q_lens is not None))
    if q_lens is None:
        return tile, tile * heads, (tile + 1) * heads, kv_lens, kv_lens - tile

    # Tokens past the last sequence form one more, with no keys, so that they come out as zeros.
    q_lens = jnp.append(jnp.clip(q_lens, 0, tokens), tokens)
    kv_lens = jnp.append(kv_lens, 0)
    q_ends = running_total(q_lens)
    first_rows, end_rows = (jnp.minimum(q, tokens) * heads for q in (q_ends - q_lens, q_ends))
    counts = ceil_div(end_rows - first_rows, tile_rows)
    tile_ends = running_total(counts)
    owner = jnp.minimum(count_at_most(tile_ends, tile), sequences)
    first_row = first_rows[owner] + (tile - (tile_ends - counts)[owner]) * tile_rows
    end_row = jnp.minimum(first_row + tile_rows, end_rows[owner])
    keys, at_zero = kv_lens[owner], (kv_lens - q_ends + 1)[owner]
    return jnp.minimum(owner, sequences - 1), first_row, end_row, keys, at_zero


def make_schedule(
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"] | None,
    *,
    tokens: int,
    heads: int,
    tile_rows: int,
    page_size: int,
    mask: Mask,
    workers: int,
    least_share: int,
) -> Schedule:
    """Blocks do not cross multiples of `page_size`. With a window, BLOCK must divide it."""
    sequence, first_row, end_row, lens, at_zero = _cut_into_tiles(
        kv_lens, q_lens, tokens, heads, tile_rows
    )
    none = jnp.zeros_like(lens)
    tile = Tile(sequence, first_row, end_row, mask.keys_in(lens), at_zero, none, none)
    keys = mask.end(tile, (end_row - 1) // heads)
    start = mask.start(mask.end(tile, first_row // heads))
    skipped = none if start is None else lax.div(jnp.clip(start, 0, keys), BLOCK)
    blocks = lax.div(keys, page_size) * -(-page_size // BLOCK)
    blocks += ceil_div(lax.rem(keys, page_size), BLOCK) - skipped
    costs = jnp.maximum(blocks, 1) + TILE_OVERHEAD
    tiles = jnp.stack(tile._replace(keys=keys, skipped=skipped, blocks=blocks))
    return Schedule(tiles, running_total(costs), costs.max()[None], workers, least_share)


class Shares:
    """Inside a kernel: the schedule, cut into one share for each worker."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.count = schedule, schedule.ends.shape[0]
        even = ceil_div(schedule.ends[self.count - 1], schedule.workers)
        even, largest = jnp.maximum(even, schedule.least_share), schedule.largest[0]
        # Tiles of equal length that nearly divide among the workers are better left whole.
        whole_tiles = ceil_div(even, largest) * largest
        self.size = jnp.where(whole_tiles - even <= lax.div(even, 12), whole_tiles, even)

    def first_tile(self, worker: Scalar) -> Array:
        return search(self.schedule.ends, worker * self.size + TILE_OVERHEAD)

    def end_tile(self, worker: Scalar) -> Array:
        finished = search(self.schedule.ends, (worker + 1) * self.size - 1)
        return jnp.minimum(finished + 1, self.count)

    def piece(self, worker: Scalar, index: Scalar) -> Piece:
        tile = Tile(*(self.schedule.tiles[field, index] for field in range(len(Tile._fields))))
        start = self.schedule.ends[index] - jnp.maximum(tile.blocks, 1) - TILE_OVERHEAD
        first = worker * self.size - start
        end = jnp.minimum(first + self.size, tile.blocks)
        return Piece(tile, start, jnp.maximum(first, 0), end)

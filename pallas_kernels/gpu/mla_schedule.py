"""Shares paged attention evenly among multiprocessors, whatever the lengths are.

A row is one head of one query. A tile is a run of rows of one sequence, and needs some blocks of
keys. The blocks of all tiles are laid end to end and cut into equal shares, one per worker, so a
worker has whole tiles and at most two pieces of tiles that it shares with its neighbours.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.gpu.prefix_sums import count_at_most, running_total, search
from pallas_kernels.gpu.warpgroup import Scalar, ceil_div

BLOCK = 64  # keys per step, and rows per multiprocessor
TILE_OVERHEAD = 2  # loading a tile's queries and storing its output, in blocks


class Tile(NamedTuple):
    sequence: Array
    first_row: Array
    end_row: Array
    keys: Array  # how many its last query sees
    keys_at_token_zero: Array  # causally, the query at packed position t sees this many plus t
    blocks: Array


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["tiles", "ends", "largest"],
    meta_fields=["workers", "least_share"],
)
@dataclasses.dataclass(frozen=True)
class Schedule:
    tiles: Int32[Array, "fields tiles"]
    ends: Int32[Array, " tiles"]  # where each tile's cost ends on the line
    largest: Int32[Array, "1"]  # of the costs
    workers: int
    least_share: int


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


def _cut_into_tiles(
    kv_lens: Array, q_lens: Array | None, tokens: int, heads: int, tile_rows: int, causal: bool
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
    if causal:
        keys = jnp.clip(at_zero + (end_row - 1) // heads, 0, keys)
    return jnp.minimum(owner, sequences - 1), first_row, end_row, keys, at_zero


def make_schedule(
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"] | None,
    *,
    tokens: int,
    heads: int,
    tile_rows: int,
    page_size: int,
    causal: bool,
    workers: int,
    least_share: int,
) -> Schedule:
    fields = _cut_into_tiles(kv_lens, q_lens, tokens, heads, tile_rows, causal)
    keys = fields[3]
    blocks = lax.div(keys, page_size) * -(-page_size // BLOCK)
    blocks += ceil_div(lax.rem(keys, page_size), BLOCK)
    costs = jnp.maximum(blocks, 1) + TILE_OVERHEAD
    tiles = jnp.stack([*fields, blocks])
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

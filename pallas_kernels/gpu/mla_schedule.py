"""Shares paged attention evenly among multiprocessors, whatever the lengths are.

A row is one head of one query. A tile is a run of rows of one sequence, and needs some blocks of
keys. The blocks of all tiles are laid end to end and cut into equal shares, one per worker, so a
worker has whole tiles and at most two pieces of tiles that it shares with its neighbours.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.gpu.prefix_sums import count_at_most, running_total
from pallas_kernels.gpu.warpgroup import Ref, Scalar, ceil_div

BLOCK = 64  # keys per step, and rows per multiprocessor
TILE_OVERHEAD = 2  # loading a tile's queries and storing its output, in blocks


class Tile(NamedTuple):
    sequence: Array
    first_row: Array
    end_row: Array
    keys: Array  # how many its last query sees
    keys_at_token_zero: Array  # causally, the query at packed position t sees this many plus t
    blocks: Array


class Schedule(NamedTuple):
    tiles: Int32[Array, "fields tiles"]
    ends: Int32[Array, " tiles"]  # where each tile's cost ends on the line
    share: Int32[Array, "1"]
    first_tile: Int32[Array, " workers"]
    end_tile: Int32[Array, " workers"]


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
    ends = running_total(costs)

    share = jnp.maximum(ceil_div(costs.sum(), workers), least_share)
    # Tiles of equal length that nearly divide among the workers are better left whole.
    whole_tiles = ceil_div(share, costs.max()) * costs.max()
    share = jnp.where(whole_tiles - share <= share // 12, whole_tiles, share)

    cuts = jnp.arange(workers) * share
    return Schedule(
        tiles=jnp.stack([*fields, blocks]),
        ends=ends,
        share=share[None],
        first_tile=count_at_most(ends - TILE_OVERHEAD, cuts),
        end_tile=count_at_most(ends - costs, cuts + share - 1),
    )


def read_piece(schedule: Ref, worker: Scalar, index: Scalar) -> Piece:
    """Inside a kernel: the worker's part of tile `index`, which is clamped into range."""
    index = jnp.minimum(index, schedule.ends.shape[0] - 1)
    tile = Tile(*(schedule.tiles[field, index] for field in range(len(Tile._fields))))
    start = schedule.ends[index] - jnp.maximum(tile.blocks, 1) - TILE_OVERHEAD
    share = schedule.share[0]
    first = worker * share - start
    return Piece(tile, start, jnp.maximum(first, 0), jnp.minimum(first + share, tile.blocks))

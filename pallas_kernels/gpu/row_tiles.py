"""Cuts rows grouped by expert into tiles. An empty expert gets none."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.gpu.prefix_sums import running_total, search
from pallas_kernels.gpu.warpgroup import Ref, ceil_div

ROW_ALIGNMENT = 8  # a tensor-core operand is copied in whole tiles of 8 rows


class RowTile(NamedTuple):
    expert: Array | int
    top: Array  # aligned, so up to 7 rows above `first_row` are computed and not stored
    first_row: Array | int
    end_row: Array | int


class RowTiles(NamedTuple):
    """Running totals over the experts."""

    row_ends: Int32[Array, " E"]
    tile_ends: Int32[Array, " E"]


def most_row_tiles(rows: int, experts: int, tile_rows: int) -> int:
    return (rows + min(experts, rows) * (ROW_ALIGNMENT - 1 + tile_rows - 1)) // tile_rows


def row_ends(group_sizes: Int32[Array, " E"], rows: int) -> Int32[Array, " E"]:
    """Negative sizes count as zero, and groups are cut off at `rows`."""
    return jnp.minimum(running_total(jnp.clip(group_sizes, 0, rows)), rows)


def make_row_tiles(group_sizes: Int32[Array, " E"], rows: int, tile_rows: int) -> RowTiles:
    ends = row_ends(group_sizes, rows)
    starts = jnp.append(0, ends[:-1])
    counts = jnp.where(ends > starts, ceil_div(ends - (starts & -ROW_ALIGNMENT), tile_rows), 0)
    return RowTiles(ends, running_total(counts))


def read_row_tile(tiles: Ref, index: Array, tile_rows: int) -> RowTile:
    """Inside a kernel: tile number `index` of those in use."""
    expert = search(tiles.tile_ends, index)
    first_row, first_tile = (
        jnp.where(expert > 0, ends[jnp.maximum(expert - 1, 0)], 0) for ends in tiles
    )
    top = (first_row & -ROW_ALIGNMENT) + (index - first_tile) * tile_rows
    return RowTile(expert, top, first_row, tiles.row_ends[expert])

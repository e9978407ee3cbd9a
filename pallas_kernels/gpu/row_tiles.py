"""Cuts rows grouped by expert into tiles. An empty expert gets none."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.gpu.prefix_sums import count_at_most, running_total
from pallas_kernels.gpu.warpgroup import ceil_div

ROW_ALIGNMENT = 8  # a tensor-core operand is copied in whole tiles of 8 rows


class RowTile(NamedTuple):
    expert: Array | int
    top: Array | int  # aligned, so up to 7 rows above `first_row` are computed and not stored
    first_row: Array | int
    end_row: Array | int


class RowTiles(NamedTuple):
    table: Int32[Array, "4 tiles"]
    totals: Int32[Array, "2"]  # tiles and rows in use


def most_row_tiles(rows: int, experts: int, tile_rows: int) -> int:
    return (rows + min(experts, rows) * (ROW_ALIGNMENT - 1 + tile_rows - 1)) // tile_rows


def make_row_tiles(group_sizes: Int32[Array, " E"], rows: int, tile_rows: int) -> RowTiles:
    """Negative sizes count as zero, and groups are cut off at `rows`."""
    sizes = jnp.clip(group_sizes, 0, rows)
    ends = running_total(sizes)
    starts, ends = jnp.minimum(ends - sizes, rows), jnp.minimum(ends, rows)
    tops = starts & -ROW_ALIGNMENT
    counts = jnp.where(ends > starts, ceil_div(ends - tops, tile_rows), 0)
    tile_ends = running_total(counts)

    tile = jnp.arange(most_row_tiles(rows, len(sizes), tile_rows))
    expert = jnp.minimum(count_at_most(tile_ends, tile), len(sizes) - 1)
    top = (tops - (tile_ends - counts) * tile_rows)[expert] + tile * tile_rows
    return RowTiles(
        table=jnp.stack([expert, top, starts[expert], ends[expert]]),
        totals=jnp.stack([tile_ends[-1], ends[-1]]),
    )

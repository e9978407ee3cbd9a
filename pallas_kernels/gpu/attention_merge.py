"""Merges, by log-sum-exp, the pieces of attention tiles that were shared among workers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.attention_schedule import BLOCK, Piece, Schedule, Shares
from pallas_kernels.gpu.lanes import along_row, load, store
from pallas_kernels.gpu.registers import store_rows
from pallas_kernels.gpu.warpgroup import Ref, Scalar, plgpu

_RESIDENT_BLOCKS = 8  # per multiprocessor; one wave only, since most may find nothing to do
_LOADS_IN_FLIGHT = 8


def _piece_slot(worker: Array, *, opens_tile: Array) -> Array:
    """A worker may finish a tile that an earlier one opened, and open one that it cannot finish."""
    return 2 * worker + jnp.where(opens_tile, 1, 0)


class Rows(NamedTuple):
    """The part of a tile that one warpgroup holds in its rows, which are usually 64."""

    first: Array  # in the queries and the results
    size: Array
    top: Array  # the start of that many in-bounds rows around ours

    @classmethod
    def at(cls, first: Array, remaining: Array, total: int, held: int = BLOCK) -> "Rows":
        return cls(first, jnp.minimum(remaining, held), jnp.minimum(first, total - held))

    def write(self, target: Ref, value: Array, row: Array, *left: Scalar) -> None:
        """Stores our rows of `value`, the first of them at `row`."""
        origin, rows = (row + self.top - self.first, *left), (row, row + self.size)
        store_rows(target, value.astype(target.dtype), origin=origin, rows=rows)


def store_piece(
    piece: Piece,
    rows: Rows,
    place: tuple[Array, Scalar, int],
    value: Array,
    targets: tuple[Ref, Ref],
    *left: Scalar,
) -> None:
    """Writes a whole tile to the first target, and a piece to the second, to await merging.

    `place` is the worker, and which of how many runs of 64 rows in its slot these are.
    """
    (worker, run, runs), (final, partial) = place, targets
    slot = _piece_slot(worker, opens_tile=piece.first_block == 0)
    lax.cond(
        piece.end_block - piece.first_block == piece.tile.blocks,
        lambda: rows.write(final, value, rows.first, *left),
        lambda: rows.write(partial, value, (slot * runs + run) * BLOCK, *left),
    )


def result_types(
    schedule: Schedule, rows: int, tile_rows: int, width: int, dtype: jnp.dtype
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """What a kernel must produce for `merge_pieces`."""
    piece_rows = 2 * schedule.workers * schedule.key_heads * tile_rows
    return (
        jax.ShapeDtypeStruct((rows, width), dtype),
        jax.ShapeDtypeStruct((rows,), jnp.float32),
        jax.ShapeDtypeStruct((piece_rows, width), jnp.float32),
        jax.ShapeDtypeStruct((piece_rows,), jnp.float32),
    )


def merge_pieces(
    schedule: Schedule,
    out: Float[Array, "rows L"],
    lse: Float32[Array, " rows"],
    piece_out: Float32[Array, "piece_rows L"],
    piece_lse: Float32[Array, " piece_rows"],
) -> tuple[Float[Array, "rows L"], Float32[Array, " rows"]]:
    """Fills in, in place, the rows of `out` and `lse` that belong to shared tiles."""
    workers, key_heads, tiles = schedule.workers, schedule.key_heads, len(schedule.ends)
    tile_rows, rank = len(piece_lse) // (2 * workers * key_heads), out.shape[1]
    # Only a worker's last tile can be opened by it and shared, so these are all that may be.
    candidates = min(tiles, workers)
    resident = _RESIDENT_BLOCKS * wg.multiprocessors()
    parts = max(min(resident // (candidates * key_heads), tile_rows), 1)
    along_rank = along_row(rank, 4 if rank % 512 == 0 else 1)[0].layout

    def merge(schedule: Schedule, piece_out: Ref, piece_lse: Ref, out: Ref, lse: Ref) -> None:
        shares = Shares(schedule)
        candidate, part = lax.axis_index("candidate"), lax.axis_index("part")
        key_head = lax.axis_index("key_head")
        index = candidate if tiles <= workers else shares.end_tile(candidate) - 1
        tile, start = shares.piece(0, index)[:2]
        worker = lax.div(start, shares.size)
        count = lax.div(start + tile.blocks - 1, shares.size) - worker + 1
        is_ours = True if tiles <= workers else worker == candidate
        rows = jnp.where((count > 1) & is_ours, tile.end_row - tile.first_row, 0)

        @pl.loop(0, wg.ceil_div(jnp.maximum(rows - part, 0), parts))
        def _(i: Array) -> None:
            row = part + i * parts

            def add_pieces(batch: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                peak, total, sums = carry
                logs, values = [], []
                for j in range(_LOADS_IN_FLIGHT):
                    n = batch * _LOADS_IN_FLIGHT + j
                    slot = _piece_slot(worker + jnp.minimum(n, count - 1), opens_tile=n == 0)
                    at = (slot * key_heads + key_head) * tile_rows + row
                    logs.append(jnp.where(n < count, piece_lse[at], -jnp.inf))
                    values.append(load(piece_out.at[at], along_rank))
                new_peak = peak
                for log in logs:
                    new_peak = jnp.maximum(new_peak, log)
                shrink = jnp.exp(peak - new_peak)
                total, sums = total * shrink, sums * shrink
                for log, value in zip(logs, values, strict=True):
                    weight = jnp.exp(log - new_peak)
                    total, sums = total + weight, sums + weight * value
                return new_peak, total, sums

            empty = jnp.finfo(jnp.float32).min, jnp.float32(0), wg.filled((rank,), 0, along_rank)
            batches = wg.ceil_div(count, _LOADS_IN_FLIGHT)
            peak, total, sums = lax.fori_loop(0, batches, add_pieces, empty)
            at = schedule.address(tile, key_head) + row
            store(out.at[at], (sums * jnp.where(total == 0, 0, 1 / total)).astype(out.dtype))
            lse[at] = peak + jnp.log(total)

    out_ref, lse_ref = jax.new_ref(out), jax.new_ref(lse)
    plgpu.kernel(
        merge,
        grid=(candidates, key_heads, parts),
        grid_names=("candidate", "key_head", "part"),
        kernel_name="attention_merge",
        compiler_params=wg.compiler_params(approx_math=True),
    )(schedule, piece_out, piece_lse, out_ref, lse_ref)
    return jax.freeze(out_ref), jax.freeze(lse_ref)

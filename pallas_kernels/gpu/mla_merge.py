"""Merges, by log-sum-exp, the pieces of attention tiles that were shared among workers."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.mla_schedule import Schedule, read_piece
from pallas_kernels.gpu.warpgroup import Ref, plgpu

_BLOCKS_PER_TILE = 16  # 132 x 16 small blocks are resident at once, and most find nothing to do
_LOADS_IN_FLIGHT = 8


def piece_slot(worker: Array, *, opens_tile: Array) -> Array:
    """A worker may finish a tile that an earlier one opened, and open one that it cannot finish."""
    return 2 * worker + jnp.where(opens_tile, 1, 0)


def merge_pieces(
    schedule: Schedule,
    out: Float[Array, "rows L"],
    lse: Float32[Array, " rows"],
    piece_out: Float32[Array, "piece_rows L"],
    piece_lse: Float32[Array, " piece_rows"],
) -> tuple[Float[Array, "rows L"], Float32[Array, " rows"]]:
    """Fills in, in place, the rows of `out` and `lse` that belong to shared tiles."""
    workers = len(schedule.first_tile)
    tile_rows, rank = len(piece_lse) // (2 * workers), out.shape[1]
    spread = plgpu.Layout.WG_STRIDED((rank,), vec_size=4 if rank % 512 == 0 else 1)

    def merge(schedule: Ref, piece_out: Ref, piece_lse: Ref, out: Ref, lse: Ref) -> None:
        worker, part = lax.axis_index("worker"), lax.axis_index("part")
        share = schedule.share[0]
        tile, start, *_ = read_piece(schedule, worker, schedule.end_tile[worker] - 1)
        count = lax.div(start + tile.blocks - 1, share) - worker + 1
        opened_here = (start >= worker * share) & (count > 1)
        rows = jnp.where(opened_here, tile.end_row - tile.first_row, 0)

        @pl.loop(0, wg.ceil_div(jnp.maximum(rows - part, 0), _BLOCKS_PER_TILE))
        def _(i: Array) -> None:
            row = part + i * _BLOCKS_PER_TILE

            def add_pieces(batch: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                peak, total, sums = carry
                logs, values = [], []
                for j in range(_LOADS_IN_FLIGHT):
                    n = batch * _LOADS_IN_FLIGHT + j
                    slot = piece_slot(worker + jnp.minimum(n, count - 1), opens_tile=n == 0)
                    at = slot * tile_rows + row
                    logs.append(jnp.where(n < count, piece_lse[at], -jnp.inf))
                    values.append(plgpu.load(piece_out.at[at], layout=spread))
                new_peak = peak
                for log in logs:
                    new_peak = jnp.maximum(new_peak, log)
                shrink = jnp.exp(peak - new_peak)
                total, sums = total * shrink, sums * shrink
                for log, value in zip(logs, values, strict=True):
                    weight = jnp.exp(log - new_peak)
                    total, sums = total + weight, sums + weight * value
                return new_peak, total, sums

            empty = jnp.finfo(jnp.float32).min, jnp.float32(0), wg.filled((rank,), 0, spread)
            batches = wg.ceil_div(count, _LOADS_IN_FLIGHT)
            peak, total, sums = lax.fori_loop(0, batches, add_pieces, empty)
            out[tile.first_row + row] = (sums * jnp.where(total == 0, 0, 1 / total)).astype(
                out.dtype
            )
            lse[tile.first_row + row] = peak + jnp.log(total)

    out_ref, lse_ref = jax.new_ref(out), jax.new_ref(lse)
    plgpu.kernel(
        merge,
        grid=(workers, _BLOCKS_PER_TILE),
        grid_names=("worker", "part"),
        kernel_name="mla_merge",
        compiler_params=wg.compiler_params(approx_math=True),
    )(schedule, piece_out, piece_lse, out_ref, lse_ref)
    return jax.freeze(out_ref), jax.freeze(lse_ref)

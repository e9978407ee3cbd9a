"""Merges, by log-sum-exp, the pieces of attention tiles that were shared among workers."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.mla_schedule import Schedule, Shares
from pallas_kernels.gpu.warpgroup import Ref, plgpu

_RESIDENT_BLOCKS = 8  # per multiprocessor; one wave only, since most may find nothing to do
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
    workers, tiles = schedule.workers, len(schedule.ends)
    tile_rows, rank = len(piece_lse) // (2 * workers), out.shape[1]
    # Only a worker's last tile can be opened by it and shared, so these are all that may be.
    candidates = min(tiles, workers)
    parts = max(min(_RESIDENT_BLOCKS * wg.multiprocessors() // candidates, tile_rows), 1)
    spread = plgpu.Layout.WG_STRIDED((rank,), vec_size=4 if rank % 512 == 0 else 1)

    def merge(schedule: Schedule, piece_out: Ref, piece_lse: Ref, out: Ref, lse: Ref) -> None:
        shares = Shares(schedule)
        candidate, part = lax.axis_index("candidate"), lax.axis_index("part")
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
        grid=(candidates, parts),
        grid_names=("candidate", "part"),
        kernel_name="mla_merge",
        compiler_params=wg.compiler_params(approx_math=True),
    )(schedule, piece_out, piece_lse, out_ref, lse_ref)
    return jax.freeze(out_ref), jax.freeze(lse_ref)

"""Adds weighted expert rows back into their tokens, in one pass over memory.

XLA gathers the rows into token order, writes them out and reads them again to sum. Here the rows
stream through in the order they are stored, and are added to float32 sums that stay in VMEM. There
a row is folded to [columns / 128, 128], so that it fills registers and not one sublane of each.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import LANES, SUBLANES, aligned

_REGISTER = SUBLANES * LANES
_SLAB = 2 * SUBLANES  # rows or tokens that are unrolled


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int = 128
    columns: int = 4096

    def __post_init__(self) -> None:
        common.check_multiples(self, rows=_SLAB, columns=_REGISTER)


def refusal(tokens: int, top_k: int, dtype: DTypeLike) -> str | None:
    if 12 * tokens * top_k > common.SMEM_BUDGET:  # a token, a slot and a weight for each row
        return f"the indices of {tokens * top_k} rows do not fit SMEM"
    if _widest_block(tokens, dtype, Tiles()) < _REGISTER:
        return f"the sums of {tokens} tokens do not fit VMEM"
    return None


def _widest_block(tokens: int, dtype: DTypeLike, tiles: Tiles) -> int:
    token_bytes = 4 + 2 * jnp.dtype(dtype).itemsize
    return common.VMEM_BUDGET // (token_bytes * (tokens + _SLAB) + 8 * tiles.rows)


@functools.partial(jax.jit, static_argnames=("dtype", "tiles"))
def combine(
    y: Float[Array, "M H"],
    row_slots: Int32[Array, " M"],
    used_rows: Int32[Array, ""],
    weights: Float32[Array, "T K"],
    *,
    dtype: DTypeLike,
    tiles: Tiles,
) -> Float[Array, "T H"]:
    """Row i belongs to slot `row_slots[i]` = token * K + k.

    Rows with a negative slot, and those past `used_rows`, are ignored.
    """
    (rows, hidden), (tokens, top_k) = y.shape, weights.shape
    widest = min(tiles.columns, _widest_block(tokens, dtype, tiles))
    columns = common.even_block(common.round_up(hidden, _REGISTER), widest, _REGISTER)
    block_rows = min(tiles.rows, common.round_up(rows, _SLAB))
    block_tokens = common.round_up(tokens, _SLAB)

    used_rows = jnp.clip(used_rows, 0, min(rows, len(row_slots)))
    row_slots = jnp.pad(row_slots, (0, -len(row_slots) % block_rows))
    counts = (row_slots >= 0) & (jnp.arange(len(row_slots)) < used_rows)
    row_slots = jnp.clip(row_slots, 0, weights.size - 1)
    # Ignored rows may hold NaN. They go to a spare sum, which saves a branch for each row.
    row_tokens = jnp.where(counts, row_slots // top_k, block_tokens)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((tokens, hidden), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(pl.cdiv(hidden, columns), jnp.maximum(pl.cdiv(used_rows, block_rows), 1)),
            in_specs=[pl.BlockSpec((block_rows, columns), lambda j, i, *_: (i, j))],
            out_specs=pl.BlockSpec((block_tokens, columns), lambda j, i, *_: (0, j)),
            scratch_shapes=[
                pltpu.VMEM((count, columns // LANES, LANES), jnp.float32)
                for count in (block_tokens + 1, _SLAB)
            ],
        ),
        compiler_params=common.compiler_params(parallel=1, serial=1),
        name="combine",
    )(row_tokens, row_slots, weights.reshape(-1), y)


def _kernel(
    row_tokens: Any, row_slots: Any, weights: Any, y: Any, out: Any, sums: Any, rows: Any
) -> None:
    step, block_rows = pl.program_id(1), y.shape[0]
    for_each_token_slab = pl.loop(0, out.shape[0] // _SLAB)

    def clear(slab: Array) -> None:
        sums[aligned(slab, _SLAB)] = jnp.zeros(rows.shape, jnp.float32)

    def add_rows(slab: Array) -> None:
        rows[...] = y[aligned(slab, _SLAB), :].astype(jnp.float32).reshape(rows.shape)

        @pl.loop(0, _SLAB, unroll=True)
        def _(i: Array) -> None:
            row = step * block_rows + slab * _SLAB + i
            sums[row_tokens[row]] += weights[row_slots[row]] * rows[i]

    def store(slab: Array) -> None:
        tokens = aligned(slab, _SLAB)
        out[tokens, :] = sums[tokens].reshape(_SLAB, -1).astype(out.dtype)

    pl.when(step == 0)(lambda: for_each_token_slab(clear))
    pl.loop(0, block_rows // _SLAB)(add_rows)
    pl.when(step == pl.num_programs(1) - 1)(lambda: for_each_token_slab(store))

"""Grouped matmul over rows sorted by expert, with gate, up, SiLU and quantization fused.

A block of weights spans the whole depth. So an expert's weights are fetched once however many
row tiles it has, no partial sum leaves the core, and the epilogue sees finished values. The grid
is as long as the rows need: an empty expert has no step, and its weights are never read.

With transposed weights, the same kernel gives the gradient of a product's activations.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import INT8_ROWS, LANES, SUBLANES, Visits, aligned, divide
from pallas_kernels.tpu.product import Operand, accumulate, scale_sums
from pallas_kernels.tpu.quantizer import Quantizer


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Upper limits; a call shrinks them to its arrays and to VMEM."""

    rows: int  # in a block
    columns: int
    window: int  # rows in one pass through the weights; only those with the expert's rows are run
    depth_step: int = 512  # terms of the sum that are unrolled
    cores: int = 1  # that share the blocks of columns

    def __post_init__(self) -> None:
        common.check_multiples(self, window=SUBLANES, columns=LANES, depth_step=LANES, cores=1)
        common.check_multiples(self, rows=math.lcm(self.window, INT8_ROWS))


TILES = {
    # Decode streams weights. Blocks are wide, and tall so that few experts straddle two, since no
    # DMA runs behind a repeated block. The window is small so that scaling it hides behind the DMA.
    "decode": Tiles(rows=128, columns=4096, window=8),
    "mixed": Tiles(rows=256, columns=1024, window=64),
    "prefill": Tiles(rows=512, columns=1024, window=256),
}


class Block(NamedTuple):
    rows: int
    columns: int
    window: int

    @property
    def slab(self) -> int:
        """The fewest rows that hold a window and can be addressed at run time in any dtype."""
        return min(math.lcm(self.window, INT8_ROWS), self.rows)


def stage(rows: int, experts: int) -> str:
    rows_each = rows / min(experts, rows)
    return "decode" if rows_each <= 8 else "mixed" if rows_each <= 256 else "prefill"


def default_tiles(rows: int, experts: int, columns: int, cores: int) -> Tiles:
    tiles = TILES[stage(rows, experts)]
    # Each core needs a block of its own. With one expert and one block of rows it needs several,
    # or there is no DMA to compute behind.
    blocks = cores * (4 if experts == 1 and rows <= tiles.rows else 1)
    share = common.round_up(pl.cdiv(columns, blocks), 2 * LANES)
    return dataclasses.replace(tiles, columns=min(tiles.columns, share), cores=cores)


def fitted(x: Operand, weights: Sequence[Operand], tiles: Tiles) -> Block | None:
    """The largest block within `tiles` that fits VMEM, or None if the depth is too great."""
    row_bytes = 2 * x.row_bytes()  # all blocks are double-buffered
    most_rows = max(common.VMEM_BUDGET // 3 // row_bytes // INT8_ROWS, 1) * INT8_ROWS
    all_rows = common.round_up(x.values.shape[0], SUBLANES)
    window = min(tiles.window, most_rows, all_rows)
    rows = window
    if window < all_rows:
        slab = math.lcm(window, INT8_ROWS)
        rows = min(max(min(tiles.rows, most_rows) // slab, 1), pl.cdiv(all_rows, slab)) * slab
    column_bytes = 8 * rows
    for w in weights:
        dequantized = 0 if w.multiplied_as is None else 8 * tiles.depth_step
        column_bytes += w.column_bytes() + 8 * window + dequantized
    room = (common.VMEM_BUDGET - rows * row_bytes) // column_bytes
    stored = max(w.columns for w in weights)  # only one of gate and up may have been padded
    multiple = weights[0].column_multiple
    if weights[0].transposed and weights[0].scales is not None:
        stored = common.round_up(stored, LANES)  # Nibbles may hold one more than the result has.
    if room < max(min(multiple, stored), LANES):
        return None
    columns = common.even_block(stored, min(tiles.columns, room), multiple, tiles.cores)
    return Block(rows, columns, window)


@functools.partial(jax.jit, static_argnames=("columns", "dtype", "tiles"))
def grouped_matmul(
    x: Operand,
    weights: Sequence[Operand],
    group_sizes: Int32[Array, " E"],
    *,
    columns: int,
    dtype: DTypeLike,
    tiles: Tiles,
) -> Float[Array, "M columns"]:
    """`x @ w` for one weight, or `silu(x @ gate) * (x @ up)` for two. Spare rows are zero.

    The weights may be padded past the depth of `x` and past `columns`.
    """
    return _call(x, weights, group_sizes, columns, dtype, tiles).values


@functools.partial(jax.jit, static_argnames=("columns", "quantizer", "tiles"))
def quantized_grouped_matmul(
    x: Operand,
    weights: Sequence[Operand],
    group_sizes: Int32[Array, " E"],
    *,
    columns: int,
    quantizer: Quantizer,
    tiles: Tiles,
) -> Operand:
    """The same, quantized before it leaves VMEM. Groups must divide 128, and 128 `columns`."""
    out = _call(x, weights, group_sizes, columns, quantizer, tiles)
    scales = out.scales.swapaxes(0, 1).reshape(x.values.shape[0], -1)
    return out.like(out.values, scales[:, : quantizer.groups(columns)])


def _call(
    x: Operand,
    weights: Sequence[Operand],
    group_sizes: Array,
    columns: int,
    result: DTypeLike | Quantizer,
    tiles: Tiles,
) -> Operand:
    rows = x.values.shape[0]
    block = fitted(x, weights, tiles)
    if block is None:
        raise ValueError(f"a depth of {x.values.shape[1]} does not fit VMEM")
    block_rows, block_columns, window = block
    column_blocks = pl.cdiv(columns, block_columns)
    visits, steps = common.plan_visits(group_sizes, rows, block_rows)

    def row_spec(a: Array) -> pl.BlockSpec:
        return pl.BlockSpec((block_rows, a.shape[1]), lambda _, i, v: (v.tile[i], 0))

    weight_specs = [_weight_specs(w, block_columns) for w in weights]
    if isinstance(result, Quantizer):
        quantizer, groups = result, result.groups(block_columns)
        out = result.results((rows, columns), (column_blocks, rows, groups))
    else:
        quantizer, groups = None, 1
        out = Operand(jax.ShapeDtypeStruct((rows, columns), result))
    out_specs = out.like(
        pl.BlockSpec((block_rows, block_columns), lambda j, i, v: (v.tile[i], j)),
        pl.BlockSpec((None, block_rows, groups), lambda j, i, v: (j, v.tile[i], 0)),
    )
    staged = pltpu.VMEM((window, x.values.shape[1]), x.values.dtype)
    return pl.pallas_call(
        functools.partial(_kernel, block=block, depth_step=tiles.depth_step, quantizer=quantizer),
        out_shape=out,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(column_blocks, steps),
            in_specs=[jax.tree.map(row_spec, x), tuple(weight_specs)],
            out_specs=out_specs,
            scratch_shapes=[
                staged if window < block.slab else None,
                tuple(map(Operand.scale_buffer, weights, weight_specs)),
            ],
        ),
        compiler_params=common.compiler_params(parallel=1, serial=1),
        name="gated_matmul" if len(weights) == 2 else "grouped_matmul",
    )(visits, x, tuple(weights))


def _weight_specs(w: Operand, columns: int) -> Operand:
    def along_lanes(a: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, a.shape[1], columns), lambda j, i, v: (v.group[i], 0, j))

    def along_rows(a: Array, rows: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, rows, a.shape[2]), lambda j, i, v: (v.group[i], j, 0))

    def whole(a: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *a.shape[1:]), lambda _, i, v: (v.group[i], 0, 0))

    if not w.transposed:
        return jax.tree.map(along_lanes, w)
    values = along_rows(w.values, columns >> w.nibbles)
    if w.group is None or columns >= w.columns:  # Every block needs all the scales.
        return w.like(values, jax.tree.map(whole, w.scales))
    return w.like(values, along_rows(w.scales, columns // w.group))


def _kernel(
    visits: Visits,
    x: Operand,
    weights: Sequence[Operand],
    out: Operand,
    staged: Any,
    scale_buffers: Sequence[Any],
    *,
    block: Block,
    depth_step: int,
    quantizer: Quantizer | None,
) -> None:
    step, window, slab = pl.program_id(1), block.window, block.slab
    start, end = visits.rows_in_tile(step, block.rows)
    weights = list(map(Operand.with_scales_in, weights, scale_buffers))

    def clear(index: Array) -> None:
        for ref in jax.tree.leaves(out):
            ref[aligned(index, slab), :] = jnp.zeros((slab, ref.shape[1]), ref.dtype)

    def multiply(index: Array) -> None:
        slab_index = divide(index, slab // window)
        rows, top = aligned(slab_index, slab), index * window - slab_index * slab
        lhs = jax.tree.map(lambda ref: ref.at[aligned(index, window)], x)
        if staged is not None:
            _copy_window(x.values[rows, :], top, staged)
            lhs = lhs.like(staged, lhs.scales)

        def store_own_rows(ref: Any, result: Array) -> None:
            result = jnp.concatenate([result] * (slab // window))
            row = slab_index * slab + common.iota(result.shape, 0)
            own = (row >= jnp.maximum(start, index * window)) & (row < end)
            ref[rows, :] = jnp.where(own, result, ref[rows, :].astype(result.dtype)).astype(
                ref.dtype
            )

        result, *up = (scale_sums(accumulate(lhs, w, depth_step), lhs, w) for w in weights)
        if up:
            result = jax.nn.silu(result) * up[0]
        if quantizer:
            result, scales = quantizer(result)
            store_own_rows(out.scales, scales)
        # The expert's later rows in the slab are stored too, and then replaced by their own window.
        store_own_rows(out.values, result)

    pl.when(visits.opens_tile(step))(lambda: pl.loop(0, block.rows // slab)(clear))
    pl.loop(divide(start, window), divide(end + window - 1, window))(multiply)


def _copy_window(slab: Array, top: Array, staged: Any) -> None:
    window = staged.shape[0]
    wide = slab.astype(jnp.int32 if slab.dtype == jnp.int8 else jnp.float32)
    picked = wide[:window]
    for row in range(window, slab.shape[0], window):
        picked = jnp.where(top == row, wide[row : row + window], picked)
    staged[...] = picked.astype(staged.dtype)

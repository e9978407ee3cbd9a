"""The gradient of a grouped matmul's weights on Hopper: x.T @ dy over each expert's rows.

Blocks are persistent, and an item is one tile of one expert's result. One warpgroup copies 64 rows
of both operands at a time into a ring, and two multiply them, 64 inputs each. Copies start at
multiples of 8 rows, so an item's first and last step may hold other rows, and NaN among them. Those
are set to zero in shared memory. An empty expert takes no step, and gets zeros.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.registers import store_rows
from pallas_kernels.gpu.row_tiles import ROW_ALIGNMENT, row_ends
from pallas_kernels.gpu.warpgroup import MATRIX, Ref, plgpu

TILE = 64  # rows of a step, inputs of a warpgroup, and the step that must divide I and O
_MULTIPLIERS = 2
_INPUTS = _MULTIPLIERS * TILE
_RING_BYTES = 224 * 1024


@dataclasses.dataclass(frozen=True)
class Tiling:
    columns: int = 256
    multiprocessors: int = dataclasses.field(default_factory=wg.multiprocessors)

    def __post_init__(self) -> None:
        if self.columns not in (128, 256) or self.multiprocessors < 1:
            raise ValueError(f"there must be 128 or 256 columns, and a multiprocessor: {self}")


class _Shared(NamedTuple):
    x: Ref
    dy: Ref
    loaded: Ref
    masked: Ref
    consumed: Ref


class _Item(NamedTuple):
    expert: Array
    input: Array
    column: Array
    first_row: Array
    end_row: Array
    steps: Array

    def top(self, i: Array) -> Array:
        return (self.first_row & -ROW_ALIGNMENT) + i * TILE


class _Block:
    def __init__(self, ends: Ref, x: Ref, dy: Ref, out: Ref, shared: _Shared) -> None:
        self.ends, self.x, self.dy, self.out, self.shared = ends, x, dy, out, shared
        self.role, (self.stages, _, self.columns) = lax.axis_index("role"), shared.dy.shape

    def each_item(self, visit: Callable[[_Item, Array], None]) -> Array:
        """Visits this block's items, with the steps taken before each, and counts the steps."""
        height, width = pl.cdiv(self.x.shape[1], _INPUTS), pl.cdiv(self.dy.shape[1], self.columns)
        first, stride = lax.axis_index("block"), lax.axis_size("block")

        def decode(ordinal: Array, steps_before: Array) -> Array:
            number = first + ordinal * stride
            expert, column = (
                lax.div(number, height * width),
                lax.rem(lax.div(number, height), width),
            )
            start, end = self.ends[expert], self.ends[expert + 1]
            steps = jnp.where(end > start, wg.ceil_div(end - (start & -ROW_ALIGNMENT), TILE), 0)
            origin = lax.rem(number, height) * _INPUTS, column * self.columns
            visit(_Item(expert, *origin, start, end, steps), steps_before)
            return steps_before + steps

        items = (self.ends.shape[0] - 1) * height * width
        return lax.fori_loop(0, wg.ceil_div(items - first, stride), decode, jnp.int32(0))

    def produce(self) -> None:
        shared = self.shared

        def copy_item(item: _Item, steps_before: Array) -> None:
            @pl.loop(0, item.steps)
            def _(i: Array) -> None:
                stage = lax.rem(steps_before + i, self.stages)
                reused = steps_before + i >= self.stages
                pl.when(reused)(lambda: plgpu.barrier_wait(shared.consumed.at[stage]))
                rows = pl.ds(pl.multiple_of(item.top(i), ROW_ALIGNMENT), TILE)
                for window, ring in (
                    (self.x.at[rows, pl.ds(item.input, _INPUTS)], shared.x),
                    (self.dy.at[rows, pl.ds(item.column, self.columns)], shared.dy),
                ):
                    plgpu.copy_gmem_to_smem(window, ring.at[stage], shared.loaded.at[stage])

        in_use = jnp.minimum(self.each_item(copy_item), self.stages)
        pl.loop(0, in_use)(lambda stage: plgpu.barrier_wait(shared.consumed.at[stage]))

    def keep_rows(self, stage: Array, low: Array, high: Array) -> None:
        """Zeroes a slot's other rows. Each warpgroup takes half of the columns."""
        rows = plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 0, layout=MATRIX)
        for ring in (self.shared.x, self.shared.dy):
            for left in range(0, ring.shape[2], _INPUTS):
                part = ring.at[stage, :, pl.ds(left + self.role * TILE, TILE)]
                values = plgpu.load(part, layout=MATRIX)
                part[...] = jnp.where((rows >= low) & (rows < high), values, 0)
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.shared.masked)
        plgpu.barrier_wait(self.shared.masked)

    def consume_item(self, item: _Item, steps_before: Array) -> None:
        shared = self.shared

        def release(i: Array) -> None:
            plgpu.barrier_arrive(shared.consumed.at[lax.rem(steps_before + i, self.stages)])

        def run(acc: Ref) -> Array:
            @pl.loop(0, item.steps)
            def _(i: Array) -> None:
                stage = lax.rem(steps_before + i, self.stages)
                low, high = item.first_row - item.top(i), item.end_row - item.top(i)
                plgpu.barrier_wait(shared.loaded.at[stage])
                pl.when((low > 0) | (high < TILE))(lambda: self.keep_rows(stage, low, high))
                own = shared.x.at[stage, :, pl.ds(self.role * TILE, TILE)]
                plgpu.wgmma(acc, own.transpose((1, 0)), shared.dy.at[stage])
                plgpu.wgmma_wait(1)
                pl.when(i > 0)(lambda: release(i - 1))

            return acc[...]

        sums = pl.run_scoped(run, plgpu.ACC((TILE, self.columns), jnp.float32))
        pl.when(item.steps > 0)(lambda: release(item.steps - 1))
        inputs = self.x.shape[1]
        top, rows = item.expert * inputs + item.input, (0, (item.expert + 1) * inputs)
        for left in range(0, self.columns, TILE):
            strip = sums[:, left : left + TILE].astype(self.out.dtype)
            origin = (top + self.role * TILE, item.column + left)
            store = functools.partial(store_rows, self.out, strip, origin=origin, rows=rows)
            pl.when(item.column + left < self.out.shape[1])(store)


def _run_block(*refs: Any) -> None:
    def produce() -> None:
        plgpu.set_max_registers(wg.COPIER_REGISTERS, action="decrease")
        _Block(*refs).produce()

    def consume() -> None:
        plgpu.set_max_registers(wg.MULTIPLIER_REGISTERS, action="increase")
        block = _Block(*refs)
        block.each_item(block.consume_item)

    lax.cond(lax.axis_index("role") == _MULTIPLIERS, produce, consume)


def weight_gradient(
    x: Float[Array, "M I"],
    dy: Float[Array, "M O"],
    group_sizes: Int32[Array, " E"],
    *,
    out_dtype: DTypeLike,
    tiling: Tiling,
) -> Float[Array, "E I O"]:
    """The operands share a 16-bit dtype. 8 divides M, and 64 divides I and O."""
    (rows, inputs), outputs, experts = x.shape, dy.shape[1], len(group_sizes)
    stages = _RING_BYTES // (TILE * (_INPUTS + tiling.columns) * 2)
    shared = _Shared(
        wg.operand_buffer((stages, TILE, _INPUTS), x.dtype),
        wg.operand_buffer((stages, TILE, tiling.columns), x.dtype),
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        masked=plgpu.Barrier(num_arrivals=_MULTIPLIERS),
        consumed=plgpu.Barrier(num_arrivals=_MULTIPLIERS, num_barriers=stages),
    )
    items = experts * pl.cdiv(inputs, _INPUTS) * pl.cdiv(outputs, tiling.columns)
    out = plgpu.kernel(
        _run_block,
        out_type=jax.ShapeDtypeStruct((experts * inputs, outputs), out_dtype),
        scratch_types=[shared],
        grid=(min(items, tiling.multiprocessors),),
        grid_names=("block",),
        num_threads=_MULTIPLIERS + 1,
        thread_name="role",
        kernel_name="weight_gradient",
        compiler_params=wg.compiler_params(),
    )(jnp.append(0, row_ends(group_sizes, rows)), x, dy)
    return out.reshape(experts, inputs, outputs)

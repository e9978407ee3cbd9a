"""Grouped matmul on Hopper, with float, int8, int4 or fp8 weights, optionally gated by SiLU.

The weights are the tensor cores' left operand, 64 channels per warpgroup, and the tokens the right
one. So a tile can have as few as 8 tokens, and codes are unpacked in registers. Blocks are
persistent: one warpgroup copies operands into a ring without pausing between tiles, and the
others multiply. Scales that are constant along the sum are applied once, in the epilogue. Others
travel through the ring, and are applied to each group's exact int32 sum, or to the weights as they
are widened. Either is done while another product runs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Int32, Shaped

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.matmul_operands import (
    CHANNELS,
    Activations,
    Panels,
    StoredWeights,
    WidenedPanels,
    scale_window,
)
from pallas_kernels.gpu.matmul_plan import Plan, Shared, Tiling, shared_memory
from pallas_kernels.gpu.registers import end_basic_block, store_rows
from pallas_kernels.gpu.row_tiles import (
    RowTile,
    RowTiles,
    make_row_tiles,
    most_row_tiles,
    read_row_tile,
)
from pallas_kernels.gpu.warpgroup import MATRIX, PER_COLUMN, PER_ROW, Ref, plgpu

_BAND = 8  # row tiles that go through the channels together, so that L2 serves the weights
_EPILOGUE_ROWS = 64
_SUM_REGISTERS = 192  # of a thread, for its totals and the groups in flight
_MOST_IN_FLIGHT = 4


class _Item(NamedTuple):
    rows: RowTile
    channel_tile: Array
    split: Array


class _Block:
    def __init__(
        self,
        tiles: RowTiles | None,
        x: Activations,
        weights: Sequence[Any],
        out: Ref,
        shared: Shared,
        *,
        plan: Plan,
    ) -> None:
        self.tiles, self.x, self.weights, self.out, self.shared = tiles, x, weights, out, shared
        self.plan, self.tiling, self.stages = plan, plan.tiling, shared.x.shape[0]
        self.role, self.rows = lax.axis_index("role"), out.shape[0] // plan.tiling.splits
        self.shape = (CHANNELS, self.tiling.rows)
        self.sum_type = jnp.float32 if x.scales is None else jnp.int32
        self.columns = pl.cdiv(out.shape[1], CHANNELS * self.tiling.warpgroups)
        self.row_tiles = pl.cdiv(self.rows, self.tiling.rows)
        if tiles is not None:
            self.row_tiles = tiles.tile_ends[weights[0].experts - 1]

    def each(self, count: Any, visit: Callable[[Array, Array], None]) -> Array:
        """Visits this block's numbers below `count`, with their ordinals, and counts them."""
        first, stride = lax.axis_index("block"), lax.axis_size("block")
        ours = wg.ceil_div(jnp.maximum(count - first, 0), stride)
        pl.loop(0, ours)(lambda n: visit(first + n * stride, n))
        return ours

    def each_item(self, visit: Callable[[_Item, Array], None]) -> Array:
        """Visits this block's items, with the steps taken before each, and counts the steps."""
        per_row_tile = self.columns * self.tiling.splits

        def decode(number: Array, ordinal: Array) -> None:
            band = lax.div(number, _BAND * per_row_tile) * _BAND
            height = jnp.minimum(self.row_tiles - band, _BAND)
            number -= band * per_row_tile
            row_tile, column = band + lax.rem(number, height), lax.div(number, height)
            if self.tiles is None:
                rows = RowTile(0, row_tile * self.tiling.rows, 0, self.rows)
            else:
                rows = read_row_tile(self.tiles, row_tile, self.tiling.rows)
            channel_tile = lax.rem(column, self.columns) * self.tiling.warpgroups
            item = _Item(rows, channel_tile, lax.div(column, self.columns))
            visit(item, ordinal * self.plan.steps)

        return self.each(self.row_tiles * per_row_tile, decode) * self.plan.steps

    def fetch_scales(self, item: _Item, tile: Array, start: Any, slot: Array, done: Ref) -> None:
        x, shared = self.x, self.shared
        if shared.token_scales is not None:
            target = shared.token_scales.at[slot]
            window = scale_window(x.scales, x.group_size, start, item.rows.top, target)
            plgpu.copy_gmem_to_smem(window, target, done)
        for w, ring in zip(self.weights, shared.channel_scales, strict=True):
            window = w.scale_window(item.rows.expert, tile * CHANNELS, start, ring.at[slot])
            plgpu.copy_gmem_to_smem(window, ring.at[slot], done)

    def produce(self) -> None:
        shared, depth = self.shared, self.plan.depth
        x: Ref = self.x.values

        def copy_item(item: _Item, steps_before: Array) -> None:
            rows = pl.ds(pl.multiple_of(item.rows.top, 8), self.tiling.rows)

            @pl.loop(0, self.plan.steps)
            def _(i: Array) -> None:
                stage = lax.rem(steps_before + i, self.stages)
                step, done = item.split * self.plan.steps + i, shared.loaded.at[stage]
                reused = steps_before + i >= self.stages
                pl.when(reused)(lambda: plgpu.barrier_wait(shared.consumed.at[stage]))
                for w, ring in zip(self.weights, shared.weights, strict=True):
                    window = w.window(item.rows.expert, item.channel_tile, step, ring.at[stage])
                    plgpu.copy_gmem_to_smem(window, ring.at[stage], done)
                window = x.at[rows, pl.ds(step * depth, depth)]
                plgpu.copy_gmem_to_smem(window, shared.x.at[stage], done)
                if self.plan.streams_scales:
                    self.fetch_scales(item, item.channel_tile, step * depth, stage, done)

        in_use = jnp.minimum(self.each_item(copy_item), self.stages)
        pl.loop(0, in_use)(lambda stage: plgpu.barrier_wait(shared.consumed.at[stage]))

    def multiply(self, acc: Ref, left: Any, stage: Array, start: int) -> None:
        tokens = self.shared.x.at[stage, :, pl.ds(start, left.shape[1])]
        plgpu.wgmma(acc, left, tokens.transpose((1, 0)))

    def scaled(
        self, sums: Array, matrix: int, slot: Array, *, start: int = 0, token: int = 0
    ) -> Array:
        """`start` is the sums' first input in their step, and `token` their first in the tile."""
        w, held = self.weights[matrix], self.shared

        def load(ref: Ref, group_size: int | None, window: Any, layout: Any) -> Array:
            group = start // group_size if group_size else 0
            return plgpu.load(ref.at[slot, group, window], layout=layout, optimized=False)

        tokens = load(held.token_scales, self.x.group_size, pl.ds(token, sums.shape[1]), PER_COLUMN)
        left = self.role * CHANNELS if self.plan.streams_scales else 0
        channels = load(held.channel_scales[matrix], w.group_size, pl.ds(left, CHANNELS), PER_ROW)
        channels = channels.astype(jnp.float32)
        if w.bits == 4:
            channels /= 16  # the nibbles were multiplied in the top half of their bytes
        sums = sums.astype(jnp.float32) * wg.along_columns(tokens, sums.shape)
        return sums * wg.along_rows(channels, sums.shape)

    def release(self, step: Array) -> None:
        plgpu.barrier_arrive(self.shared.consumed.at[lax.rem(step, self.stages)])

    def accumulators(self) -> list[Any]:
        return [plgpu.ACC(self.shape, self.sum_type) for _ in self.weights]

    def whole_sums(self, steps_before: Array) -> list[Array]:
        shared, in_registers = self.shared, self.weights[0].bits == 4

        def run(*accs: Ref) -> list[Array]:
            @pl.loop(steps_before, steps_before + self.plan.steps)
            def _(step: Array) -> None:
                stage, issued = lax.rem(step, self.stages), 0
                plgpu.barrier_wait(shared.loaded.at[stage])
                for acc, w, ring in zip(accs, self.weights, shared.weights, strict=True):
                    for left, start in w.operands(ring.at[stage], self.role):
                        self.multiply(acc, left, stage, start)
                        issued += 1
                if in_registers:  # which the next step overwrites
                    plgpu.wgmma_wait(0)
                    plgpu.commit_smem()
                    self.release(step)
                else:  # leave this step's products running, and free the slot before
                    plgpu.wgmma_wait(issued)
                    pl.when(step > steps_before)(lambda: self.release(step - 1))

            sums = [acc[...] for acc in accs]
            if not in_registers:
                self.release(steps_before + self.plan.steps - 1)
            return sums

        return pl.run_scoped(run, *self.accumulators())

    def widened_sums(self, steps_before: Array, tile: Array) -> list[Array]:
        """One product runs while the next operand is widened, from step to step too."""
        shared = self.shared
        rings = [*zip(self.weights, shared.weights, shared.channel_scales, strict=True)]

        def multiply_slot(accs: Sequence[Ref], step: Array) -> None:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(shared.loaded.at[stage])
            products = (
                (acc, *operand)
                for acc, (w, codes, scales) in zip(accs, rings, strict=True)
                for operand in w.widened(codes.at[stage], scales.at[stage], self.role, tile)
            )
            for n, (acc, left, start) in enumerate(products):
                if shared.turned is not None:
                    turned = shared.turned.at[self.role, step & 1]
                    turned[...], left = left, turned.transpose((1, 0))
                plgpu.wgmma_wait(0)
                if n == 0:  # It also covers what the last step read of its slot.
                    plgpu.commit_smem()
                self.multiply(acc, left, stage, start)
                if n == 0:
                    pl.when(step > steps_before)(lambda: self.release(step - 1))
                else:
                    end_basic_block()

        def run(*accs: Ref) -> list[Array]:
            end = steps_before + self.plan.steps
            pl.loop(steps_before, end)(functools.partial(multiply_slot, accs))
            sums = [acc[...] for acc in accs]
            plgpu.commit_smem()
            self.release(end - 1)
            return sums

        return pl.run_scoped(run, *self.accumulators())

    def grouped_sums(self, steps_before: Array, first_step: Array) -> list[Array]:
        """A group's sums are scaled while the next groups of its step multiply."""
        shared = self.shared
        sums, codes = self.tiling.rows // 2, 16 if self.weights[0].bits == 4 else 0  # registers
        room = (_SUM_REGISTERS - sums * len(self.weights)) // (sums + codes)
        most = max(min(room, _MOST_IN_FLIGHT), 1)

        def multiply_slot(step: Array, totals: list[Array]) -> list[Array]:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(shared.loaded.at[stage])
            products = (
                (matrix, *operand)
                for matrix, w in enumerate(self.weights)
                for operand in w.operands(shared.weights[matrix].at[stage], self.role)
            )

            def overlapped(batch: list[Any], totals: list[Array], *accs: Ref) -> list[Array]:
                totals = list(totals)
                for acc, (_, left, start) in zip(accs, batch, strict=True):
                    self.multiply(acc, left, stage, start)
                for n, (acc, (matrix, _, start)) in enumerate(zip(accs, batch, strict=True), 1):
                    sums = plgpu.wgmma_accumulator_load(acc, wait_n=len(batch) - n)
                    totals[matrix] += self.scaled(sums, matrix, stage, start=start)
                return totals

            def add(batch: list[Any], totals: list[Array]) -> list[Array]:
                accs = [plgpu.ACC(self.shape, jnp.int32) for _ in batch]
                return pl.run_scoped(functools.partial(overlapped, batch, totals), *accs)

            while batch := list(itertools.islice(products, most)):
                # The branch skips padding. It also keeps ptxas from overlapping batches until
                # it spills.
                first = (step - steps_before + first_step) * self.plan.depth
                is_real = first + min(start for *_, start in batch) < self.x.values.shape[1]
                totals = lax.cond(is_real, functools.partial(add, batch), lambda t: t, totals)
            plgpu.commit_smem()
            self.release(step)
            return totals

        zeros = [wg.filled(self.shape, 0, MATRIX) for _ in self.weights]
        return lax.fori_loop(steps_before, steps_before + self.plan.steps, multiply_slot, zeros)

    def store(self, result: Array, rows: RowTile, tile: Array, shift: Any = 0) -> None:
        @pl.when(tile * CHANNELS < self.out.shape[1])
        def _() -> None:
            store_rows(
                self.out,
                result.astype(self.out.dtype),
                origin=(rows.top + shift, tile * CHANNELS),
                rows=(rows.first_row + shift, rows.end_row + shift),
                transposed=True,
            )

    def consume_item(self, item: _Item, steps_before: Array) -> None:
        tile = item.channel_tile + self.role
        scale_last = self.shared.channel_scales and not self.plan.streams_scales
        if scale_last:
            plgpu.commit_smem()  # the last item's scales have been read
            self.fetch_scales(item, tile, 0, self.role, self.shared.scales_loaded.at[self.role])
        if isinstance(self.weights[0], WidenedPanels):
            sums = self.widened_sums(steps_before, item.channel_tile)
        elif self.plan.streams_scales:
            sums = self.grouped_sums(steps_before, item.split * self.plan.steps)
        else:
            sums = self.whole_sums(steps_before)
        if scale_last:
            plgpu.barrier_wait(self.shared.scales_loaded.at[self.role])

        # A strip at a time, since a whole tile's scales and gates would not fit in registers.
        strip = math.gcd(self.tiling.rows, _EPILOGUE_ROWS)
        for token in range(0, self.tiling.rows, strip):
            parts = [part[:, token : token + strip] for part in sums]
            if scale_last:
                parts = [self.scaled(p, i, self.role, token=token) for i, p in enumerate(parts)]
            result = parts[0] if len(parts) == 1 else parts[0] / (1 + jnp.exp(-parts[0])) * parts[1]
            rows = item.rows._replace(top=item.rows.top + token)
            self.store(result, rows, tile, item.split * self.rows)

    def consume(self) -> None:
        self.each_item(self.consume_item)
        if self.tiles is None or not self.plan.zero_unused_rows:
            return
        used = self.tiles.row_ends[self.weights[0].experts - 1]

        def zero(number: Array, _: Array) -> None:
            top = used + lax.div(number, self.columns) * 8
            tile = lax.rem(number, self.columns) * self.tiling.warpgroups + self.role
            self.store(wg.filled((CHANNELS, 8), 0, MATRIX), RowTile(0, top, top, self.rows), tile)

        self.each(wg.ceil_div(self.rows - used, 8) * self.columns, zero)


def _run_block(*refs: Any, plan: Plan) -> None:
    tiling = plan.tiling
    # Two warpgroups that have a multiprocessor to themselves take the registers
    # that the copying one leaves idle.
    rebalance = tiling.warpgroups == 2 and tiling.residents == 1

    def produce() -> None:
        if rebalance:
            plgpu.set_max_registers(wg.COPIER_REGISTERS, action="decrease")
        _Block(*refs, plan=plan).produce()

    def consume() -> None:
        if rebalance:
            plgpu.set_max_registers(wg.MULTIPLIER_REGISTERS, action="increase")
        _Block(*refs, plan=plan).consume()

    lax.cond(lax.axis_index("role") == tiling.warpgroups, produce, consume)


def grouped_matmul(
    x: Activations,
    weights: Sequence[StoredWeights],
    group_sizes: Int32[Array, " E"] | None,
    *,
    out_dtype: DTypeLike,
    tiling: Tiling,
    zero_unused_rows: bool = True,
) -> Shaped[Array, "M O"]:
    """x @ w for one matrix, and silu(x @ gate) * (x @ up) for two of the same format.

    8 divides M, a row of x is a multiple of 128 bytes, and 64 divides O. Without `group_sizes`
    there is one expert, and only then may the tiling split the input axis of a single matrix.
    With int8 activations, no group of scales is shorter than 128.
    """
    (rows, inputs), w = x.values.shape, weights[0]
    if tiling.splits > 1 and (group_sizes is not None or len(weights) > 1):
        raise ValueError(f"only a plain product can be split, not {tiling.splits} ways here")
    depth = tiling.panels * w.panel_inputs
    plan = Plan(
        tiling,
        depth,
        steps=pl.cdiv(inputs, depth * tiling.splits),
        streams_scales=isinstance(w, WidenedPanels) or bool(x.group_size or w.group_size),
        zero_unused_rows=zero_unused_rows,
    )
    tiles = None if group_sizes is None else make_row_tiles(group_sizes, rows, tiling.rows)
    items = most_row_tiles(rows, w.experts, tiling.rows) * tiling.splits
    items *= pl.cdiv(w.channels, CHANNELS * tiling.warpgroups)
    shared = shared_memory(x, weights, plan)
    unscaled = x.scales is not None and shared.token_scales is None
    stored = out_dtype if tiling.splits == 1 else jnp.int32 if unscaled else jnp.float32

    out = plgpu.kernel(
        functools.partial(_run_block, plan=plan),
        out_type=jax.ShapeDtypeStruct((tiling.splits * rows, w.channels), stored),
        scratch_types=[shared],
        grid=(min(items, tiling.multiprocessors * tiling.residents),),
        grid_names=("block",),
        num_threads=tiling.warpgroups + 1,
        thread_name="role",
        kernel_name="grouped_matmul",
        compiler_params=wg.compiler_params(approx_math=True),
    )(tiles, x, weights)
    if tiling.splits > 1:
        out = out.reshape(tiling.splits, rows, -1).sum(axis=0)
    if unscaled:
        assert x.scales is not None and isinstance(w, Panels)
        out = out.astype(jnp.float32) * x.scales.T * (w.scales[0] / (16 if w.bits == 4 else 1))
    return out.astype(out_dtype)

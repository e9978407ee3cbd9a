"""The positions of each row's highest scores, exactly and in ascending order, without a sort.

A thread block holds a segment of a row in registers, and bisects for the k-th highest score by
counting. It then writes, in order, the scores above that and as many of the first equal ones as
there is room for. A longer row's segments each keep their k best, and the next launch chooses among
those. Their order is kept throughout, so the lower position wins a tie.

Scores are integers, as `lanes.ordered_bits` makes them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int32

from pallas_kernels.gpu.lanes import BARRED, LANES, WARPS, ThreadMap, bar, launch
from pallas_kernels.gpu.registers import store_where, sums_before
from pallas_kernels.gpu.warpgroup import Ref, ceil_div, plgpu

# 160 registers. With k = 2,048, two launches cover 204,800 scores.
LONGEST_SEGMENT = 20480
LARGEST_K = 8192  # A launch must at least halve a segment.

_VECTOR = 4
_THREADS = ThreadMap((WARPS, 1), (1, LANES), _VECTOR)  # A warp has a quarter of the segment.
_NARROWEST_STRIP, _WIDEST_STRIP = LANES * _VECTOR, 4 * LANES * _VECTOR
_TIE = 1 << 16  # One sum counts both the higher scores, in its low half, and the ties.


class _Cut(NamedTuple):
    """How a row is divided. Each warp writes its part of a segment a strip at a time."""

    segments: int
    strips: int
    strip: int

    @classmethod
    def of(cls, length: int, k: int, longest: int) -> "_Cut":
        step = WARPS * _WIDEST_STRIP
        segments = pl.cdiv(length, pl.cdiv(max(longest, 2 * k), step) * step)
        per_warp = pl.cdiv(length, segments * WARPS)
        strip = min(pl.cdiv(per_warp, _NARROWEST_STRIP) * _NARROWEST_STRIP, _WIDEST_STRIP)
        return cls(segments, pl.cdiv(per_warp, strip), strip)

    @property
    def per_warp(self) -> int:
        return self.strips * self.strip

    @property
    def segment(self) -> int:
        return WARPS * self.per_warp

    @property
    def width(self) -> int:
        return self.segments * self.segment


def padded_length(length: int, k: int, segment: int) -> int:
    """How wide `top_positions` needs rows of this length to be."""
    return _Cut.of(length, min(k, length), segment).width


def _count_up(size: int, axis: int) -> Int32[Array, " size"]:
    """Along one axis. An iota of both would cost a division for each register."""
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=_THREADS.layout.reduce(1 - axis))


def _threshold(scores: Int32[Array, "warps n"], k: int) -> Int32[Array, ""]:
    """A bound that fewer than k scores exceed and k reach, or else just the best k or all reach."""

    def reaching(bound: Any) -> Array:
        return jnp.where(scores >= bound, 1, 0).sum(axis=1).sum(axis=0)

    def try_bit(state: Any) -> Any:
        bound, count, bit = state
        higher = bound + (1 << bit)  # The sign bit wraps round to zero.
        higher_count = reaching(higher)
        are_enough = higher_count >= k
        return (
            lax.select(are_enough, higher, bound),
            lax.select(are_enough, higher_count, count),
            bit - 1,
        )

    start = jnp.int32(BARRED), reaching(BARRED + 1), jnp.int32(31)
    bound, _, _ = lax.while_loop(lambda s: (s[1] > k) & (s[2] >= 0), try_bit, start)
    return jnp.maximum(bound, BARRED + 1)


def _in_earlier_warps(counts: Int32[Array, " warps"]) -> Int32[Array, " warps"]:
    warp, earlier = _count_up(WARPS, 0), counts * 0
    for n in range(WARPS - 1):
        earlier += jnp.where(warp > n, 1, 0) * jnp.where(warp == n, counts, 0).sum(axis=0)
    return earlier


def _keep_best(
    cut: _Cut, k: int, offset: Array, bounds: tuple[Array, Array], inputs: Any, outputs: Any
) -> None:
    """One segment, which starts at `offset`. Inputs and outputs are scores and positions."""
    (scores_in, positions_in), (scores_out, positions_out) = inputs, outputs
    (start, end), shape = bounds, (WARPS, cut.strip)

    def read(left: Any, width: int) -> tuple[Array, Array]:
        columns = _THREADS.broadcast(_count_up(width, 1), (WARPS, width), 1)
        first = _count_up(WARPS, 0) * cut.per_warp + (offset + left)
        positions = columns + _THREADS.broadcast(first, (WARPS, width), 0)
        scores = _THREADS.load(scores_in.at[:, pl.ds(left, width)])
        return bar(scores, (positions < start) | (positions >= end)), positions

    held = read(0, cut.per_warp)[0]
    threshold = _threshold(held, k)

    def marks(scores: Array) -> Array:
        return jnp.where(scores > threshold, 1, 0) + jnp.where(scores == threshold, _TIE, 0)

    counts = marks(held).sum(axis=1)
    total = counts.sum(axis=0)
    room_for_ties = k - (total & (_TIE - 1))

    def chosen_among(counts: Array) -> Array:
        return (counts & (_TIE - 1)) + jnp.minimum(counts >> 16, room_for_ties)

    def write_strip(number: Array, earlier: Array) -> Array:
        left = number * cut.strip
        scores, positions = read(left, cut.strip)
        if positions_in is not None:
            positions = _THREADS.load(positions_in.at[:, pl.ds(left, cut.strip)])
        own = marks(scores)
        before = sums_before(own, _THREADS) + _THREADS.broadcast(earlier, shape, 0)
        place = chosen_among(before)
        write(place, chosen_among(before + own) - place, scores, positions)
        return earlier + own.sum(axis=1)

    def write(place: Array, is_written: Array, scores: Array, positions: Array) -> None:
        for target, values in ((scores_out, scores), (positions_out, positions)):
            if target is not None:
                store_where(target, place, values, is_written, _THREADS)

    strips = jnp.clip(ceil_div(end - offset, cut.strip), 0, cut.strips)
    lax.fori_loop(0, strips, write_strip, _in_earlier_warps(counts))

    chosen = chosen_among(total)

    @pl.loop(0, ceil_div(k - chosen, WARPS * cut.strip))
    def _(i: Array) -> None:
        place = _THREADS.iota(shape, 0) * cut.strip + _THREADS.iota(shape, 1)
        place += chosen + i * WARPS * cut.strip
        write(place, jnp.where(place < k, 1, 0), place * 0 + BARRED, place * 0 - 1)


def top_positions(
    scores: Int32[Array, "T padded"],
    starts: Int32[Array, " T"],
    ends: Int32[Array, " T"],
    *,
    length: int,
    k: int,
    segment: int,
) -> Int32[Array, "T k"]:
    """Chooses within `0 <= start <= position < end <= length`, and pads with -1.

    Other scores may hold anything. A row's width is its `padded_length`.
    """
    rows, kept = len(scores), min(k, length)
    cuts = [_Cut.of(length, kept, segment)]
    while cuts[-1].segments > 1:
        cuts.append(_Cut.of(cuts[-1].segments * kept, kept, segment))

    def narrow(level: int, *inputs: Array | None) -> list[Array]:
        cut, is_last = cuts[level], level == len(cuts) - 1

        def body(starts: Ref, ends: Ref, inputs: Any, *outputs: Ref) -> None:
            block = lax.axis_index("block")
            row, part = lax.div(block, cut.segments), lax.rem(block, cut.segments)
            start, end = jnp.int32(0) if level else starts[row], ends[row]
            for earlier in cuts[:level]:  # Segments past the end wrote nothing.
                end = ceil_div(end, earlier.segment) * kept
            sources = [ref if ref is None else ref.at[block] for ref in inputs]
            targets = [None] * is_last + [ref.at[row, pl.ds(part * kept, kept)] for ref in outputs]

            @pl.when(is_last or part * cut.segment < end)
            def _() -> None:
                _keep_best(cut, kept, part * cut.segment, (start, end), sources, targets)

        width = kept if is_last else cuts[level + 1].width
        out_type = (jax.ShapeDtypeStruct((rows, width), jnp.int32),) * (1 if is_last else 2)
        by_warp = jax.tree.map(lambda x: x.reshape(-1, WARPS, cut.per_warp), inputs)
        return launch("top_k", body, out_type, block=rows * cut.segments)(starts, ends, by_warp)

    survivors: Any = (scores, None)
    for level in range(len(cuts)):
        survivors = narrow(level, *survivors)
    return jnp.pad(survivors[0], ((0, 0), (0, k - kept)), constant_values=-1)

"""Scaled products and int8 quantization of blocks in VMEM, for use inside kernels."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.tpu.common import LANES, divide, float_dot, iota

SMALLEST_GROUP = 16
_SMALLEST_AMAX = 2.0**-100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """Activations [rows, depth] or weights [..., depth, columns]: as arrays, refs or block specs.

    `scales` has the rank of `values`, with one entry for each `group` of the depth, or a single
    one if that is None. With `nibbles`, a byte holds the int4 codes 2i (low) and 2i + 1. Float
    weights may be `transposed`, to [..., columns, depth].
    """

    values: Any
    scales: Any = None
    group: int | None = dataclasses.field(default=None, metadata={"static": True})
    nibbles: bool = dataclasses.field(default=False, metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def columns(self) -> int:
        return self.values.shape[-2 if self.transposed else -1]

    def like(self, values: Any, scales: Any) -> "Operand":
        """The same structure around other leaves."""
        scales = None if self.scales is None else scales
        return dataclasses.replace(self, values=values, scales=scales)

    def line_bytes(self, *, weights: bool) -> int:
        """The size of one row of activations or one column of weights, with its scales."""
        depth_axis = -2 if weights and not self.transposed else -1
        return sum(a.shape[depth_axis] * a.dtype.itemsize for a in jax.tree.leaves(self))


def fits_lanes(group: int | None) -> bool:
    """Whether a product can take scales in groups of this size."""
    return group is None or group % LANES == 0 or (group >= SMALLEST_GROUP and LANES % group == 0)


def sum_dtype(x: Operand, w: Operand) -> Any:
    """Integer sums stay in int32 for as long as their scales do not change."""
    exact = x.values.dtype == jnp.int8 and x.group is None and w.group is None
    return jnp.int32 if exact else jnp.float32


def accumulate(x: Operand, w: Operand, depth_step: int, *, x_start: Any = 0) -> Array:
    """The product of two blocks, with the scales of groups applied and those of whole rows not.

    The loop is unrolled over `depth_step` terms. `w` may be padded past the depth of `x`.
    `x_start` is where `x` begins in the depth that its scales cover.
    """
    depth = x.values.shape[1]
    groups = [group for group in (x.group, w.group) if group is not None]
    chunk = max(math.gcd(depth_step, *groups), LANES)
    x_scales: Any = None if x.group is None else x.scales[...]

    def scaled(term: Array, at: Any, by_x: bool, by_w: bool) -> Array:
        if by_x and x.group is not None:
            # Lanes cannot be indexed at run time. The sum costs no more than a broadcast would.
            wanted = iota(x_scales.shape, 1) == divide(x_start + at, x.group)
            term *= jnp.sum(jnp.where(wanted, x_scales, 0), axis=1, keepdims=True)
        if by_w and w.group is not None:
            term *= w.scales[pl.ds(divide(at, w.group), 1), :]
        return term

    def chunk_product(lhs: Array, rhs: Array, at: Any) -> Array:
        if not groups:
            return _dot(lhs, rhs)
        fine_x, fine_w = ((group or chunk) < chunk for group in (x.group, w.group))
        segment = min(chunk, *groups)
        parts = _segment_dots(lhs, rhs, segment)
        terms = [scaled(p, at + i * segment, fine_x, fine_w) for i, p in enumerate(parts)]
        return scaled(sum(terms[1:], terms[0]), at, not fine_x, not fine_w)

    def add_step(total: Array, start: Any, size: int) -> Array:
        lhs, rhs = x.values[:, pl.ds(start, size)], _load_weights(w, start, size)
        for at in range(0, size, chunk):
            total += chunk_product(lhs[:, at : at + chunk], rhs[at : at + chunk], start + at)
        return total

    total = jnp.zeros((x.values.shape[0], w.columns), sum_dtype(x, w))
    looped = depth // depth_step if depth >= 2 * depth_step else 0
    if looped:
        total = lax.fori_loop(
            0,
            looped,
            lambda i, t: add_step(t, pl.multiple_of(i * depth_step, depth_step), depth_step),
            total,
        )
    done = looped * depth_step
    return add_step(total, done, depth - done) if done < depth else total


def scale_sums(sums: Array, x: Operand, w: Operand) -> Float32[Array, "rows columns"]:
    """The epilogue of `accumulate`: the row's scale, then the column's."""
    result = sums.astype(jnp.float32)
    for operand in (x, w):
        if operand.scales is not None and operand.group is None:
            result *= operand.scales[...]
    return result


def quantize_rows(
    x: Float32[Array, "rows depth"], group: int | None
) -> tuple[Int32[Array, "rows depth"], Float32[Array, "rows groups"]]:
    """Codes in ±127, rounded to even, and their scales. `group` is a multiple of 128."""
    rows, depth = x.shape
    group = group or depth
    scales = jnp.zeros((rows, pl.cdiv(depth, group)), jnp.float32)
    codes = []
    for index, start in enumerate(range(0, depth, group)):
        part = x[:, start : start + group]
        # As infinity, a NaN survives any maximum.
        amax = jnp.max(jnp.where(part == part, jnp.abs(part), jnp.inf), axis=1, keepdims=True)
        usable = (amax >= _SMALLEST_AMAX) & (amax < jnp.inf)
        inverse = jnp.where(usable, 127.0 / amax, 1.0)
        scale = jnp.where(usable, 1.0 / inverse, jnp.where(amax < jnp.inf, 0.0, jnp.nan))
        rounded = lax.round(part * inverse, lax.RoundingMethod.TO_NEAREST_EVEN)
        codes.append(jnp.where(usable, rounded, 0).astype(jnp.int32))
        scales = jnp.where(iota(scales.shape, 1) == index, scale, scales)
    return jnp.concatenate(codes, axis=1), scales


def _load_weights(w: Operand, start: Any, size: int) -> Array:
    if w.transposed:
        return w.values[:, pl.ds(start, size)].T
    if not w.nibbles:
        return w.values[pl.ds(start, size), :]
    first = start // 2 if isinstance(start, int) else pl.multiple_of(start >> 1, LANES // 2)
    packed = w.values[pl.ds(first, pl.cdiv(size, 2)), :]
    # The chip packs neighbouring rows into a byte just as the weights do.
    return pltpu.bitcast(packed, jnp.int4).astype(jnp.int8)[:size]


def _dot(lhs: Array, rhs: Array) -> Array:
    if lhs.dtype == jnp.int8:
        return jnp.dot(lhs, rhs, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.int32)
    return float_dot(lhs, rhs)


def _segment_dots(lhs: Array, rhs: Array, segment: int) -> list[Array]:
    """One product for each `segment` of the depth, from a single pass of `rhs` into the MXU.

    Copies of `lhs` are stacked, each with all but one segment zeroed.
    """
    rows, depth = lhs.shape
    count = pl.cdiv(depth, segment)
    if count > 1:
        wide = lhs.astype(jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32)
        owner = iota(lhs.shape, 1) >> int(math.log2(segment))
        copies = [jnp.where(owner == i, wide, 0) for i in range(count)]
        lhs = jnp.concatenate(copies).astype(lhs.dtype)
    stacked = _dot(lhs, rhs).astype(jnp.float32)
    return [stacked[i * rows : (i + 1) * rows] for i in range(count)]

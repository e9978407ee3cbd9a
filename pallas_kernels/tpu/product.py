"""Products of float or quantized blocks in VMEM, for use inside kernels.

Scales go on each group's exact sums, at a cost for every row, or on the weights before one plain
product, at a cost that all rows share. Either way, the products of an unrolled step do not depend
on each other, so the compiler is free to scale one while the matrix unit runs the next.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32

from pallas_kernels.tpu.common import LANES, SUBLANES, divide, float_dot, iota

SMALLEST_GROUP = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """Activations [rows, depth] or weights [..., depth, columns]: as arrays, refs or block specs.

    `scales` has the rank of `values`, with one entry for each `group` of the depth, or a single
    one if that is None. With `nibbles`, a byte holds the int4 codes 2i (low) and 2i + 1.

    Weights with `multiplied_as` are scaled and rounded to that dtype before the product. Those,
    and float ones, may be `transposed`, to [..., columns, depth]. Groups and nibbles then run
    along the columns.
    """

    values: Any
    scales: Any = None
    group: int | None = dataclasses.field(default=None, metadata={"static": True})
    nibbles: bool = dataclasses.field(default=False, metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    multiplied_as: Any = dataclasses.field(default=None, metadata={"static": True})

    @property
    def columns(self) -> int:
        return self.values.shape[-2] << self.nibbles if self.transposed else self.values.shape[-1]

    @property
    def column_multiple(self) -> int:
        """A block that has only some of the columns needs whole registers of their scales."""
        return SUBLANES * self.group if self.transposed and self.group else LANES

    @property
    def is_scaled_last(self) -> bool:
        """Whether its scales hold for the whole depth, and so can wait for the finished sums."""
        return self.scales is not None and self.group is None and not self.transposed

    def like(self, values: Any, scales: Any) -> "Operand":
        """The same structure around other leaves."""
        scales = None if self.scales is None else scales
        return dataclasses.replace(self, values=values, scales=scales)

    def row_bytes(self) -> int:
        """The size of one row of activations, with its scales."""
        return sum(a.shape[-1] * a.dtype.itemsize for a in jax.tree.leaves(self))

    def column_bytes(self) -> int:
        """What one column of weights takes in VMEM: two buffers, and its `scale_buffer`."""
        size = sum(2 * math.prod(a.shape[-2:]) * a.dtype.itemsize for a in jax.tree.leaves(self))
        if self._has_short_scales:
            size += 4 * math.prod(self.scales.shape[-2:])
        return pl.cdiv(size, self.columns)

    def scale_buffer(self, specs: "Operand") -> Any:
        """Room to widen a block's bfloat16 scales, since only 32-bit rows can be loaded singly."""
        if not self._has_short_scales:
            return None
        return pltpu.VMEM(specs.scales.block_shape[-2:], jnp.float32)

    def with_scales_in(self, buffer: Any) -> "Operand":
        """Fills the `scale_buffer`, if there is one."""
        if buffer is None:
            return self
        buffer[...] = self.scales[...].astype(jnp.float32)
        return self.like(self.values, buffer)

    @property
    def _has_short_scales(self) -> bool:
        return self.scales is not None and self.scales.dtype != jnp.float32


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
        if w.multiplied_as is not None:
            rhs = _dequantized(rhs, w, start).astype(w.multiplied_as)
        if lhs.dtype != jnp.int8 and (w.multiplied_as is not None or not groups):
            return total + float_dot(lhs, rhs, transpose_rhs=w.transposed)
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
        if operand.is_scaled_last:
            result *= operand.scales[...]
    return result


def _load_weights(w: Operand, start: Any, size: int) -> Array:
    if w.transposed:
        stored = w.values[:, pl.ds(start, size)]
        return _unpacked(stored) if w.nibbles else stored
    if not w.nibbles:
        return w.values[pl.ds(start, size), :]
    first = start // 2 if isinstance(start, int) else pl.multiple_of(start >> 1, LANES // 2)
    return _unpacked(w.values[pl.ds(first, pl.cdiv(size, 2)), :])[:size]


def _unpacked(nibbles: Array) -> Array:
    """The chip packs neighbouring rows into a byte just as the weights do."""
    return pltpu.bitcast(nibbles, jnp.int4).astype(jnp.int8)


def _dequantized(codes: Array, w: Operand, start: Any) -> Array:
    """The part of `w` that begins at `start` in the depth. A group's rows share a row of scales."""
    values = codes.astype(jnp.float32)
    if w.scales is None or w.is_scaled_last:
        return values
    lanes = pl.ds(start, codes.shape[1]) if w.transposed else slice(None)
    if w.group is None:
        return values * w.scales[:, lanes]
    run, last = min(w.group, LANES), w.scales.shape[0] - 1
    pieces = []
    for at in range(0, len(values), run):
        # A transposed block may reach past the last group.
        row = min(at // w.group, last) if w.transposed else divide(start + at, w.group)
        pieces.append(values[at : at + run] * w.scales[pl.ds(row, 1), lanes])
    return jnp.concatenate(pieces)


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

"""Quantizes rows of activations to int8 in VMEM, for use inside kernels."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from pallas_kernels.tpu.common import LANES, iota
from pallas_kernels.tpu.product import Operand

_SMALLEST_AMAX = 2.0**-100


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """Codes in ±127, rounded to even, with a scale for each `group` of a row or for all of it.

    A group divides 128 or is a multiple of it.
    """

    group: int | None

    def groups(self, depth: int) -> int:
        return pl.cdiv(depth, self.group or depth)

    def results(self, values: tuple[int, ...], scales: tuple[int, ...]) -> Operand:
        """The arrays that hold the results, given their shapes."""
        codes = jax.ShapeDtypeStruct(values, jnp.int8)
        return Operand(codes, jax.ShapeDtypeStruct(scales, jnp.float32), self.group)

    def __call__(self, x: Float32[Array, "rows depth"]) -> tuple[Array, Array]:
        """The codes and the scales of the `results`, still 32 bits wide."""
        rows, depth = x.shape
        group = self.group or depth
        span = max(group, LANES)
        amaxes = jnp.zeros((rows, self.groups(depth)), jnp.float32)
        values = []
        for start in range(0, depth, span):
            part = x[:, start : start + span]
            maxima, amax = _largest_magnitudes(part, group)
            usable, inverse, _ = _scaling(amax)
            rounded = lax.round(part * inverse, lax.RoundingMethod.TO_NEAREST_EVEN)
            values.append(jnp.where(usable, rounded, 0).astype(jnp.int32))
            for index, maximum in enumerate(maxima, start // group):
                amaxes = jnp.where(iota(amaxes.shape, 1) == index, maximum, amaxes)
        return jnp.concatenate(values, axis=1), _scaling(amaxes)[2]


def _largest_magnitudes(x: Array, group: int) -> tuple[list[Array], Array]:
    """That of each group as a column, and an array that gives each value its own group's."""
    magnitudes = jnp.where(x == x, jnp.abs(x), jnp.inf)  # As infinity, NaN survives any maximum.
    if x.shape[1] <= group:
        amax = jnp.max(magnitudes, axis=1, keepdims=True)
        return [amax], amax
    # Short groups share a register, and a reduction takes all its lanes.
    owner = iota(x.shape, 1) >> int(math.log2(group))
    maxima, amax = [], magnitudes
    for index in range(pl.cdiv(x.shape[1], group)):
        is_member = owner == index
        maxima.append(jnp.max(jnp.where(is_member, magnitudes, 0), axis=1, keepdims=True))
        amax = jnp.where(is_member, maxima[-1], amax)
    return maxima, amax


def _scaling(amax: Array) -> tuple[Array, Array, Array]:
    """Whether a group gets codes other than zeros, the factor that gives them, and their scale."""
    usable = (amax >= _SMALLEST_AMAX) & (amax < jnp.inf)
    inverse = jnp.where(usable, 127.0 / amax, 1.0)
    scale = jnp.where(usable, 1.0 / inverse, jnp.where(amax < jnp.inf, 0.0, jnp.nan))
    return usable, inverse, scale

"""Symmetric quantization, bit for bit the same inside and outside `jit`."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.quant import layouts
from moe_jax.quant.layouts import Format, Kind
from moe_jax.quant.qarray import CODE_DTYPES, QArray, checked_format, encode

Rounding = Literal["even", "away"]

_LARGEST_CODE = {"int8": 127.0, "int4": 7.0, "fp8": 448.0}
_SMALLEST_AMAX = 2.0**-100


def quantize(
    x: ArrayLike,
    kind: Kind,
    *,
    axis: int,
    group_size: int | None = None,
    rounding: Rounding = "even",
) -> QArray:
    """Quantizes `x` symmetrically, with one scale for each group along `axis`.

    >>> quantize(jnp.array([127.0, 0.9, -0.9, 1.6]), "int8", axis=0).codes.tolist()
    [127, 1, -1, 2]

    A group of zeros gets zero codes and scale 0; one with NaN or Inf gets scale NaN.

    Args:
        x: a float array. Weights `[..., in, out]` take `axis=-2` and activations `axis=-1`.
        kind: "int8", "int4" (half a byte a value) or "fp8" (e4m3).
        axis: the axis along which values share a scale.
        group_size: how many share one; None for the whole axis. The last group may be short.
        rounding: "even" is rint(x * (127 / amax)), as in CANN. "away" is round(x / scale) with ties
            away from zero, as in KTransformers.
    """
    if isinstance(x, QArray):
        raise ValueError(f"x is already quantized, as {x.kind}; dequantize it first")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x must be a float array, got {x.dtype}")
    if rounding not in ("even", "away"):
        raise ValueError(f"rounding must be 'even' or 'away', got {rounding!r}")
    return _quantize(x, checked_format(kind, axis, group_size, x.ndim), rounding)


def dequantize(q: QArray, dtype: DTypeLike = jnp.float32) -> Array:
    """Multiplies codes by their scales in float32, and rounds once to `dtype`."""
    if not isinstance(q, QArray):
        raise ValueError(f"q must be a QArray, got {type(q).__name__}")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a float type, got {jnp.dtype(dtype)}")
    return _dequantize(q, jnp.dtype(dtype))


def dequantize_columns(q: QArray, indices: Int[Array, "..."]) -> Float[Array, "... I"]:
    """`dequantize(q).T[indices]` for weights `[I, O]`, without unpacking the other columns.

    An index out of range gives zeros.
    """
    inputs, outputs = q.shape
    codes, scales = layouts.named(q.layout).columns(
        q.stored_codes, q.stored_scales, q.format, indices.ravel().clip(0, outputs - 1)
    )
    groups = split_groups(codes[:, :inputs].astype(jnp.float32), Format(q.kind, -1, q.group_size))
    values = groups * lax.stop_gradient(scales[:, : groups.shape[1], None]).astype(jnp.float32)
    rows = join_groups(values, -1, inputs).reshape(*indices.shape, inputs)
    return jnp.where(((indices >= 0) & (indices < outputs))[..., None], rows, 0)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(q: QArray, dtype: jnp.dtype) -> Array:
    groups = split_groups(q.codes.astype(jnp.float32), q.format)
    values = groups * jnp.expand_dims(q.scales, q.axis)
    return join_groups(values.astype(dtype), q.axis, q.shape[q.axis])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(x: Array, format: Format, rounding: Rounding) -> QArray:
    axis = format.axis
    groups = split_groups(lax.stop_gradient(x).astype(jnp.float32), format)
    amax = largest_magnitude(groups, axis)
    largest = _LARGEST_CODE[format.kind]
    extreme, extreme_code = amax, largest
    if format.kind == "int4" and format.group_size is not None:
        is_negative = groups.min(axis, keepdims=True, initial=0) == -amax
        extreme, extreme_code = jnp.where(is_negative, -amax, amax), -8.0

    # The barriers stop XLA from rewriting the divisions, which would change their rounding.
    if rounding == "even":
        inverse = lax.optimization_barrier(extreme_code / extreme)
        scaled, scales = groups * inverse, 1 / inverse
    else:
        divisor = lax.optimization_barrier(jnp.full_like(extreme, extreme_code))
        scales = extreme / divisor
        scaled = groups / lax.optimization_barrier(jnp.broadcast_to(scales, groups.shape))

    usable = is_usable(amax)
    scaled = jnp.clip(jnp.where(usable, scaled, 0), min(-largest, extreme_code), largest)
    scales = jnp.where(usable, scales, jnp.where(jnp.isfinite(amax), 0, jnp.nan))
    codes = join_groups(_round(scaled, format.kind, rounding), axis, x.shape[axis])
    return encode(codes, scales.squeeze(axis), format)


def largest_magnitude(groups: Array, axis: int) -> Array:
    # Magnitudes order as their bits do, NaN on top; a float maximum can drop NaN on the CPU.
    return jnp.abs(groups).view(jnp.int32).max(axis, keepdims=True, initial=0).view(jnp.float32)


def is_usable(amax: Array) -> Array:
    """Whether a group with this largest magnitude gets codes other than zeros."""
    return (amax >= _SMALLEST_AMAX) & jnp.isfinite(amax)


def _round(x: Array, kind: Kind, rounding: Rounding) -> Array:
    if kind != "fp8":
        x = jnp.rint(x) if rounding == "even" else lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
    elif rounding == "away":
        x = (x.view(jnp.int32) | 1).view(jnp.float32)  # The cast breaks ties to even: leave none.
    return x.astype(CODE_DTYPES[kind])


def split_groups(x: Array, format: Format) -> Array:
    """Splits the quantized axis into (groups, members), padding the last group with zeros."""
    axis = format.axis % x.ndim
    length = x.shape[axis]
    if format.group_size is None or 0 < length <= format.group_size:
        return jnp.expand_dims(x, axis)
    count = -(-length // format.group_size)
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, count * format.group_size - length)
    shape = (*x.shape[:axis], count, format.group_size, *x.shape[axis + 1 :])
    return jnp.pad(x, widths).reshape(shape)


def join_groups(groups: Array, axis: int, length: int) -> Array:
    axis %= groups.ndim - 1
    return lax.slice_in_dim(lax.collapse(groups, axis, axis + 2), 0, length, axis=axis)

"""Codes and scales in their logical order.

int4 puts neighbours along the quantized axis into one int8: the even one in the low nibble and the
odd one in the high nibble, both in two's complement.
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.quant.layouts import Format


def encode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    if format.kind != "int4":
        return codes, scales
    widths = [(0, 0)] * codes.ndim
    widths[format.axis] = (0, codes.shape[format.axis] % 2)
    codes = jnp.pad(codes, widths)
    low, high = (lax.slice_in_dim(codes, i, None, 2, format.axis) for i in (0, 1))
    return (low & 0xF) | (high << 4), scales


def decode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    if format.kind != "int4":
        return codes, scales
    pairs = jnp.stack([(codes << 4) >> 4, codes >> 4], axis=format.axis)
    return pairs.reshape(padded_shape(codes.shape, format)), scales


def int4_as_floats(codes: Array, dtype: DTypeLike) -> Array:
    """Stored weights as their codes. XLA fuses these steps into a GPU's product, but no shift."""
    times_16 = (codes[..., None, :] * jnp.array([[16], [1]], jnp.int8)) & -16
    return lax.collapse(times_16.astype(dtype) * (1 / 16), -3, -1)


def columns(codes: Array, scales: Array, format: Format, indices: Array) -> tuple[Array, Array]:
    chosen = lax.platform_dependent(
        codes, indices, tpu=_columns_by_product, default=lambda codes, indices: codes[:, indices]
    )
    return decode(chosen, scales, format)[0].T, scales[:, indices].T


def _columns_by_product(codes: Array, indices: Array) -> Array:
    """To gather columns a TPU would first transpose the matrix. A product only reads it."""
    one_hot = (jnp.arange(codes.shape[1])[:, None] == indices).astype(codes.dtype)
    wide = jnp.int32 if codes.dtype == jnp.int8 else jnp.float32
    return jnp.matmul(codes, one_hot, preferred_element_type=wide).astype(codes.dtype)


def padded_shape(stored_shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    shape = list(stored_shape)
    shape[format.axis] *= 2 if format.kind == "int4" else 1
    return tuple(shape)

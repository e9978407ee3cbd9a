"""Codes and scales in their logical order.

int4 puts neighbours along the quantized axis into one int8: the even one in the low nibble and the
odd one in the high nibble, both in two's complement.
"""

import jax.numpy as jnp
from jax import lax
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


def padded_shape(stored_shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    shape = list(stored_shape)
    shape[format.axis] *= 2 if format.kind == "int4" else 1
    return tuple(shape)

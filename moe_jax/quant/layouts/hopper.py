"""Quantized weights as the panels that Hopper's grouped matmul streams.

8-bit tensor-core operands must be contiguous along the input axis. A panel is 64 output channels
by 128 bytes of input, and the panels of those channels follow one another. In an int4 panel, byte j
holds input j in its low nibble and input j + 128 in its high one. Stored codes have the shape
[..., channel tiles, panels * 64, 128].
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.quant.layouts import Format, round_up

_CHANNELS, _BYTES = 64, 128


def _per_byte(format: Format) -> int:
    return 2 if format.kind == "int4" else 1


def encode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    leading, per_byte = codes.shape[:-2], _per_byte(format)
    codes = round_up(codes, per_byte * _BYTES, _CHANNELS)
    panels, tiles = codes.shape[-2] // (per_byte * _BYTES), codes.shape[-1] // _CHANNELS
    codes = codes.reshape(*leading, panels, per_byte, _BYTES, tiles, _CHANNELS)
    low, high = codes[..., 0, :, :, :], codes[..., -1, :, :, :]
    packed = (low & 0xF) | (high << 4) if per_byte == 2 else low
    packed = jnp.einsum("...pbtc->...tpcb", packed)
    scales = round_up(scales, _CHANNELS)
    return packed.reshape(*leading, tiles, -1, _BYTES), scales


def decode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    *leading, tiles, panel_rows, _ = codes.shape
    packed = codes.reshape(*leading, tiles, panel_rows // _CHANNELS, _CHANNELS, _BYTES)
    packed = jnp.einsum("...tpcb->...pbtc", packed)
    if format.kind == "int4":
        packed = jnp.concatenate([(packed << 4) >> 4, packed >> 4], axis=-3)
    return packed.reshape(padded_shape(codes.shape, format)), scales


def columns(codes: Array, scales: Array, format: Format, indices: Array) -> tuple[Array, Array]:
    tile, channel = jnp.divmod(indices, _CHANNELS)
    packed = codes.reshape(len(codes), -1, _CHANNELS, _BYTES)[tile, :, channel]
    if format.kind == "int4":
        packed = jnp.concatenate([(packed << 4) >> 4, packed >> 4], axis=-1)
    return lax.collapse(packed, 1), scales[:, indices].T


def padded_shape(stored_shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    *leading, tiles, panel_rows, _ = stored_shape
    return (*leading, panel_rows // _CHANNELS * _BYTES * _per_byte(format), tiles * _CHANNELS)

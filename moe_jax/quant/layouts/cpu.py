"""Weights `[..., in, out]` as the CPU kernels stream them: in panels of 16 output columns.

Codes are bytes `[..., panels, lines, 64]`. A line fills one cache line with four bytes of each of
the 16 columns: four consecutive int8 codes, or eight int4 codes plus 8, the first four in the low
nibbles. For fp8, each half of a line has two codes of each column. Scales are
`[..., panels, groups, 16]`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.quant.layouts import Format, round_up

PANEL = 16
_CODES_PER_LINE = {"int8": 4, "int4": 8, "fp8": 4}
_BYTES_TOGETHER = {"int8": 4, "int4": 4, "fp8": 2}  # Of one column.


def encode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    if format.axis != -2:
        raise ValueError(f"the cpu layout holds weights quantized along axis -2, got {format}")
    per_line = _CODES_PER_LINE[format.kind]
    codes = round_up(codes, per_line, PANEL)
    lines = _to_panels(codes, per_line * _BYTES_TOGETHER[format.kind] // 4)
    if format.kind == "int4":
        lines = (lines[..., :4] + 8) | ((lines[..., 4:] + 8) << 4)
    shape = (*lines.shape[:-3], codes.shape[-2] // per_line, 4 * PANEL)
    return lines.reshape(shape), _to_panels(scales, 1)[..., 0]


def decode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    lines = _unpacked(_by_column(codes, format), format)
    return _from_panels(lines), _from_panels(scales[..., None])


def columns(codes: Array, scales: Array, format: Format, indices: Array) -> tuple[Array, Array]:
    panel, column = jnp.divmod(indices, PANEL)
    lines = _by_column(codes, format)[panel, :, column]
    return lax.collapse(_unpacked(lines, format), 1), scales[panel, :, column]


def padded_shape(stored_shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    *leading, panels, lines, _ = stored_shape
    return (*leading, lines * _CODES_PER_LINE[format.kind], panels * PANEL)


def _by_column(codes: Array, format: Format) -> Array:
    together = _BYTES_TOGETHER[format.kind]
    return codes.reshape(*codes.shape[:-2], codes.shape[-2] * 4 // together, PANEL, together)


def _unpacked(lines: Array, format: Format) -> Array:
    if format.kind != "int4":
        return lines
    return jnp.concatenate([lines & 15, (lines >> 4) & 15], axis=-1) - 8


def _to_panels(x: Array, depth: int) -> Array:
    """[..., rows, columns] -> [..., panels, rows / depth, 16, depth], padded with zeros."""
    *leading, rows, columns = x.shape
    lines, panels = -(-rows // depth), -(-columns // PANEL)
    x = round_up(x, depth, PANEL)
    return jnp.einsum("...ldpc->...plcd", x.reshape(*leading, lines, depth, panels, PANEL))


def _from_panels(x: Array) -> Array:
    *leading, panels, lines, _, depth = x.shape
    return jnp.einsum("...plcd->...ldpc", x).reshape(*leading, lines * depth, panels * PANEL)

"""Quantizing and packing NumPy arrays, with no compilation and without Python's lock."""

import ctypes
import functools

import jax.numpy as jnp
import numpy as np

from moe_jax.native import library
from moe_jax.quant.layouts.cpu import PANEL

_DTYPES = [np.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)]


def dequantize_rows(codes: np.ndarray, scales: np.ndarray, group_size: int) -> np.ndarray:
    """Rows of int8 or fp8 codes, times the scales of their groups."""
    codes, (count, inputs) = np.ascontiguousarray(codes), codes.shape
    scales = np.ascontiguousarray(scales, np.float32).reshape(count, -(-inputs // group_size))
    table = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32).reshape(256)
    values = np.empty(codes.shape, np.float32)
    pointers = (array.ctypes.data for array in (table, scales, values))
    _library().moe_jax_dequantize_rows(codes.ctypes.data, count, inputs, group_size, *pointers)
    return values


def quantize_rows(rows: np.ndarray, bits: int, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The leaves of `quantize_weights` along the rows: plain codes, and bfloat16 scales."""
    rows, (count, inputs) = np.ascontiguousarray(rows), rows.shape
    group_size = min(group_size, inputs)
    codes = np.empty((count, -(-inputs * bits // 8)), np.int8)
    scales = np.empty((count, -(-inputs // group_size)), jnp.bfloat16)
    arrays = (np.empty(inputs, np.float32), np.zeros(inputs + 1, np.int8), codes, scales)
    sizes = (_DTYPES.index(rows.dtype), count, inputs, bits, group_size)
    _library().moe_jax_quantize_rows(rows.ctypes.data, *sizes, *(a.ctypes.data for a in arrays))
    return codes, scales


def pack_rows(rows: np.ndarray, bits: int, panels: np.ndarray, first_column: int) -> None:
    """Writes rows of plain codes, or of scales, to columns of one matrix in the CPU's layout."""
    if rows.dtype == jnp.float8_e4m3fn:  # Pairs of codes lie as bfloat16 scales do.
        rows, bits = np.pad(rows.view(np.uint8), [(0, 0), (0, -rows.shape[1] % 4)]), 16
    rows = np.ascontiguousarray(rows)
    row_bytes = rows.shape[1] * rows.itemsize
    panel_bytes = (row_bytes if bits == 16 else -(-row_bytes // 4) * 4) * PANEL
    fits = 0 <= first_column <= len(panels) * PANEL - len(rows)
    if not (fits and panels.flags.carray and panels.nbytes == len(panels) * panel_bytes):
        raise ValueError(f"{rows.shape} rows do not fit {panels.shape} from {first_column} on")
    sizes = (len(rows), row_bytes, bits, first_column)
    _library().moe_jax_pack_rows(rows.ctypes.data, *sizes, panels.ctypes.data)


@functools.cache
def _library() -> ctypes.CDLL:
    if reason := library.unavailable():
        raise RuntimeError(reason)
    loaded, pointer, size = ctypes.CDLL(str(library.path())), ctypes.c_void_p, ctypes.c_int64
    loaded.moe_jax_dequantize_rows.argtypes = [pointer, *[size] * 3, *[pointer] * 3]
    loaded.moe_jax_quantize_rows.argtypes = [pointer, *[size] * 5, *[pointer] * 4]
    loaded.moe_jax_pack_rows.argtypes = [pointer, *[size] * 4, pointer]
    return loaded

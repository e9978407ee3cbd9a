"""Rows times one matrix on a GPU or a TPU, as one product of full depth.

Operands with scales in groups are dequantized to bfloat16. A product for each group would be exact,
but would write and read its float32 sums every time. Each form here is one that XLA's GPU compiler
was seen to fuse, so that the weights are read once, as they are stored.
"""

import re
import string
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, Int32, Num

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract, narrowed
from moe_jax.quant import QArray, Weight, base_of, dequantize
from moe_jax.quant.layouts import plain
from moe_jax.quant.qarray import effective_group
from moe_jax.quant.quantizer import join_groups, split_groups

MOST_COPIED = 2**26  # Weights that are dequantized or unpacked into memory at a time.
_MOST_FUSED_ROWS = 256  # More would dequantize each weight again for every tile of rows.
_MOST_WIDENED_ROWS = 128
_EXACT_IN_FLOAT32 = 1024  # This many products of int8 codes sum to at most 2^24.
_READS_FP8 = re.compile(r"NVIDIA G?[HB]\d")  # Hopper and Blackwell.


def product(x: Any, w: Any, target: Target) -> Float[Array, "M O"]:
    if isinstance(x, QArray) and not (has_groups(x) or has_groups(w)):
        return _exact(x.codes, w, target).astype(jnp.float32) * x.scales * w.scales
    if _is_a_reduction(x.shape[0], target):
        return _column_sums(dequantized(x, jnp.float32).T * _values(w, jnp.float32), target)
    x = dequantized(x, jnp.bfloat16)
    if not isinstance(w, QArray):
        return contract("mi,io->mo", x, w, target)
    if not has_groups(w):  # Codes are exact in any 16-bit type.
        return contract("mi,io->mo", x, _codes(w, x.dtype), target) * w.scales
    return _product_of_groups(x, w, target)


def has_groups(x: Any) -> bool:
    return isinstance(x, QArray) and effective_group(x.group_size, x.shape[x.axis]) is not None


def dequantized(x: Array | QArray, dtype: DTypeLike) -> Array:
    return dequantize(x, dtype) if isinstance(x, QArray) else x


def is_read_in_place(w: Any, rows: int, target: Target) -> bool:
    """Whether a product with these many rows needs no memory that grows with the weights."""
    if not isinstance(w := base_of(w), QArray) or _is_a_reduction(rows, target):
        return True
    if has_groups(w):
        return _fuses_scales(w, rows, target)
    is_whole_bytes = w.layout == "plain" and w.kind != "int4"
    return is_whole_bytes and rows <= _MOST_WIDENED_ROWS and _fuses_codes(w, target)


def _is_a_reduction(rows: int, target: Target) -> bool:
    return rows == 1 and not target.is_sharded


def _fuses_codes(w: QArray, target: Target) -> bool:
    is_known = w.kind != "fp8" or _READS_FP8.match(target.device_kind) is not None
    return target.platform == "cuda" and is_known


def _fuses_scales(w: QArray, rows: int, target: Target) -> bool:
    can = jax.__version_info__ >= (0, 12) and target.hints.weights_are_arguments
    return can and w.layout == "xla_gpu" and rows <= _MOST_FUSED_ROWS and _fuses_codes(w, target)


def _product_of_groups(x: Array, w: QArray, target: Target) -> Array:
    is_narrow = x.dtype == jnp.bfloat16
    dtype = w.scale_dtype if is_narrow else jnp.float32
    if _fuses_scales(w, len(x), target):
        *groups, outputs = w.stored_scales.shape
        codes = _as_floats(w.stored_codes.reshape(*groups, -1, outputs), w.kind, dtype)
        values = codes * w.stored_scales.astype(dtype)[..., None, :]
        depth = string.ascii_uppercase[: len(groups) + 1]
        rows = x.reshape(len(x), *values.shape[:-1])
        # XLA would not fuse a conversion to bfloat16, so the product itself rounds.
        return contract(f"m{depth},{depth}o->mo", rows, values, target, in_bfloat16=is_narrow)
    width = w.shape[1] if target.is_sharded else max(MOST_COPIED // w.shape[0] // 128, 1) * 128
    pieces: list[Array] = []
    for first in range(0, w.shape[1], width):
        if pieces:  # Without the barrier XLA would dequantize all the columns at once.
            pieces[-1], w = lax.optimization_barrier((pieces[-1], w))
        values = narrowed(_values(w, dtype)[:, first : first + width], x.dtype, target)
        pieces.append(contract("mi,io->mo", x, values, target))
    return jnp.concatenate(pieces, axis=1)


def _column_sums(terms: Num[Array, "I O"], target: Target) -> Array:
    """One row's product, as a reduction, which also absorbs the gather that picks an expert."""
    # XLA would rather sum within a warp, which reads down columns. Exports cannot hold a layout.
    if target.platform == "cuda" and not target.is_exported:
        terms = with_layout_constraint(terms, Layout((0, 1)))
    return terms.sum(0, terms.dtype, keepdims=True)


def _values(w: Weight, dtype: DTypeLike) -> Float[Array, "I O"]:
    if not isinstance(w, QArray):
        return w.astype(dtype)
    groups = split_groups(_codes(w, dtype), w.format) * w.scales.astype(dtype)[:, None]
    return join_groups(groups, -2, w.shape[0])


def _codes(w: QArray, dtype: DTypeLike) -> Float[Array, "I O"]:
    if w.layout in ("plain", "xla_gpu"):
        return _as_floats(w.stored_codes, w.kind, dtype)[: w.shape[0]]
    return w.codes.astype(dtype)


def _as_floats(stored: Array, kind: str, dtype: DTypeLike) -> Array:
    return plain.int4_as_floats(stored, dtype) if kind == "int4" else stored.astype(dtype)


def _exact(x: Int8[Array, "M I"], w: QArray, target: Target) -> Int32[Array, "M O"]:
    rows, length = x.shape
    if _is_a_reduction(rows, target):
        return _column_sums(x.T.astype(jnp.int32) * w.codes, target)
    piece = max(n for n in range(1, min(length, _EXACT_IN_FLOAT32) + 1) if length % n == 0)
    if target.platform == "cuda" and rows <= _MOST_WIDENED_ROWS and piece >= min(length, 128):
        # For an int8 product XLA first transposes the weights, which few rows cannot repay. It
        # reads them in place for bfloat16, which holds every code exactly.
        left = x.reshape(rows, -1, piece).astype(jnp.bfloat16)
        right = _codes(w, jnp.bfloat16).reshape(-1, piece, w.shape[1])
        return contract("mpi,pio->pmo", left, right, target).astype(jnp.int32).sum(0, jnp.int32)
    return jnp.matmul(x, w.codes, preferred_element_type=jnp.int32)

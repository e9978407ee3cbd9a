"""The float and integer products that the XLA versions are built from."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8

from moe_jax.ops.core.target import Target
from moe_jax.quant import Adapted, AnyWeight, QArray, Weight, dequantize, is_integer, quantize
from moe_jax.quant.layouts import round_up

_EXACT_IN_FLOAT32 = 1024  # This many products of int8 codes sum to at most 2^24.


def contract(spec: str, a: Array, b: Array, target: Target) -> Array:
    """A float einsum that accumulates in float32 and means the same on every device."""
    # XLA's CPU back end has no fast 16-bit products, and fails on some batched ones.
    dtype = jnp.float32 if target.platform == "cpu" else jnp.promote_types(a.dtype, b.dtype)
    is_default = jax.default_matmul_precision.value is None
    precision = "highest" if dtype == jnp.float32 and is_default else None
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def narrowed(x: Array, dtype: DTypeLike, target: Target) -> Array:
    """An operand of a computation in `dtype`. Matrix units need 16-bit operands."""
    return x.astype(dtype) if target.platform != "cpu" and dtype == jnp.bfloat16 else x


def prepare(x: Array | QArray, w: AnyWeight, activation_group: int | None) -> Any:
    """The activations as a product with `w` reads them."""
    if isinstance(w, Adapted):
        return prepare(x, w.base, activation_group), x
    if isinstance(x, QArray) or not is_integer(w):
        return x
    return quantize(x, "int8", axis=-1, group_size=activation_group)


def product(x: Any, w: Any, target: Target) -> Float[Array, "M O"]:
    """Prepared activations `[M, I]` times weights `[I, O]`, in float32."""
    if isinstance(w, Adapted):
        y, rows = product(x[0], w.base, target), x[1]
        for factor in (w.a, w.b):
            left, right = (narrowed(m, x[1].dtype, target) for m in (rows, factor))
            rows = product(left, right, target)
        return y + w.scale * rows
    if is_integer(w):
        return _integer_product(x, w, target)
    is_float32 = not isinstance(w, QArray) and w.dtype == jnp.float32
    is_thin = x.shape[0] <= 64 and math.prod(w.shape) > 2**20
    if target.platform == "cpu" and is_thin and not is_float32 and not target.is_sharded:
        return _product_in_blocks(x, w, target)
    if not isinstance(w, QArray):
        return contract("mi,io->mo", x, w, target)
    if w.scales.shape[0] == 1:  # fp8 codes are exact in any 16-bit type.
        return contract("mi,io->mo", x, w.codes.astype(x.dtype), target) * w.scales
    is_narrow = target.platform != "cpu" and x.dtype == jnp.bfloat16
    return contract("mi,io->mo", x, dequantize(w, x.dtype if is_narrow else jnp.float32), target)


def transposed_product(
    dy: Float[Array, "M O"], w: Weight, dtype: DTypeLike, target: Target
) -> Float[Array, "M I"]:
    """In float32, for a result in `dtype`."""
    values = dequantize(w) if isinstance(w, QArray) else w
    left, right = (narrowed(m, dtype, target) for m in (dy, values))
    return contract("mo,io->mi", left, right, target)


def _product_in_blocks(x: Array, w: Weight, target: Target) -> Array:
    """Widens the weights to float32 a block at a time, so that they stay in the CPU's cache."""
    values, scales = (w.codes, w.scales) if isinstance(w, QArray) else (w, None)
    block = min(getattr(w, "group_size", None) or 128, len(values))

    def add_block(index: Any, total: Array, size: int = block) -> Array:
        # The barrier keeps the conversion from being hoisted onto all the weights.
        weights, start = lax.optimization_barrier((values, index * block))
        left = lax.dynamic_slice_in_dim(x, start, size, axis=1)
        y = contract("mi,io->mo", left, lax.dynamic_slice_in_dim(weights, start, size), target)
        return total + (y if scales is None else y * scales[jnp.minimum(index, len(scales) - 1)])

    count, rest = divmod(len(values), block)
    total = lax.fori_loop(0, count, add_block, jnp.zeros((len(x), w.shape[1]), jnp.float32))
    return add_block(count, total, rest) if rest else total


def _integer_product(x: QArray, w: QArray, target: Target) -> Array:
    """Sums exactly over each run of columns in which neither operand changes its scale."""
    rows, length = x.shape
    if rows == 1 and target.platform == "cpu":
        # For a lone row XLA widens all the weights to int32; two rows get its int8 kernels.
        two_rows = jax.tree.map(lambda leaf: jnp.pad(leaf, ((0, 1), (0, 0))), x)
        return _integer_product(two_rows, w, target)[:1]
    groups = [q.group_size for q in (x, w) if q.group_size and q.group_size < length]
    if not groups:
        return _exact(x.codes, w.codes, target) * x.scales * w.scales

    run = math.gcd(*groups)
    count = -(-length // run)
    starts = jnp.arange(count) * run
    x_codes = round_up(x.codes, run).reshape(rows, count, run).swapaxes(0, 1)
    w_codes = round_up(w.codes, run, 1).reshape(count, run, -1)
    x_scales = x.scales[:, starts // (x.group_size or length)].T[:, :, None]
    w_scales = w.scales[starts // (w.group_size or length)][:, None, :]
    if 4 * rows <= run or target.is_sharded:  # All runs' sums take less memory than the weights.
        return (_exact(x_codes, w_codes, target) * x_scales * w_scales).sum(0)

    def add_run(s: Array, total: Array) -> Array:
        sums = _exact(x_codes[s], w_codes[s], target)
        return total + sums * x_scales[s] * w_scales[s]

    return lax.fori_loop(0, count, add_run, jnp.zeros((rows, w.shape[1]), jnp.float32))


def _exact(a: Int8[Array, "... M I"], b: Int8[Array, "... I O"], target: Target) -> Array:
    """An exact product, rounded once to float32."""
    rows, length = a.shape[-2:]
    piece = max(n for n in range(1, min(length, _EXACT_IN_FLOAT32) + 1) if length % n == 0)
    if target.platform == "cuda" and rows <= 128 and piece >= min(length, 128):
        # For an int8 product XLA first transposes the weights, which few rows cannot repay. It
        # reads them in place for bfloat16, which holds every code exactly.
        a = a.reshape(*a.shape[:-1], -1, piece).astype(jnp.bfloat16)
        b = b.reshape(*b.shape[:-2], -1, piece, b.shape[-1]).astype(jnp.bfloat16)
        sums = contract("...mpi,...pio->...pmo", a, b, target)
        return sums.astype(jnp.int32).sum(-3, dtype=jnp.int32).astype(jnp.float32)
    return jnp.matmul(a, b, preferred_element_type=jnp.int32).astype(jnp.float32)

"""Rows times one matrix on a CPU, where the native kernels do not run."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract
from moe_jax.quant import QArray, Weight, dequantize, is_integer
from moe_jax.quant.layouts import round_up


def product(x: Any, w: Any, target: Target) -> Float[Array, "M O"]:
    if is_integer(w):
        return _integer_product(x, w, target)
    is_float32 = not isinstance(w, QArray) and w.dtype == jnp.float32
    is_thin = x.shape[0] <= 64 and math.prod(w.shape) > 2**20
    if is_thin and not is_float32 and not target.is_sharded:
        return _product_in_blocks(x, w, target)
    if not isinstance(w, QArray):
        return contract("mi,io->mo", x, w, target)
    if w.scales.shape[0] == 1:
        return contract("mi,io->mo", x, w.codes, target) * w.scales
    return contract("mi,io->mo", x, dequantize(w), target)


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
    if rows == 1:
        # For a lone row XLA widens all the weights to int32; two rows get its int8 kernels.
        two_rows = jax.tree.map(lambda leaf: jnp.pad(leaf, ((0, 1), (0, 0))), x)
        return _integer_product(two_rows, w, target)[:1]
    groups = [q.group_size for q in (x, w) if q.group_size and q.group_size < length]
    if not groups:
        return _exact(x.codes, w.codes) * x.scales * w.scales

    run = math.gcd(*groups)
    count = -(-length // run)
    starts = jnp.arange(count) * run
    x_codes = round_up(x.codes, run).reshape(rows, count, run).swapaxes(0, 1)
    w_codes = round_up(w.codes, run, 1).reshape(count, run, -1)
    x_scales = x.scales[:, starts // (x.group_size or length)].T[:, :, None]
    w_scales = w.scales[starts // (w.group_size or length)][:, None, :]
    if 4 * rows <= run or target.is_sharded:  # All runs' sums take less memory than the weights.
        return (_exact(x_codes, w_codes) * x_scales * w_scales).sum(0)

    def add_run(s: Array, total: Array) -> Array:
        sums = _exact(x_codes[s], w_codes[s])
        return total + sums * x_scales[s] * w_scales[s]

    return lax.fori_loop(0, count, add_run, jnp.zeros((rows, w.shape[1]), jnp.float32))


def _exact(a: Int8[Array, "... M I"], b: Int8[Array, "... I O"]) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.int32).astype(jnp.float32)

"""The TPU's schedule for many tokens: sorted rows, and `lax.ragged_dot`, which is native there."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax.ops.adapters import Products
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.accelerator_product import MOST_COPIED, dequantized, has_groups
from moe_jax.ops.xla.arithmetic import narrowed, precision_of
from moe_jax.ops.xla.batch import RowBatch, Slots, Terms, Visit, add
from moe_jax.ops.xla.product import with_adapter
from moe_jax.quant import AnyWeight, QArray, base_of, is_integer

# The contracted axes, the ragged axis of the left operand, and the experts' axis of the right one.
_PLAIN = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_TRANSPOSED = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
_OUTER = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def suits(w: AnyWeight) -> bool:
    """It needs a dequantized copy of the whole stack, which cannot give exact integer sums."""
    if not isinstance(w := base_of(w), QArray):
        return True
    return (has_groups(w) or not is_integer(w)) and math.prod(w.shape) <= 4 * MOST_COPIED


def in_windows(visit: Visit, slots: Slots, target: Target) -> Terms:
    """A window has room for the slots that are expected. A loop takes any that overflow it."""
    count = slots.experts.size
    size = math.ceil(1.25 * count * target.hints.occupancy / 128) * 128
    if size >= count:
        return visit(RowBatch.of_all(slots, _products(slots.ends - slots.starts, target)))

    def window(index: Any) -> Terms:
        first, last = index * size, (index + 1) * size
        is_here = (slots.positions >= first) & (slots.positions < last)
        places = jnp.where(is_here, slots.positions - first, -1)
        sizes = slots.ends.clip(first, last) - slots.starts.clip(first, last)
        own = slots.at(first + jnp.arange(size, dtype=jnp.int32))
        return visit(RowBatch(own, places, _products(sizes, target)))

    windows = (slots.ends[-1] + size - 1) // size
    return lax.fori_loop(1, windows, lambda i, total: add(total, window(i)), window(0))


def _products(sizes: Int[Array, " E"], target: Target) -> Products:
    def dot(a: Array, b: Array, axes: lax.RaggedDotDimensionNumbers) -> Array:
        dtype = jnp.promote_types(a.dtype, b.dtype)
        return lax.ragged_dot_general(
            a.astype(dtype), b.astype(dtype), sizes, axes, precision_of(dtype), jnp.float32
        )

    def in_groups(rows: Array) -> Array:
        """`ragged_dot` says nothing of the rows past the last group."""
        return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, 0)

    def multiply(x: Any, w: Any, _: Target) -> Array:
        x = dequantized(x, jnp.bfloat16)
        return dot(x, dequantized(w, x.dtype if x.dtype == jnp.bfloat16 else jnp.float32), _PLAIN)

    def plain(x: Any, w: AnyWeight, dtype: Any) -> Array:
        return in_groups(with_adapter(multiply, x, w, target)).astype(dtype)

    def transposed(dy: Array, w: Any, dtype: Any) -> Array:
        left, right = (narrowed(a, dtype, target) for a in (dy, dequantized(w, jnp.float32)))
        return in_groups(dot(left, right, _TRANSPOSED)).astype(dtype)

    def outer(x: Array, dy: Array, dtype: Any) -> Array:
        left, right = (in_groups(narrowed(a, dtype, target)) for a in (x, dy))
        return dot(left, right, _OUTER)

    return Products(plain, transposed, outer)

"""Float and quantized products, and the ops made of them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.quant import (
    Adapted,
    AnyWeight,
    QArray,
    Weight,
    dequantize,
    is_integer,
    quantize,
)


def matmul(
    x: Float[Array, "M I"] | QArray,
    w: AnyWeight,
    *,
    activation_group: int | None,
    out_dtype: DTypeLike = jnp.float32,
) -> Float[Array, "M O"]:
    if isinstance(w, Adapted):
        product = functools.partial(matmul, activation_group=activation_group)
        y = product(x, w.base) + w.scale * product(product(x, w.a), w.b)
    elif not isinstance(w, QArray) or not is_integer(w):
        y = jnp.matmul(_values(x), _values(w), precision="highest")
    elif isinstance(x, QArray):
        y = _integer_product(x, w)
    else:
        y = _quantizing_product(x.astype(jnp.float32), w, activation_group)
    return y.astype(out_dtype)


def grouped_matmul(
    x: Float[Array, "M I"] | QArray,
    w: Weight,
    group_sizes: Int[Array, " E"],
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
) -> Float[Array, "M O"]:
    num_rows = x.shape[0]
    ends = jnp.cumsum(group_sizes.clip(0, num_rows))
    row_experts = (jnp.arange(num_rows)[:, None] >= ends).sum(-1, keepdims=True)

    def add_expert(total: Array, expert: tuple[Array, Weight]) -> tuple[Array, None]:
        is_own = row_experts == expert[0]
        rows = jax.tree.map(lambda leaf: jnp.where(is_own, leaf, 0), x)
        y = matmul(rows, expert[1], activation_group=activation_group)
        return jnp.where(is_own, y, total), None

    zeros = jnp.zeros_like(ends, jnp.float32, (num_rows, w.shape[-1]))
    return lax.scan(add_expert, zeros, (jnp.arange(w.shape[0]), w))[0].astype(out_dtype)


def moe_ffn(
    x: Float[Array, "T H"],
    experts: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    gate: AnyWeight,
    up: AnyWeight,
    down: AnyWeight,
    *,
    activation_group: int | None,
) -> Float[Array, "T H"]:
    product = functools.partial(matmul, activation_group=activation_group)
    x32 = x.astype(jnp.float32)

    def add_expert(total: Array, expert: tuple[Array, Any, Any, Any]) -> tuple[Array, None]:
        index, gate, up, down = expert
        is_chosen = (experts == index).any(-1, keepdims=True)
        weight = jnp.where(experts == index, weights, 0).sum(-1, keepdims=True)
        rows = jnp.where(is_chosen, x32, 0)
        h = jax.nn.silu(product(rows, gate)) * product(rows, up)
        unrounded = jax.tree.map(_values, down, is_leaf=lambda w: isinstance(w, QArray))
        y, exact = (jnp.where(is_chosen, product(h, w), 0) for w in (down, unrounded))
        return total + _weighted(weight, y, exact), None

    stacked = (jnp.arange(gate.shape[0]), gate, up, down)
    return lax.scan(add_expert, jnp.zeros_like(x32), stacked)[0].astype(x.dtype)


def post_projection(
    attention: Float[Array, "T N L"], w_uv: Weight, w_o: Weight, *, activation_group: int | None
) -> Float[Array, "T H"]:
    product = functools.partial(
        matmul, activation_group=activation_group, out_dtype=attention.dtype
    )
    values = jax.vmap(product, in_axes=(1, 0), out_axes=1)(attention, w_uv)
    # Without the barrier XLA may skip the rounding of the values.
    return product(lax.optimization_barrier(values).reshape(len(values), -1), w_o)


@jax.custom_jvp
def _weighted(weight: Array, y: Array, exact: Array) -> Array:
    """Like every gradient, the weight's passes straight through the quantization of h."""
    return weight * y


@_weighted.defjvp
def _weighted_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    weight, _, exact = primals
    return _weighted(*primals), tangents[0] * exact + weight * tangents[1]


def _values(x: Array | QArray) -> Array:
    return dequantize(x) if isinstance(x, QArray) else x.astype(jnp.float32)


def _integer_product(x: QArray, w: QArray) -> Array:
    """Sums exactly over each run of columns in which neither operand changes its scale."""
    length = x.shape[-1]
    groups = [q.group_size for q in (x, w) if q.group_size and q.group_size < length]
    run = math.gcd(*groups) or length
    x_codes = jnp.pad(x.codes, ((0, 0), (0, -length % run)))
    w_codes = jnp.pad(w.codes, ((0, -length % run), (0, 0)))
    x_scales, w_scales = x.scales, w.scales

    def add_run(index: Array, total: Array) -> Array:
        start = index * run
        exact = jnp.matmul(
            lax.dynamic_slice_in_dim(x_codes, start, run, axis=1),
            lax.dynamic_slice_in_dim(w_codes, start, run, axis=0),
            preferred_element_type=jnp.int32,
        )
        row_scales = x_scales[:, start // (x.group_size or length), None]
        return total + exact * row_scales * w_scales[start // (w.group_size or length)]

    zeros = jnp.zeros_like(x_scales, jnp.float32, (x.shape[0], w.shape[1]))
    return lax.fori_loop(0, len(w_codes) // run, add_run, zeros)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _quantizing_product(x: Array, w: QArray, activation_group: int | None) -> Array:
    return _integer_product(quantize(x, "int8", axis=-1, group_size=activation_group), w)


@_quantizing_product.defjvp
def _straight_through(group: int | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, w = primals
    tangent = jnp.matmul(tangents[0], dequantize(w), precision="highest")
    return _quantizing_product(x, w, group), tangent

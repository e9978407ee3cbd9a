"""The ops of the products' backward passes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.quant import Adapted, AnyWeight, QArray, Weight, base_of, dequantize
from moe_jax.reference.products import grouped_matmul, matmul, moe_ffn

# For each of gate, up and down: whether its matrix and whether its adapter need a gradient.
Wanted = tuple[tuple[bool, bool], ...]


def transposed_matmul(
    dy: Float[Array, "M O"], w: Weight, group_sizes: Array | None, *, out_dtype: DTypeLike
) -> Float[Array, "M I"]:
    turned = (dequantize(w) if isinstance(w, QArray) else w).mT
    if group_sizes is None:
        return matmul(dy, turned, activation_group=None, out_dtype=out_dtype)
    return grouped_matmul(dy, turned, group_sizes, activation_group=None, out_dtype=out_dtype)


def weight_gradient(
    x: Float[Array, "M I"],
    dy: Float[Array, "M O"],
    group_sizes: Int[Array, " E"] | None,
    *,
    out_dtype: DTypeLike,
) -> Float[Array, "*E I O"]:
    if group_sizes is None:
        return matmul(x.T, dy, activation_group=None, out_dtype=out_dtype)
    ends = jnp.cumsum(group_sizes.clip(0, len(x)))
    row_experts = (jnp.arange(len(x))[:, None] >= ends).sum(-1, keepdims=True)

    def of_expert(expert: Array) -> Array:
        left, right = (jnp.where(row_experts == expert, rows, 0) for rows in (x, dy))
        return weight_gradient(left, right, None, out_dtype=out_dtype)

    return lax.map(of_expert, jnp.arange(len(group_sizes)))


def moe_ffn_keeping(
    x: Array, experts: Array, weights: Array, *stacks: AnyWeight, activation_group: int | None
) -> tuple[Float[Array, "T H"], Float[Array, "T K 2 F"]]:
    """`moe_ffn`, and each slot's results of gate and up. A skipped slot's are zero."""
    product = functools.partial(matmul, x, activation_group=activation_group)
    every = jnp.stack([jax.vmap(product, out_axes=1)(w) for w in stacks[:2]], axis=2)
    kept = every.at[jnp.arange(len(x))[:, None], experts].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )
    y = moe_ffn(x, experts, weights, *stacks, activation_group=activation_group)
    return y, kept.astype(x.dtype) if x.dtype == jnp.bfloat16 else kept


def moe_ffn_backward(
    x: Array,
    experts: Array,
    weights: Array,
    kept: Array,
    dy: Array,
    *stacks: AnyWeight,
    wanted: Wanted,
    activation_group: int | None,
) -> tuple[Any, ...]:
    """The gradients of x and of the routing weights, and then the stacks' `wanted_parts`."""

    def forward(x: Array, weights: Array, stacks: Any) -> Array:
        return moe_ffn(x, experts, weights, *stacks, activation_group=activation_group)

    dx, d_weights, d_stacks = jax.vjp(forward, x, weights, stacks)[1](dy)
    return dx, d_weights, *wanted_parts(d_stacks, wanted)


def wanted_parts(stacks: Sequence[Any], wanted: Wanted) -> list[Any]:
    """Each stack's matrix, a and b, or None for those that are not wanted."""
    parts = []
    for w, (matrix, adapter) in zip(stacks, wanted, strict=True):
        parts.append(base_of(w) if matrix else None)
        parts += (w.a, w.b) if adapter and isinstance(w, Adapted) else (None, None)
    return parts

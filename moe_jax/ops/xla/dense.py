"""The dense product and the post-projection."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract, prepare, product, transposed_product
from moe_jax.quant import QArray, Weight


def matmul(
    x: Float[Array, "M I"] | QArray,
    w: Weight,
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "M O"]:
    return _matmul(x, w, activation_group, jnp.dtype(out_dtype), target)


def post_projection(
    attention: Float[Array, "T N L"],
    w_uv: Weight,
    w_o: Weight,
    *,
    activation_group: int | None,
    target: Target,
) -> Float[Array, "T H"]:
    project = functools.partial(
        matmul, activation_group=activation_group, out_dtype=attention.dtype, target=target
    )
    values = jax.vmap(project, in_axes=(1, 0), out_axes=1)(attention, w_uv)
    # Without the barrier XLA may skip the rounding of the values.
    return project(lax.optimization_barrier(values).reshape(len(values), -1), w_o)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _matmul(x: Any, w: Weight, group: int | None, dtype: Any, target: Target) -> Array:
    return product(prepare(x, w, group), w, target).astype(dtype)


def _forward(x: Any, w: Weight, group: int | None, dtype: Any, target: Target) -> Any:
    return _matmul(x, w, group, dtype, target), (x, w)


def _backward(group: int | None, dtype: Any, target: Target, saved: Any, dy: Array) -> Any:
    x, w = saved
    dx = transposed_product(dy, w, target).astype(x.dtype)
    if isinstance(w, QArray):
        return dx, None
    return dx, contract("mi,mo->io", x, dy, target).astype(w.dtype)


_matmul.defvjp(_forward, _backward)

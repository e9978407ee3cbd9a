"""The dense product and the post-projection."""

import functools

import jax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.product import prepare, product
from moe_jax.quant import AnyWeight, QArray, Weight


def matmul(
    x: Float[Array, "M I"] | QArray,
    w: AnyWeight,
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "M O"]:
    return product(prepare(x, w, activation_group, target), w, target).astype(out_dtype)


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

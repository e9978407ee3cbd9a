"""Sorting tokens by expert, and summing the experts' rows back into tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax import quant
from moe_jax.quant import QArray


def dispatch(
    x: Float[Array, "T H"] | QArray,
    experts: Int[Array, "T K"],
    *,
    num_experts: int,
    quantize: str | None,
    group_size: int | None,
) -> tuple[Float[Array, "T*K H"] | QArray, Int[Array, " E"], Int[Array, "T K"]]:
    if quantize and not isinstance(x, QArray):
        x = quant.quantize(x, "int8", axis=-1, group_size=group_size)
    is_valid = (experts >= 0) & (experts < num_experts)
    ids = jnp.where(is_valid, experts, num_experts).ravel()
    order = jnp.argsort(ids, stable=True)
    tokens, is_filled = order // experts.shape[1], is_valid.ravel()[order, None]
    rows = jax.tree.map(lambda leaf: jnp.where(is_filled, leaf[tokens], 0), x)
    group_sizes = (ids[:, None] == jnp.arange(num_experts)).sum(0, dtype=jnp.int32)
    positions = jnp.where(is_valid, jnp.argsort(order).reshape(experts.shape), -1)
    return rows, group_sizes, positions.astype(jnp.int32)


def combine(
    y: Float[Array, "M H"], positions: Int[Array, "T K"], weights: Float[Array, "T K"]
) -> Float[Array, "T H"]:
    is_valid = ((positions >= 0) & (positions < len(y)))[..., None]
    rows = jnp.where(is_valid, y[positions].astype(jnp.float32), 0)
    return (rows * jnp.where(is_valid, weights[..., None], 0)).sum(1).astype(y.dtype)

"""Dispatch and combine, as one sort of the ids and one gather each."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax import quant, reference
from moe_jax.ops.core.target import Target
from moe_jax.quant import QArray

Rows = TypeVar("Rows")


def sort_slots(
    experts: Int[Array, "T K"], num_experts: int
) -> tuple[Int[Array, " T*K"], Int[Array, " E"], Int[Array, "T K"]]:
    """Returns the flat slot of each row, each expert's number of rows, and each slot's row."""
    is_valid = (experts >= 0) & (experts < num_experts)
    ids = jnp.where(is_valid, experts, num_experts).ravel()
    slots = jnp.arange(ids.size, dtype=jnp.int32)
    if (num_experts + 1) * ids.size < 2**31:  # Sorting one array is much faster than two.
        order = lax.sort(ids * ids.size + slots, is_stable=False) % ids.size
    else:
        order = lax.sort_key_val(ids, slots)[1]
    group_sizes = jnp.zeros(num_experts, jnp.int32).at[ids].add(1, mode="drop")
    positions = jnp.zeros_like(slots).at[order].set(slots, unique_indices=True)
    return order, group_sizes, jnp.where(is_valid, positions.reshape(experts.shape), -1)


def take_rows(x: Rows, indices: Array) -> Rows:
    return jax.tree.map(lambda leaf: jnp.take(leaf, indices, axis=0, mode="clip"), x)


def by_slot(rows: Array, positions: Int[Array, "T K"]) -> Array:
    """Each slot's row, or zeros if its position is negative."""
    return rows.at[positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def dispatch(
    x: Float[Array, "T H"] | QArray,
    experts: Int[Array, "T K"],
    *,
    num_experts: int,
    quantize: str | None,
    group_size: int | None,
    target: Target,
) -> tuple[Float[Array, "T*K H"] | QArray, Int[Array, " E"], Int[Array, "T K"]]:
    if quantize and not isinstance(x, QArray):
        x = quant.quantize(x, "int8", axis=-1, group_size=group_size)
    order, group_sizes, positions = sort_slots(experts, num_experts)
    # Unfilled rows copy an added row of zeros; masking them afterwards would be a second pass.
    is_filled = jnp.arange(len(order)) < group_sizes.sum()
    tokens = jnp.where(is_filled, order // experts.shape[1], len(experts))
    padded = jax.tree.map(lambda leaf: jnp.pad(leaf, ((0, 1), (0, 0))), x)
    return take_rows(padded, tokens), group_sizes, positions


def dispatch_backward(operands: Any, results: Any, cotangents: Any, **_: Any) -> tuple[Array, None]:
    positions = results[2]
    return reference.combine(cotangents[0], positions, jnp.ones(positions.shape, jnp.float32)), None


def combine(
    y: Float[Array, "M H"],
    positions: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    *,
    target: Target,
) -> Float[Array, "T H"]:
    """Adds slot by slot, so that XLA fuses it all into one pass without a [T, K, H] array."""
    is_valid = (positions >= 0) & (positions < len(y))
    weights = jnp.where(is_valid, weights, 0)
    total = jnp.zeros((len(positions), y.shape[1]), jnp.float32)
    for k in range(positions.shape[1]):
        rows = jnp.where(is_valid[:, k, None], take_rows(y, positions[:, k]), 0)
        total += rows.astype(jnp.float32) * weights[:, k, None]
    return total.astype(y.dtype)

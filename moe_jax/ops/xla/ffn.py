"""`moe_ffn` and its backward pass, as grouped products over rows sorted by expert."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.ops.adapters import Products
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import narrowed, prepare
from moe_jax.ops.xla.experts import multiply_groups, transposed_matmul, weight_gradient
from moe_jax.ops.xla.permute import combine, sort_slots, take_rows
from moe_jax.quant import AnyWeight, base_of, is_integer
from moe_jax.reference.gradients import Wanted, wanted_parts


def moe_ffn(*operands: Any, **options: Any) -> Float[Array, "T H"]:
    return moe_ffn_keeping(*operands, **options)[0]


def moe_ffn_keeping(
    x: Float[Array, "T H"],
    experts: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    gate: AnyWeight,
    up: AnyWeight,
    down: AnyWeight,
    *,
    activation_group: int | None,
    target: Target,
) -> tuple[Float[Array, "T H"], Float[Array, "T K 2 F"]]:
    order, group_sizes, positions = sort_slots(experts, gate.shape[0])
    tokens = order // experts.shape[1]
    multiply = functools.partial(
        multiply_groups, group_sizes=group_sizes, dtype=jnp.float32, target=target
    )
    # XLA merges the two gathers if gate and up read the same rows.
    g, u = (multiply(take_rows(prepare(x, w, activation_group), tokens), w) for w in (gate, up))
    h = _swiglu(g, u)
    if not is_integer(base_of(down)):
        h = narrowed(h, x.dtype, target)
    y = combine(
        multiply(prepare(h, down, activation_group), down), positions, weights, target=target
    )
    kept = _by_slot(jnp.stack([g, u], axis=1), positions)
    return y.astype(x.dtype), kept.astype(x.dtype) if x.dtype == jnp.bfloat16 else kept


def moe_ffn_backward(
    x: Float[Array, "T H"],
    experts: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    kept: Float[Array, "T K 2 F"],
    dy: Float[Array, "T H"],
    *stacks: AnyWeight,
    wanted: Wanted,
    activation_group: int | None,
    target: Target,
) -> tuple[Any, ...]:
    gate, up, down = stacks
    order, sizes, positions = sort_slots(experts, gate.shape[0])
    products = Products(
        lambda x, w, dtype: multiply_groups(x, w, sizes, dtype, target),
        lambda dy, w, dtype: transposed_matmul(dy, w, sizes, out_dtype=dtype, target=target),
        lambda x, dy, dtype: weight_gradient(x, dy, sizes, out_dtype=dtype, target=target),
    )
    # On an accelerator, bfloat16 results let the products round their operands.
    dtype = kept.dtype if target.platform != "cpu" else jnp.float32
    rows, d_rows = take_rows((x, dy), order // experts.shape[1])
    mix = take_rows(weights.reshape(-1, 1), order)
    both = take_rows(kept.reshape(-1, *kept.shape[2:]), order).astype(jnp.float32)
    h, through_swiglu = jax.vjp(_swiglu, both[:, 0], both[:, 1])

    dh, d_down = products.pull_back(h * mix, down, d_rows, dtype)
    dg, du = through_swiglu(dh * mix)
    (from_gate, d_gate), (from_up, d_up) = (
        products.pull_back(rows, w, d, dtype) for w, d in ((gate, dg), (up, du))
    )
    dx = combine(from_gate + from_up, positions, jnp.ones_like(weights), target=target)
    d_weights = _by_slot((dh * h).sum(-1), positions)
    return dx.astype(x.dtype), d_weights, *wanted_parts((d_gate, d_up, d_down), wanted)


def _swiglu(g: Array, u: Array) -> Array:
    return jax.nn.silu(g) * u


def _by_slot(rows: Array, positions: Int[Array, "T K"]) -> Array:
    return rows.at[positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)

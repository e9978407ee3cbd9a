"""`moe_ffn` and its backward pass, as what they make of each batch of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import narrowed
from moe_jax.ops.xla.batch import RowBatch, Slots, Terms
from moe_jax.ops.xla.experts import sum_over_batches
from moe_jax.ops.xla.permute import combine
from moe_jax.ops.xla.product import prepare
from moe_jax.quant import AnyWeight, base_of, is_integer
from moe_jax.reference.gradients import Wanted, wanted_parts

# In place of `sum_over_batches`, for those who bring their own products.
SumOverBatches = Callable[..., Terms]


def moe_ffn(*operands: Any, **options: Any) -> Float[Array, "T H"]:
    return _forward(*operands, keeps=False, **options)[0]


def moe_ffn_keeping(
    *operands: Any, **options: Any
) -> tuple[Float[Array, "T H"], Float[Array, "T K 2 F"]]:
    return _forward(*operands, keeps=True, **options)


def _forward(
    x: Float[Array, "T H"],
    experts: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    *stacks: AnyWeight,
    keeps: bool,
    activation_group: int | None,
    target: Target,
    schedule: SumOverBatches = sum_over_batches,
) -> tuple[Array, Any]:
    gate, up, down = stacks
    # XLA merges the two, and their gathers, if gate and up read the same rows.
    inputs = [(prepare(x, w, activation_group, target), w) for w in (gate, up)]

    def visit(batch: RowBatch) -> Terms:
        multiply = batch.products.plain
        g, u = (multiply(batch.of_tokens(rows), w, jnp.float32) for rows, w in inputs)
        h = _swiglu(g, u)
        if not is_integer(base_of(down)):
            h = narrowed(h, x.dtype, target)
        rows = multiply(prepare(h, down, activation_group, target), down, jnp.float32)
        y = combine(rows, batch.places, weights, target=target)
        if not keeps:
            return Terms((y, None))
        dtype = x.dtype if x.dtype == jnp.bfloat16 else jnp.float32
        return Terms((y, batch.by_slot(jnp.stack([g, u], axis=1).astype(dtype))))

    slots = Slots.of_routing(experts, gate.shape[0])
    y, kept = schedule(visit, slots, stacks, target, is_forward=True).by_token
    return y.astype(x.dtype), kept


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
    schedule: SumOverBatches = sum_over_batches,
) -> tuple[Any, ...]:
    gate, up, down = stacks
    # On an accelerator, bfloat16 results let the products round their operands.
    dtype = kept.dtype if target.platform != "cpu" else jnp.float32

    def visit(batch: RowBatch) -> Terms:
        rows, d_rows = batch.of_tokens((x, dy))
        mix, both = batch.of_slots(weights)[:, None], batch.of_slots(kept).astype(jnp.float32)
        h, through_swiglu = jax.vjp(_swiglu, both[:, 0], both[:, 1])
        dh, d_down = batch.products.pull_back(h * mix, down, d_rows, dtype)
        dg, du = through_swiglu(dh * mix)
        (from_gate, d_gate), (from_up, d_up) = (
            batch.products.pull_back(rows, w, d, dtype) for w, d in ((gate, dg), (up, du))
        )
        d_inputs = from_gate.astype(jnp.float32) + from_up
        dx = combine(d_inputs, batch.places, jnp.ones_like(weights), target=target)
        d_weights = batch.by_slot((dh * h).sum(-1))
        return Terms((dx, d_weights), wanted_parts((d_gate, d_up, d_down), wanted))

    slots = Slots.of_routing(experts, gate.shape[0])
    (dx, d_weights), parts = schedule(visit, slots, stacks, target)
    parts = jax.tree.map(lambda d, w: d.astype(w.dtype), parts, wanted_parts(stacks, wanted))
    return dx.astype(x.dtype), d_weights, *parts


def _swiglu(g: Array, u: Array) -> Array:
    return jax.nn.silu(g) * u

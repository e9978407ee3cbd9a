"""`transposed_matmul` and `weight_gradient`. A bfloat16 result rounds the operands to bfloat16."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.ops.backends.tpu import products, support
from moe_jax.quant import QArray, Weight
from pallas_kernels.tpu import grouped_matmul as grouped
from pallas_kernels.tpu import weight_gradient as outer
from pallas_kernels.tpu.product import Operand

_OUTER_CANDIDATES: list[Tiles] = [
    {},
    {"window": 128},
    {"window": 512},
    {"inputs": 512},
    {"outputs": 1024},
]


def _narrowed(x: Array, out_dtype: DTypeLike) -> Array:
    return x.astype(jnp.bfloat16) if out_dtype == jnp.bfloat16 else x


def _transposed_operands(dy: Array, w: Weight, out_dtype: DTypeLike) -> tuple[Operand, Operand]:
    """Scales now vary along the sum, so quantized weights are always dequantized, in VMEM."""
    is_converted = isinstance(w, QArray) or w.dtype.itemsize > jnp.dtype(out_dtype).itemsize
    rhs = support.weight_operand(w, out_dtype if is_converted else None)
    rhs = dataclasses.replace(rhs, transposed=not rhs.transposed)
    return Operand(_narrowed(dy, out_dtype)), rhs


def _transposed_matmul(
    dy: Array, w: Weight, group_sizes: Array | None, *, out_dtype: DTypeLike, tiles: Tiles
) -> Array:
    lhs, rhs = _transposed_operands(dy, w, out_dtype)
    config = products.tiles_for(len(dy), w, tiles, transposed=True)
    return products.product(lhs, rhs, group_sizes, w.shape[-2], out_dtype, config)


def _transposed_refusal(dy: Any, w: Weight, _: Any, *, out_dtype: DTypeLike) -> str | None:
    if reason := support.hardware_refusal(out_dtype, dy, w) or support.group_refusal([w]):
        return reason
    lhs, rhs = jax.eval_shape(functools.partial(_transposed_operands, out_dtype=out_dtype), dy, w)
    if grouped.fitted(lhs, [rhs], grouped.TILES["prefill"]) is None:
        rows = min(rhs.column_multiple, w.shape[-2])
        return f"{rows} rows of weights with {w.shape[-1]} outputs do not fit VMEM"
    return None


def _weight_gradient(
    x: Array, dy: Array, group_sizes: Array | None, *, out_dtype: DTypeLike, tiles: Tiles
) -> Array:
    multiply = functools.partial(
        outer.weight_gradient,
        group_sizes=jnp.int32([len(x)]) if group_sizes is None else group_sizes,
        dtype=out_dtype,
        tiles=support.configured(outer.Tiles(cores=support.cores()), tiles),
    )
    x, dy = _narrowed(x, out_dtype), _narrowed(dy, out_dtype)
    # Written in the order that XLA stores it, the gradient is not copied.
    is_swapped = support.is_stored_transposed((x.shape[1], dy.shape[1]))
    stack = multiply(dy, x).mT if is_swapped else multiply(x, dy)
    return stack[0] if group_sizes is None else stack


def _outer_regime(x: Any, dy: Any, group_sizes: Any, *, out_dtype: DTypeLike) -> str:
    experts = 1 if group_sizes is None else group_sizes.shape[0]
    return f"{jnp.dtype(out_dtype).name} {grouped.stage(x.shape[0], experts)}"


KERNELS = {
    "transposed_matmul": dataclasses.replace(
        products.KERNELS["grouped_matmul"], run=_transposed_matmul, refusal=_transposed_refusal
    ),
    "weight_gradient": Kernel(
        _weight_gradient,
        lambda x, dy, _, *, out_dtype: support.hardware_refusal(out_dtype, x, dy),
        _outer_regime,
        lambda *_, **__: _OUTER_CANDIDATES,
    ),
}

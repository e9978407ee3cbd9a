"""Rows times one matrix of any format. Each kind of device has its own file for the arithmetic."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla import accelerator_product, cpu_product
from moe_jax.ops.xla.arithmetic import contract, narrowed
from moe_jax.quant import Adapted, AnyWeight, QArray, Weight, dequantize, is_integer, quantize
from moe_jax.quant.qarray import effective_group

Multiply = Callable[[Any, Any, Target], Array]


def prepare(x: Array | QArray, w: AnyWeight, activation_group: int | None, target: Target) -> Any:
    """The activations as a product with `w` reads them."""
    if isinstance(w, Adapted):
        return prepare(x, w.base, activation_group, target), x
    if isinstance(x, QArray) or not is_integer(w):
        return x
    if target.platform != "cpu" and effective_group(activation_group, x.shape[-1]):
        # The product is in bfloat16 anyway, and going by way of int8 would only add its error.
        return x.astype(jnp.bfloat16)
    return quantize(x, "int8", axis=-1, group_size=activation_group)


def product(x: Any, w: AnyWeight, target: Target) -> Float[Array, "M O"]:
    """Prepared activations `[M, I]` times weights `[I, O]`, in float32."""
    device = cpu_product if target.platform == "cpu" else accelerator_product
    return with_adapter(device.product, x, w, target)


def with_adapter(multiply: Multiply, x: Any, w: AnyWeight, target: Target) -> Array:
    if not isinstance(w, Adapted):
        return multiply(x, w, target)
    rows = x[1]
    for factor in (w.a, w.b):
        left, right = (narrowed(m, x[1].dtype, target) for m in (rows, factor))
        rows = multiply(left, right, target)
    return multiply(x[0], w.base, target) + w.scale * rows


def transposed_product(
    dy: Float[Array, "M O"], w: Weight, dtype: DTypeLike, target: Target
) -> Float[Array, "M I"]:
    """In float32, for a result in `dtype`."""
    values = dequantize(w) if isinstance(w, QArray) else w
    left, right = (narrowed(m, dtype, target) for m in (dy, values))
    return contract("mo,io->mi", left, right, target)

"""Float products that mean the same on every device."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.ops.core.target import Target


def contract(spec: str, a: Array, b: Array, target: Target, in_bfloat16: bool = False) -> Array:
    """A float einsum that accumulates in float32. `in_bfloat16` rounds wider operands on a GPU."""
    # XLA's CPU back end has no fast 16-bit products, and fails on some batched ones.
    dtype = jnp.float32 if target.platform == "cpu" else jnp.promote_types(a.dtype, b.dtype)
    a, b, precision = a.astype(dtype), b.astype(dtype), precision_of(dtype)
    if in_bfloat16 and dtype == jnp.float32:
        precision = "BF16_BF16_F32"
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def precision_of(dtype: DTypeLike) -> str | None:
    """Float32 is not rounded, unless the user has chosen a precision."""
    is_default = jax.default_matmul_precision.value is None
    return "highest" if dtype == jnp.float32 and is_default else None


def narrowed(x: Array, dtype: DTypeLike, target: Target) -> Array:
    """An operand of a computation in `dtype`. Matrix units need 16-bit operands."""
    return x.astype(dtype) if target.platform != "cpu" and dtype == jnp.bfloat16 else x

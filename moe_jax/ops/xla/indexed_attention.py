"""DeepSeek Sparse Attention's choice of tokens, and attention over them."""

from typing import Any

from jaxtyping import Array

from moe_jax import reference
from moe_jax.ops.core.target import Target


def choose_tokens(*operands: Any, target: Target, **options: Any) -> Array:
    return reference.choose_tokens(*operands, **options)


def mla_selected_attention(*operands: Any, target: Target, scale: float) -> tuple[Array, Array]:
    return reference.mla_selected_attention(*operands, scale=scale)

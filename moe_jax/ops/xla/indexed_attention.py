"""Latent attention over chosen tokens, as a case of paged attention."""

from typing import Any

from jaxtyping import Array

from moe_jax.ops.xla.attention import Attention


def mla_selected_attention(*operands: Any, **options: Any) -> tuple[Array, Array]:
    return _selected(operands, options).forward()


def mla_selected_attention_backward(
    operands: Any, results: Any, cotangents: Any, **options: Any
) -> Any:
    return *_selected(operands, options).backward(*results, *cotangents), None, None


def _selected(operands: Any, options: dict[str, Any]) -> Attention:
    """Each query is a sequence of its own."""
    options = options | {"lists_slots": True, "max_q_len": 1, "causal": False, "window": None}
    return Attention(operands[:2], operands[2:4], 0, (*operands[4:], None), **options)

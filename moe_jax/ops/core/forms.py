"""A call's form: the properties that decide which code a Pallas kernel is compiled to.

A kernel that has passed in one form has shown nothing about another. Dtypes, quantization formats,
page sizes, the widths of heads and most options are part of the form. Counts, as of tokens, heads
or experts, are not: they bound the kernel's loops, and the edge workloads try awkward ones.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from moe_jax.ops.core.call import Call
from moe_jax.quant import QArray, base_of

_NUMBERS = {"scale", "max_q_len", "num_experts", "top_k", "num_groups", "top_groups", "wanted"}
_GROUPED_ATTENTIONS = ("paged_attention", "nsa_compressed_attention", "nsa_selected_attention")


def form_of(call: Call) -> str:
    """Such as "bfloat16, int8/128 weights, activation_group=128, out_dtype=bfloat16"."""
    operands = map(base_of, call.operands)  # XLA multiplies an adapter's factors.
    values = [x for x in operands if isinstance(x, QArray) or _holds_values(x)]
    types = (name for name, _ in itertools.groupby(map(type_of, values)))
    return ", ".join([*types, *_sizes(call.op.name, call.operands), *_options(call.options)])


def type_of(operand: Any) -> str:
    if not isinstance(operand, QArray):
        return operand.dtype.name
    is_grouped = operand.group_size and operand.group_size < operand.shape[operand.axis]
    groups = f"/{operand.group_size}" if is_grouped else ""
    return f"{operand.kind}{groups} {'weights' if operand.axis == -2 else 'rows'}"


def _holds_values(operand: Any) -> bool:
    return operand is not None and operand.dtype != jnp.int32


def _sizes(op: str, operands: tuple[Any, ...]) -> Iterator[str]:
    if op in ("mla_attention", "mla_selected_attention"):
        latent, rope = operands[2:4]
        yield f"page_size={rope.shape[1]}, widths={latent.shape[2]}+{rope.shape[2]}"
    elif op == "choose_tokens":
        yield "page_size={}, width={}".format(*operands[2].shape[1:])
        if operands[-1] is not None:
            yield "starts"
    elif op in _GROUPED_ATTENTIONS:
        keys, values = operands[1:3]
        yield f"page_size={keys.shape[1]}, widths={keys.shape[3]}+{values.shape[3]}"
        if keys.shape[2] == 1:
            yield "one key head"
    elif op == "post_projection":
        yield "widths={}+{}".format(*operands[1].shape[1:])
    elif op == "nsa_compress":
        yield f"width={operands[0].shape[2]}, block={operands[1].shape[0]}"
    elif op == "route" and operands[1] is not None:
        yield "bias"
    elif op in ("transposed_matmul", "weight_gradient") and operands[2] is None:
        yield "one matrix"


def _options(options: dict[str, Any]) -> Iterator[str]:
    for name, value in sorted(options.items()):
        is_idle = value is None or (name == "group_score" and options["num_groups"] == 1)
        if name in _NUMBERS or is_idle:
            continue
        if isinstance(value, bool):
            yield name if value else f"not {name}"
        elif name == "window":
            yield name
        else:
            yield f"{name}={jnp.dtype(value) if name == 'out_dtype' else value}"

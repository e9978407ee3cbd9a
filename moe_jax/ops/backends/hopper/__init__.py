"""Binds the Mosaic GPU kernels for Hopper to the ops."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

from moe_jax.ops.backends import Kernel, pallas_unavailable
from moe_jax.quant import QArray, is_integer

# The module of this package whose KERNELS has each op.
_MODULES = {
    "route": "routing",
    "choose_experts": "routing",
    "dispatch": "routing",
    "combine": "routing",
    "matmul": "products",
    "grouped_matmul": "products",
    "moe_ffn": "products",
    "post_projection": "products",
    "mla_attention": "attention",
    "paged_attention": "attention",
    "nsa_compress": "compression",
    "nsa_compressed_attention": "attention",
    "nsa_selected_attention": "attention",
}


def unavailable() -> str | None:
    return pallas_unavailable()


def kernel(op: str) -> Kernel | None:
    if op not in _MODULES:
        return None
    return importlib.import_module(f"{__name__}.{_MODULES[op]}").KERNELS[op]


def preferred_layout(w: QArray) -> str:
    return "hopper" if is_integer(w) else "plain"


def interpret() -> AbstractContextManager[Any]:
    from pallas_kernels.gpu.interpret import interpret_mode

    return interpret_mode()


def finish_interpreting() -> None:
    from pallas_kernels.gpu.interpret import reset

    reset()  # A race has already raised, from the computation that had it.

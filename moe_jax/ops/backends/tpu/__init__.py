"""Binds the Mosaic TPU kernels to the ops."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

from moe_jax.ops.backends import Kernel, pallas_unavailable
from moe_jax.quant import QArray
from moe_jax.quant.layouts.tpu import LANES, SUBLANES

_MODULES = {
    "route": "routing",
    "dispatch": "routing",
    "combine": "routing",
    "matmul": "products",
    "grouped_matmul": "products",
    "moe_ffn": "products",
    "mla_attention": "attention",
    "post_projection": "attention",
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
    depth, columns = w.shape[-2:]
    groups = -(-depth // (w.group_size or depth))
    awkward = depth % LANES or columns % LANES or (groups > 1 and groups % SUBLANES)
    return "tpu" if awkward and min(depth, columns) >= LANES else "plain"


def interpret() -> AbstractContextManager[Any]:
    from pallas_kernels.tpu.interpret import interpret_mode

    return interpret_mode()


def finish_interpreting() -> None:
    from pallas_kernels.tpu.interpret import finish

    finish()

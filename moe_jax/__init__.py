"""The DeepSeek-style decoder block as JAX functions that mean the same on CPU, GPU and TPU."""

import importlib
from typing import TYPE_CHECKING, Any

from moe_jax.ops import (
    Dispatch,
    Routing,
    attention,
    choose_tokens,
    combine,
    dispatch,
    grouped_matmul,
    matmul,
    mla_attention,
    moe_ffn,
    nsa_compress,
    nsa_compress_cache,
    nsa_compressed_attention,
    nsa_selected_attention,
    pack,
    paged_attention,
    post_projection,
    route,
    write_cache,
)
from moe_jax.ops.core import tuning
from moe_jax.ops.core.choice import Choice
from moe_jax.ops.core.explain import explain
from moe_jax.quant import QArray, dequantize, quantize

if TYPE_CHECKING:
    from moe_jax import compat, nn, parallel
    from moe_jax.checkpoints import init, load, load_adapters, save, save_adapters
    from moe_jax.serving.disaggregated import DisaggregatedEngine
    from moe_jax.serving.engine import Engine
    from moe_jax.serving.results import Completion, EngineStats, TokenLogprobs, Update

__version__ = "0.2.0"

__all__ = [
    "Choice",
    "Completion",
    "DisaggregatedEngine",
    "Dispatch",
    "Engine",
    "EngineStats",
    "QArray",
    "Routing",
    "TokenLogprobs",
    "Update",
    "attention",
    "choose_tokens",
    "combine",
    "compat",
    "dequantize",
    "dispatch",
    "explain",
    "grouped_matmul",
    "init",
    "load",
    "load_adapters",
    "matmul",
    "mla_attention",
    "moe_ffn",
    "nn",
    "nsa_compress",
    "nsa_compress_cache",
    "nsa_compressed_attention",
    "nsa_selected_attention",
    "pack",
    "paged_attention",
    "parallel",
    "post_projection",
    "quantize",
    "route",
    "save",
    "save_adapters",
    "tuning",
    "write_cache",
]

_PACKAGES_IMPORTED_ON_USE = ("compat", "nn", "parallel")
# These bring in Flax and the Hugging Face libraries, which the ops do not need.
_IMPORTED_ON_USE = {
    "init": "checkpoints",
    "load": "checkpoints",
    "save": "checkpoints",
    "load_adapters": "checkpoints",
    "save_adapters": "checkpoints",
    "Completion": "serving.results",
    "DisaggregatedEngine": "serving.disaggregated",
    "Engine": "serving.engine",
    "EngineStats": "serving.results",
    "TokenLogprobs": "serving.results",
    "Update": "serving.results",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES_IMPORTED_ON_USE:
        return importlib.import_module(f"moe_jax.{name}")
    if name in _IMPORTED_ON_USE:
        return getattr(importlib.import_module(f"moe_jax.{_IMPORTED_ON_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""The C++ kernels for the CPU."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax.native import calls, gradient_calls, library
from moe_jax.ops.backends import Kernel, Tiles, tile_grid
from moe_jax.quant import QArray, Weight, base_of

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)


@functools.cache
def unavailable() -> str | None:
    if reason := library.unavailable():
        logging.getLogger("moe_jax").warning("moe-jax is using the slower XLA path: %s", reason)
    return reason


def kernel(op: str) -> Kernel | None:
    return _KERNELS.get(op)


def preferred_layout(w: QArray) -> str:
    return "cpu"


def _refusal(*operands: Any, out_dtype: Any = jnp.float32, **options: Any) -> str | None:
    arrays = jax.tree.leaves([x for x in operands if not isinstance(base_of(x), QArray)])
    for dtype in (out_dtype, *(array.dtype for array in arrays)):
        if jnp.issubdtype(dtype, jnp.floating) and dtype not in _FLOATS:
            return f"the native kernels take float32, bfloat16 and float16, not {jnp.dtype(dtype)}"
    return None


def _copy_refusal(x: Any, *rest: Any, quantize: str | None = None, **options: Any) -> str | None:
    if any(jax.dtypes.itemsize_bits(leaf.dtype) < 8 for leaf in jax.tree.leaves(x)):
        return f"the native kernels copy whole bytes, not {x.dtype}"
    return _refusal(x) if quantize else None


def _product_regime(rows: int, w: Weight) -> str:
    w = base_of(w)
    return f"{w.kind if isinstance(w, QArray) else 'float'} {calls.phase(rows, w)}"


def _matmul_regime(x: Any, w: Weight, *operands: Any, **options: Any) -> str:
    return _product_regime(x.shape[0], w)


def _ffn_regime(
    x: Any, experts: Any, weights: Any, gate: Weight, *rest: Any, **options: Any
) -> str:
    return _product_regime(experts.size, gate)


def _post_regime(attention: Any, w_uv: Weight, w_o: Weight, **options: Any) -> str:
    return _product_regime(attention.shape[0], w_o)


def _attention_regime(*operands: Any, max_q_len: int, **options: Any) -> str:
    return calls.phase(max_q_len)


def _product_candidates(*operands: Any, **options: Any) -> list[Tiles]:
    return tile_grid(columns=(64, 128, 512))


def _ffn_candidates(*operands: Any, **options: Any) -> list[Tiles]:
    return tile_grid(columns=(128, 512), down_columns=(128, 512))


def _attention_candidates(*operands: Any, **options: Any) -> list[Tiles]:
    return tile_grid(rows=(48, 192))


_KERNELS = {
    "route": Kernel(calls.route, _refusal),
    "choose_experts": Kernel(calls.choose_experts, _refusal),
    "dispatch": Kernel(calls.dispatch, _copy_refusal),
    "combine": Kernel(calls.combine, _refusal),
    "matmul": Kernel(calls.matmul, _refusal, _matmul_regime, _product_candidates),
    "grouped_matmul": Kernel(calls.grouped_matmul, _refusal, _matmul_regime, _product_candidates),
    "moe_ffn": Kernel(calls.moe_ffn, _refusal, _ffn_regime, _ffn_candidates),
    "moe_ffn_keeping": Kernel(functools.partial(calls.moe_ffn, keeps=True), _refusal),
    "moe_ffn_backward": Kernel(gradient_calls.moe_ffn_backward, _refusal),
    "transposed_matmul": Kernel(gradient_calls.transposed_matmul, _refusal),
    "weight_gradient": Kernel(gradient_calls.weight_gradient, _refusal),
    "attention": Kernel(gradient_calls.attention, _refusal),
    "attention_backward": Kernel(gradient_calls.attention_backward, _refusal),
    "post_projection": Kernel(calls.post_projection, _refusal, _post_regime, _product_candidates),
    "rms_norm": Kernel(calls.rms_norm, _refusal),
    "rotate": Kernel(calls.rotate, _refusal),
    "draw": Kernel(calls.draw, _refusal),
    "write_cache": Kernel(calls.write_cache, _copy_refusal),
    "nsa_compress": Kernel(calls.nsa_compress, _refusal),
    "mla_attention": Kernel(
        calls.mla_attention, _refusal, _attention_regime, _attention_candidates
    ),
    "paged_attention": Kernel(
        calls.paged_attention, _refusal, _attention_regime, _attention_candidates
    ),
    "choose_tokens": Kernel(calls.choose_tokens, _refusal),
    "mla_selected_attention": Kernel(calls.mla_selected_attention, _refusal),
    "nsa_compressed_attention": Kernel(
        calls.nsa_compressed_attention, _refusal, _attention_regime, _attention_candidates
    ),
    "nsa_selected_attention": Kernel(calls.nsa_selected_attention, _refusal),
}

"""Route, dispatch and combine on Hopper."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.quant import QArray
from pallas_kernels.gpu import combine, dispatch, route

_FLOATS = ("float32", "bfloat16", "float16")
_DECODE_TOKENS = 256


def _regime(tokens: int) -> str:
    return "decode" if tokens <= _DECODE_TOKENS else "prefill"


def _unless_float(name: str, x: Any) -> str | None:
    if x.dtype.name not in _FLOATS:
        return f"{name} must be one of {', '.join(_FLOATS)}, got {x.dtype}"
    return None


def _route(logits: Array, bias: Array | None, *, tiles: Tiles, **options: Any) -> Any:
    return route.route(logits, bias, **options)


def _choose_experts(scores: Array, *, tiles: Tiles, **options: Any) -> Array:
    return route.route(scores, None, scoring=None, normalize=False, scale=1.0, **options)[0]


def _route_regime(logits: Any, *_: Any, **__: Any) -> str:
    return _regime(logits.shape[0])


def _route_refusal(logits: Any, *_: Any, top_k: int, num_groups: int, **__: Any) -> str | None:
    padded = route.padded_experts(logits.shape[1], num_groups)
    if padded > route.MAX_EXPERTS:
        return (
            f"{logits.shape[1]} experts in {num_groups} groups fill {padded} places, each group "
            f"rounded up to 32, and a warp holds {route.MAX_EXPERTS}"
        )
    if top_k > route.MAX_TOP_K:
        return f"top_k must be at most {route.MAX_TOP_K}, got {top_k}"
    return _unless_float("logits", logits)


def _dispatch(
    x: Array | QArray,
    experts: Array,
    *,
    num_experts: int,
    quantize: str | None,
    group_size: int | None,
    tiles: Tiles,
) -> tuple[Array | QArray, Array, Array]:
    positions, group_sizes = dispatch.plan(experts, num_experts)
    rows: Array | QArray
    if quantize is not None and not isinstance(x, QArray):
        codes, scales = dispatch.quantize_rows(x, positions, group_size=group_size)
        rows = QArray(codes, scales.T, "int8", -1, group_size)
    else:
        rows = jax.tree.map(lambda leaf: _scatter(leaf, positions), x)
    return rows, group_sizes, jnp.maximum(positions, -1)


def _scatter(x: Array, positions: Array) -> Array:
    if x.dtype.itemsize == 1:
        return dispatch.scatter_rows(x.view(jnp.int8), positions).view(x.dtype)
    return dispatch.scatter_rows(x, positions)


def _dispatch_refusal(
    x: Any, experts: Any, *, num_experts: int, group_size: int | None, **_: Any
) -> str | None:
    if num_experts > dispatch.MAX_EXPERTS:
        return f"num_experts must be at most {dispatch.MAX_EXPERTS}, got {num_experts}"
    if isinstance(x, QArray):
        return None
    if group_size is not None and (reason := dispatch.group_refusal(x, group_size)):
        return reason
    return _unless_float("x", x)


def _combine(y: Array, positions: Array, weights: Array, *, tiles: Tiles) -> Array:
    return combine.combine(y, positions, weights, tiles=combine.CombineTiles(**tiles))


KERNELS = {
    "route": Kernel(_route, _route_refusal, _route_regime),
    "choose_experts": Kernel(_choose_experts, _route_refusal, _route_regime),
    "dispatch": Kernel(_dispatch, _dispatch_refusal, lambda x, *_, **__: _regime(x.shape[0])),
    "combine": Kernel(
        _combine,
        lambda y, *_: _unless_float("y", y),
        lambda y, positions, weights: _regime(positions.shape[0]),
        lambda *_: [{"vectors": 2}],
    ),
}

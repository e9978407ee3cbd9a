"""`post_projection`, and the three products that go through the grouped kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.ops import xla
from moe_jax.ops.backends import Kernel, Tiles, tile_grid
from moe_jax.ops.backends.tpu import routing, support
from moe_jax.ops.backends.tpu.support import Arithmetic, configured
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.permute import sort_slots
from moe_jax.quant import QArray, Weight, is_integer
from pallas_kernels.tpu import combine, dispatch
from pallas_kernels.tpu import grouped_matmul as grouped
from pallas_kernels.tpu import post_projection as post
from pallas_kernels.tpu.common import LANES
from pallas_kernels.tpu.product import Operand

_CANDIDATES: dict[str, Sequence[Tiles]] = {
    "decode": ({}, {"window": 16}, {"window": 32}, {"columns": 512}),
    "mixed": ({}, {"window": 32}, {"window": 128}, {"columns": 2048}),
    "prefill": ({}, {"window": 128}, {"window": 512}, {"columns": 2048}),
}


def _experts(w: Weight) -> int:
    return w.shape[0] if w.ndim == 3 else 1


def tiles_for(
    rows: int, w: Weight, tiles: Tiles, prefix: str = "", *, transposed: bool = False
) -> grouped.Tiles:
    columns = w.shape[-2 if transposed else -1]
    default = grouped.default_tiles(rows, _experts(w), columns, support.cores())
    return configured(default, tiles, prefix)


def _regime(rows: int, w: Weight) -> str:
    return f"{support.kind_of(w)} {grouped.stage(rows, _experts(w))}"


def _candidates(rows: int, w: Weight) -> Sequence[Tiles]:
    return _CANDIDATES[grouped.stage(rows, _experts(w))]


def _product_refusal(x: Any, weights: Sequence[Weight], group: int | None) -> str | None:
    if reason := support.hardware_refusal(x, *weights) or support.group_refusal(weights, group):
        return reason
    form = Arithmetic.of(x, weights, group, x.shape[0])
    lhs = jax.eval_shape(form.activations, x)
    rhs = [jax.eval_shape(form.weights, w) for w in weights]
    if grouped.fitted(lhs, rhs, grouped.TILES["prefill"]) is None:
        return f"128 columns of weights with {x.shape[-1]} inputs do not fit VMEM"
    return None


def product(
    x: Operand,
    w: Operand,
    group_sizes: Array | None,
    columns: int,
    dtype: DTypeLike,
    tiles: grouped.Tiles,
) -> Array:
    """Without `group_sizes`, `w` is one matrix, which runs as the only expert."""
    if group_sizes is None:
        w, group_sizes = jax.tree.map(lambda leaf: leaf[None], w), jnp.int32([len(x.values)])
    return grouped.grouped_matmul(x, [w], group_sizes, columns=columns, dtype=dtype, tiles=tiles)


def _matmul(
    x: Weight,
    w: Weight,
    group_sizes: Array | None = None,
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    tiles: Tiles,
) -> Array:
    config = tiles_for(x.shape[0], w, tiles)
    form = Arithmetic.of(x, [w], activation_group, min(x.shape[0], config.window))
    return product(
        form.activations(x), form.weights(w), group_sizes, w.shape[-1], out_dtype, config
    )


def _refusal(
    x: Weight, w: Weight, *_: Array, activation_group: int | None, out_dtype: DTypeLike
) -> str | None:
    return support.hardware_refusal(out_dtype) or _product_refusal(x, [w], activation_group)


def _moe_ffn(
    x: Array,
    experts: Array,
    weights: Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    activation_group: int | None,
    tiles: Tiles,
) -> Array:
    if unknown := [name for name in tiles if not name.startswith(("up_", "down_"))]:
        raise ValueError(f"tile settings of moe_ffn start with 'up_' or 'down_', got {unknown}")
    order, group_sizes, positions = sort_slots(experts, gate.shape[0])
    up_tiles = tiles_for(experts.size, gate, tiles, "up_")
    down_tiles = tiles_for(experts.size, down, tiles, "down_")
    first, second = (
        Arithmetic.of(x, ws, activation_group, min(experts.size, config.window))
        for ws, config in (([gate, up], up_tiles), ([down], down_tiles))
    )
    rows = _gather(x, order, group_sizes, experts.shape[1], first)

    arguments = (rows, [first.weights(gate), first.weights(up)], group_sizes)
    width, quantizer = gate.shape[2], second.quantizer
    if quantizer and quantizer.group and quantizer.group <= LANES and width % LANES == 0:
        hidden = grouped.quantized_grouped_matmul(
            *arguments, columns=width, quantizer=quantizer, tiles=up_tiles
        )
    else:
        dtype = jnp.float32 if quantizer else x.dtype
        floats = grouped.grouped_matmul(*arguments, columns=width, dtype=dtype, tiles=up_tiles)
        hidden = second.activations(floats)

    y = product(hidden, second.weights(down), group_sizes, x.shape[1], jnp.float32, down_tiles)
    if combine.refusal(len(experts), experts.shape[1], x.dtype):
        return xla.combine(y, positions, weights, target=Target.of_kind("TPU")).astype(x.dtype)
    used = group_sizes.sum(dtype=jnp.int32)
    return combine.combine(y, order, used, weights, dtype=x.dtype, tiles=combine.Tiles())


def _gather(x: Array, order: Array, group_sizes: Array, top_k: int, form: Arithmetic) -> Operand:
    """The tokens in expert order, as the product takes them."""
    if not form.quantizer or dispatch.refusal(len(x), x.shape[1], len(order), form.quantizer):
        return jax.tree.map(lambda leaf: leaf[order // top_k], form.activations(x))
    tokens = routing.row_tokens(order, group_sizes, top_k)
    return dispatch.quantize_and_gather(x, tokens, quantizer=form.quantizer, tiles=dispatch.Tiles())


def _moe_ffn_refusal(
    x: Array,
    experts: Array,
    weights: Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    activation_group: int | None,
) -> str | None:
    if is_integer(gate) != is_integer(up):
        kinds = " and ".join(support.kind_of(w) for w in (gate, up))
        return f"gate and up share their activations, so cannot be {kinds}"
    rows, hidden = (jax.ShapeDtypeStruct((experts.size, w.shape[1]), x.dtype) for w in (up, down))
    return _product_refusal(rows, [gate, up], activation_group) or _product_refusal(
        hidden, [down], activation_group
    )


def _moe_ffn_candidates(
    x: Array, experts: Array, weights: Array, gate: Weight, *_: Weight, **__: Any
) -> list[Tiles]:
    """Each setting for one product at a time, as the two do not affect each other."""
    settings = _candidates(experts.size, gate)[1:]
    return [{}] + [
        {stage + name: size for name, size in setting.items()}
        for stage in ("up_", "down_")
        for setting in settings
    ]


def _post_projection(
    attention: Array, w_uv: Array, w_o: Weight, *, activation_group: int | None, tiles: Tiles
) -> Array:
    config = configured(post.Tiles(splits=support.cores()), tiles)
    form = Arithmetic.of(attention, [w_o], activation_group, len(attention))
    x = post.project_heads(attention, w_uv, quantizer=form.quantizer, tiles=config)
    w = form.weights(w_o)
    if post.slab_depth(x, w, config) is None:
        config = dataclasses.replace(config, splits=1)
    if post.slab_depth(x, w, config) is None:
        default = tiles_for(len(attention), w_o, {})
        return product(x, w, None, w_o.shape[1], attention.dtype, default)
    return post.split_k_matmul(x, w, columns=w_o.shape[1], dtype=attention.dtype, tiles=config)


def _post_refusal(
    attention: Array, w_uv: Weight, w_o: Weight, *, activation_group: int | None
) -> str | None:
    if isinstance(w_uv, QArray):
        return f"w_uv must be a float array, got {w_uv.kind}"
    tokens = attention.shape[0]
    if post.head_block(tokens, w_uv, post.Tiles()) is None:
        return f"the heads of w_uv, of shape {w_uv.shape}, do not fit VMEM"
    x = jax.ShapeDtypeStruct((tokens, w_o.shape[0]), attention.dtype)
    return _product_refusal(x, [w_o], activation_group)


def _post_regime(attention: Array, w_uv: Weight, w_o: Weight, **_: Any) -> str:
    stage = "decode" if attention.shape[0] <= post.SPLIT_K_TOKENS else "prefill"
    return f"{support.kind_of(w_o)} {stage}"


def _post_candidates(attention: Array, *_: Weight, **__: Any) -> list[Tiles]:
    if attention.shape[0] <= post.SPLIT_K_TOKENS:
        return tile_grid(depth=(256, 1024, 2048), splits=(1, 2))
    return tile_grid(tokens=(32, 64, 256))


_PRODUCT = Kernel(
    _matmul,
    _refusal,
    lambda x, w, *_, **__: _regime(x.shape[0], w),
    lambda x, w, *_, **__: _candidates(x.shape[0], w),
)
KERNELS = {
    "matmul": _PRODUCT,
    "grouped_matmul": _PRODUCT,
    "post_projection": Kernel(_post_projection, _post_refusal, _post_regime, _post_candidates),
    "moe_ffn": Kernel(
        _moe_ffn,
        _moe_ffn_refusal,
        lambda x, experts, weights, gate, *_, **__: _regime(experts.size, gate),
        _moe_ffn_candidates,
    ),
}

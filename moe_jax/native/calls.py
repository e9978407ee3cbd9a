"""Each op as a call into the library, in the order that `src/ops` takes its operands."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.quant import Adapted, AnyWeight, QArray, Weight, base_of, is_integer, to_layout

Tiles = Mapping[str, int]

_SCORINGS = ("ready-made", "sigmoid", "softmax")
_LARGEST_TILE = 4096  # Bounds the scratch memory, whatever a tuning table says.
_ROWS_PER_TILE = 192
_NARROW = 64  # So few columns, as a router's, are one task's. Threads share out the rows instead.
# Decode wants long runs of memory, the more so from row-major floats; prefill wants small tasks.
_INTEGER_COLUMNS = {"decode": 512, "prefill": 128}
_FP8_COLUMNS = {"decode": 256, "prefill": 256}
_FLOAT_COLUMNS = {"decode": 1024, "prefill": 256}
_ADAPTED_COLUMNS = 512
_ATTENTION_ROWS = 96
_CHOOSING_QUERIES = 8  # So many share one reading of the index keys.


def phase(rows: int, w: AnyWeight | None = None) -> str:
    """Is "decode" if so few rows meet each matrix of `w` that memory is the limit."""
    experts = 1 if w is None else math.prod(w.shape[:-2])
    return "decode" if rows < 8 * experts else "prefill"


def route(
    logits: Array,
    bias: Array | None,
    *,
    top_k: int,
    scoring: str,
    num_groups: int,
    top_groups: int,
    group_score: str,
    normalize: bool,
    scale: float,
    tiles: Tiles,
) -> tuple[Array, Array]:
    tokens, experts = logits.shape
    return call(
        "route",
        tuple(ShapeDtypeStruct((tokens, top_k), dtype) for dtype in (jnp.int32, jnp.float32)),
        logits,
        jnp.zeros(experts, jnp.float32) if bias is None else bias,
        scoring=_SCORINGS.index(scoring),
        num_groups=num_groups,
        top_groups=top_groups,
        group_terms=2 if group_score == "top2" else 1,
        normalize=bool(normalize),
        scale=np.float32(scale),
    )


def choose_experts(scores: Array, **selection: Any) -> Array:
    return route(scores, None, scoring="ready-made", normalize=False, scale=1, **selection)[0]


def dispatch(
    x: Array | QArray,
    experts: Array,
    *,
    num_experts: int,
    quantize: str | None,
    group_size: int | None,
    tiles: Tiles,
) -> tuple[Array | QArray, Array, Array]:
    slots, width = experts.size, x.shape[1]
    group = min(group_size or width, width) if quantize else 0
    rows = jax.tree.map(lambda leaf: ShapeDtypeStruct((slots, leaf.shape[1]), leaf.dtype), x)
    if quantize:
        codes: Any = ShapeDtypeStruct((slots, width), jnp.int8)
        scales: Any = ShapeDtypeStruct((slots, -(-width // group)), jnp.float32)
        rows = QArray(codes, scales, "int8", -1, group_size)
    row_leaves, structure = jax.tree.flatten(rows)
    counts = ShapeDtypeStruct((num_experts,), jnp.int32)
    group_sizes, positions, *leaves = call(
        "dispatch",
        (counts, ShapeDtypeStruct(experts.shape, jnp.int32), *row_leaves),
        experts,
        *jax.tree.leaves(x),
        leaves=len(row_leaves),
        quantize_group=group,
    )
    return jax.tree.unflatten(structure, leaves), group_sizes, positions


def combine(y: Array, positions: Array, weights: Array, *, tiles: Tiles) -> Array:
    out = ShapeDtypeStruct((len(positions), y.shape[1]), y.dtype)
    return call("combine", out, y, positions, weights)


def matmul(x: Array | QArray, w: Weight, **options: Any) -> Array:
    return grouped_matmul(x, w, jnp.array([x.shape[0]], jnp.int32), **options)


def grouped_matmul(
    x: Array | QArray,
    w: Weight,
    group_sizes: Array,
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    tiles: Tiles,
) -> Array:
    leaves, attributes = describe(activation_group, weights=(w, jax.tree.leaves(x)[0].dtype))
    return call(
        "grouped_matmul",
        ShapeDtypeStruct((x.shape[0], w.shape[-1]), out_dtype),
        *leaves,
        group_sizes,
        *jax.tree.leaves(x),
        **attributes,
        **_product_tiles(x.shape[0], w, tiles),
    )


def moe_ffn(
    x: Array,
    experts: Array,
    weights: Array,
    gate: AnyWeight,
    up: AnyWeight,
    down: AnyWeight,
    *,
    activation_group: int | None,
    tiles: Tiles,
    keeps: bool = False,
) -> Any:
    leaves, attributes = describe(
        activation_group, gate=(gate, x.dtype), up=(up, x.dtype), down=(down, x.dtype)
    )
    out = ShapeDtypeStruct((len(x), down.shape[-1]), x.dtype)
    kept_dtype = x.dtype if x.dtype == jnp.bfloat16 else jnp.float32
    kept = ShapeDtypeStruct((*experts.shape, 2, gate.shape[-1]), kept_dtype)
    return call(
        "moe_ffn",
        (out, kept) if keeps else out,
        *leaves,
        x,
        experts,
        weights,
        keeps=keeps,
        **attributes,
        **_product_tiles(experts.size, gate, tiles),
        down_columns=_tile(tiles, "down_columns", _default_columns(experts.size, down)),
    )


def post_projection(
    attention: Array, w_uv: Weight, w_o: Weight, *, activation_group: int | None, tiles: Tiles
) -> Array:
    tokens, heads, _ = attention.shape
    leaves, attributes = describe(activation_group, weights=(w_uv, attention.dtype))
    values = call(
        "head_matmul",
        ShapeDtypeStruct((tokens, heads * w_uv.shape[-1]), attention.dtype),
        *leaves,
        attention,
        **attributes,
        **_product_tiles(tokens * heads, w_uv, {}),
    )
    return matmul(
        values, w_o, activation_group=activation_group, out_dtype=values.dtype, tiles=tiles
    )


def rms_norm(x: Array, scale: Array, *, eps: float, out_dtype: DTypeLike, tiles: Tiles) -> Array:
    return call("rms_norm", ShapeDtypeStruct(x.shape, out_dtype), x, scale, eps=np.float32(eps))


def rotate(x: Array, turns: Array, *, interleaved: bool, tiles: Tiles) -> Array:
    return call("rotate", ShapeDtypeStruct(x.shape, x.dtype), x, turns, interleaved=interleaved)


def draw(logits: Array, *settings: Array, tiles: Tiles) -> Array:
    return call("draw", ShapeDtypeStruct(logits.shape[:1], jnp.int32), logits, *settings)


def write_cache(cache: Array, rows: Array, slots: Array, *, tiles: Tiles) -> Array:
    same = ShapeDtypeStruct(cache.shape, cache.dtype)
    write: Any = jax.ffi.ffi_call("moe_jax_write_cache", same, input_output_aliases={0: 0})
    return write(cache, rows, slots)


def nsa_compress(x: Array, weight: Array, seq_lens: Array, *, stride: int, tiles: Tiles) -> Array:
    out = ShapeDtypeStruct((len(x) // stride, *x.shape[1:]), x.dtype)
    return call("compress", out, x, weight, seq_lens, stride=stride)


def mla_attention(
    q_latent: Array,
    q_rope: Array,
    latent_cache: Array | QArray,
    rope_cache: Array,
    *sequences: Any,
    **options: Any,
) -> tuple[Array, Array]:
    values = _latents(latent_cache)
    key_parts = [(q_latent, values[0]), (q_rope, rope_cache)]
    return _attention("attention", key_parts, values, _paging(*sequences), window=0, **options)


def paged_attention(
    q: Array, k_cache: Array, v_cache: Array, *sequences: Any, window: int | None, **options: Any
) -> tuple[Array, Array]:
    paging = _paging(*sequences)
    return _attention("attention", [(q, k_cache)], [v_cache], paging, window=window or 0, **options)


def nsa_compressed_attention(
    q: Array, k_cache: Array, v_cache: Array, *sequences: Any, num_selected: int, **options: Any
) -> tuple[Array, Array, Array]:
    blocks = ShapeDtypeStruct((len(q), k_cache.shape[2], num_selected), jnp.int32)
    paging = _paging(*sequences)
    return _attention("compressed_attention", [(q, k_cache)], [v_cache], paging, blocks, **options)


def nsa_selected_attention(
    q: Array, k_cache: Array, v_cache: Array, pages: Array, lens: Array, **options: Any
) -> tuple[Array, Array]:
    if k_cache.shape[2] == 1:  # With that axis, XLA would copy a cache that was cut into spans.
        k_cache, v_cache = k_cache.squeeze(2), v_cache.squeeze(2)
    return _attention("selected_attention", [(q, k_cache)], [v_cache], (pages, lens), **options)


def choose_tokens(
    q: Array,
    weights: Array,
    k_cache: Array,
    block_table: Array,
    kv_lens: Array,
    q_lens: Array | None,
    starts: Array | None,
    *,
    top_k: int,
    max_q_len: int,
    tiles: Tiles,
) -> Array:
    return call(
        "choose_tokens",
        ShapeDtypeStruct((len(q), top_k), jnp.int32),
        q,
        k_cache,
        weights,
        jnp.zeros(len(q), jnp.int32) if starts is None else starts,
        *_paging(block_table, kv_lens, q_lens),
        kv_heads=1,
        page_size=k_cache.shape[1],
        rows=_CHOOSING_QUERIES * q.shape[1],
    )


def mla_selected_attention(
    q_latent: Array,
    q_rope: Array,
    latent_cache: Array | QArray,
    rope_cache: Array,
    slots: Array,
    lens: Array,
    **options: Any,
) -> tuple[Array, Array]:
    values = _latents(latent_cache)
    key_parts = [(q_latent, values[0]), (q_rope, rope_cache)]
    return _attention("selected_attention", key_parts, values, (slots, lens), span=1, **options)


def _latents(cache: Array | QArray) -> list[Array]:
    return [cache.codes, cache.scales] if isinstance(cache, QArray) else [cache]


def _paging(block_table: Array, kv_lens: Array, q_lens: Array | None) -> tuple[Array, ...]:
    return block_table, kv_lens, jnp.ones_like(kv_lens) if q_lens is None else q_lens


def _attention(
    name: str,
    key_parts: list[tuple[Array, Array]],
    values: list[Array],  # Int8 ones are followed by their scales.
    paging: tuple[Array, ...],
    *more_results: ShapeDtypeStruct,
    scale: float,
    tiles: Tiles,
    max_q_len: int = 1,
    span: int | None = None,
    **mask: int,
) -> Any:
    """With `span`, a page is so many tokens of the cache, which XLA might copy to reshape."""
    q = key_parts[0][0]
    out = ShapeDtypeStruct((*q.shape[:2], values[0].shape[-1]), q.dtype)
    return call(
        name,
        (out, ShapeDtypeStruct(q.shape[:2], jnp.float32), *more_results),
        *values,
        *(array for part in key_parts for array in part),
        *paging,
        key_parts=len(key_parts),
        kv_heads=math.prod(values[0].shape[2:-1]),  # A latent cache has no axis for its one head.
        page_size=span or values[0].shape[1],
        scale=np.float32(scale),
        **mask,
        rows=_tile(tiles, "rows", _ATTENTION_ROWS),
    )


def describe(
    activation_group: int | None, **weights: tuple[AnyWeight, DTypeLike]
) -> tuple[list[Array], dict[str, Any]]:
    """The operands and attributes that `take_weights` reads. Each comes with its input's dtype."""
    operands: list[Array] = []
    attributes: dict[str, Any] = {}
    for name, (w, activations) in weights.items():
        leaves, numbers = _describe_matrices(base_of(w), activations, activation_group)
        operands += leaves
        if isinstance(w, Adapted):
            operands += [w.a, w.b]
            attributes[f"{name}_scale"] = np.float32(w.scale)
        rank = w.a.shape[-1] if isinstance(w, Adapted) else 0
        attributes[name] = np.array([*numbers, rank], np.int64)
    return operands, attributes


def _describe_matrices(
    w: Weight, activations: DTypeLike, activation_group: int | None
) -> tuple[list[Array], list[int]]:
    experts, inputs, outputs = (1, *w.shape)[-3:]
    if isinstance(w, QArray):
        # Plain weights are packed by the kernel, one panel at a time and only for experts in use.
        w = w if w.layout == "plain" else to_layout(w, "cpu")
        bits = 4 if w.kind == "int4" else 8
        is_packed, group_size = w.layout == "cpu", w.group_size
    else:
        bits, is_packed, group_size = 8 * w.dtype.itemsize, False, None
    groups = (min(size or inputs, inputs) for size in (group_size, activation_group))
    description = [bits, is_packed, experts, inputs, outputs, *groups, activations == jnp.bfloat16]
    return jax.tree.leaves(w), description


def _tile(tiles: Tiles, name: str, default: int) -> int:
    return min(tiles.get(name, default), _LARGEST_TILE)


def _default_columns(rows: int, w: AnyWeight) -> int:
    if isinstance(w, Adapted):  # Every task repeats the product with the adapter's first factor.
        return max(_default_columns(rows, w.base), _ADAPTED_COLUMNS)
    floats = _FP8_COLUMNS if isinstance(w, QArray) else _FLOAT_COLUMNS
    return (_INTEGER_COLUMNS if is_integer(w) else floats)[phase(rows, w)]


def _default_rows(rows: int, w: AnyWeight) -> int:
    is_narrow = w.shape[-1] <= _NARROW and len(w.shape) == 2
    return min(max(-(-rows // 2), 4), _ROWS_PER_TILE // 4) if is_narrow else _ROWS_PER_TILE


def _product_tiles(rows: int, w: AnyWeight, tiles: Tiles) -> dict[str, int]:
    return {
        "rows": _tile(tiles, "rows", _default_rows(rows, w)),
        "columns": _tile(tiles, "columns", _default_columns(rows, w)),
    }


def call(name: str, results: Any, *operands: Array, **attributes: Any) -> Any:
    typed = {
        key: np.int64(value) if isinstance(value, int | np.integer) else value
        for key, value in attributes.items()
    }
    return jax.ffi.ffi_call(f"moe_jax_{name}", results)(*operands, **typed)

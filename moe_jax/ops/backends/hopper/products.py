"""Matmul, grouped matmul, the expert FFN and post-projection on Hopper."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.ops.backends.hopper.tilings import Product
from moe_jax.quant import QArray, Weight, effective_group, is_integer, to_layout
from moe_jax.quant.layouts import round_up
from pallas_kernels.gpu import combine, dispatch, head_product
from pallas_kernels.gpu.grouped_matmul import grouped_matmul
from pallas_kernels.gpu.matmul_operands import (
    CHANNELS,
    GROUP_SIZES,
    PANEL_BYTES,
    Activations,
    StoredWeights,
)
from pallas_kernels.gpu.row_tiles import ROW_ALIGNMENT

_DOWN = "down_"  # prefix of the down product's tile settings


def _weights(w: Weight) -> StoredWeights:
    if not isinstance(w, QArray):
        return StoredWeights(round_up(w.reshape(-1, *w.shape[-2:]), 1, ROW_ALIGNMENT, CHANNELS))
    w = to_layout(w, "hopper")
    return StoredWeights(
        w.stored_codes.reshape(-1, *w.stored_codes.shape[-2:]),
        w.stored_scales.reshape(-1, *w.stored_scales.shape[-2:]),
        bits=4 if w.kind == "int4" else 8,
        group_size=effective_group(w.group_size, w.shape[-2]),
    )


def _activations(
    x: Array | QArray, w: Weight, group_size: int | None, positions: Array | None = None
) -> Activations:
    """`x` as the product with `w` takes it, each token at its `positions` if there are any."""
    if not isinstance(w, QArray):
        assert not isinstance(x, QArray)
        rows = x if positions is None else dispatch.scatter_rows(x, positions)
        return Activations(round_up(rows, ROW_ALIGNMENT, PANEL_BYTES // 2))
    group_size = effective_group(group_size, x.shape[1])
    if isinstance(x, QArray):
        codes, scales = x.codes, x.scales.T
    else:
        count = len(x) if positions is None else positions.size
        padded = count + -count % ROW_ALIGNMENT
        codes, scales = dispatch.quantize_rows(
            x, positions, group_size=group_size, padded_rows=padded
        )
    codes = round_up(codes, ROW_ALIGNMENT, PANEL_BYTES)
    return Activations(codes, round_up(scales, 1, ROW_ALIGNMENT), group_size)


def _product(
    x: Array | QArray,
    w: Weight,
    group_sizes: Array | None = None,
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    tiles: Tiles,
) -> Array:
    out = grouped_matmul(
        _activations(x, w, activation_group),
        [_weights(w)],
        group_sizes,
        out_dtype=out_dtype,
        tiling=Product.of(x.shape[0], w, activation_group).tiling(tiles),
    )
    return out[: x.shape[0], : w.shape[-1]]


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
    positions, group_sizes = dispatch.plan(experts, gate.shape[0])

    def multiply(rows: Activations, ws: Sequence[Weight], dtype: DTypeLike, tiles: Tiles) -> Array:
        product = Product.of(experts.size, ws[0], activation_group, gated=len(ws) == 2)
        out = grouped_matmul(
            rows,
            [_weights(w) for w in ws],
            group_sizes,
            out_dtype=dtype,
            tiling=product.tiling(tiles),
            zero_unused_rows=False,  # no slot points at them
        )
        return out[:, : product.outputs]

    gate_tiles = {name: n for name, n in tiles.items() if not name.startswith(_DOWN)}
    down_tiles = {name[len(_DOWN) :]: n for name, n in tiles.items() if name.startswith(_DOWN)}
    rows = _activations(x, gate, activation_group, positions)
    hidden = multiply(rows, [gate, up], jnp.float32 if is_integer(down) else x.dtype, gate_tiles)
    y = multiply(_activations(hidden, down, activation_group), [down], jnp.float32, down_tiles)
    return combine.combine(y, positions, weights, dtype=x.dtype)


def _post_projection(
    attention: Array, w_uv: Array, w_o: Weight, *, activation_group: int | None, tiles: Tiles
) -> Array:
    (tokens, heads, _), width, step = attention.shape, w_uv.shape[2], head_product.TILE
    values = head_product.head_product(
        round_up(attention, ROW_ALIGNMENT, 1, step), round_up(w_uv, 1, step, step)
    )
    values = values.reshape(len(values), heads, -1)[:, :, :width].reshape(len(values), -1)
    options: Any = {"activation_group": activation_group, "out_dtype": attention.dtype}
    return _product(values, w_o, **options, tiles=tiles)[:tokens]


def _product_refusal(
    x: Any, w: Any, *_: Any, activation_group: int | None, **__: Any
) -> str | None:
    if not isinstance(w, QArray):
        if x.dtype != w.dtype or w.dtype.itemsize != 2:
            return (
                "float operands must both be bfloat16 or both float16, "
                f"got {x.dtype} activations and {w.dtype} weights"
            )
        return None
    if not is_integer(w):
        return f"weights must be float, int8 or int4, got {w.kind}"
    for size in Product.of(1, w, activation_group).groups:
        if size not in GROUP_SIZES:
            return f"scale groups must have one of the sizes {GROUP_SIZES}, got {size}"
    return None


def _moe_ffn_refusal(
    x: Any, experts: Any, weights: Any, gate: Any, up: Any, down: Any, **options: Any
) -> str | None:
    formats = [w.format if isinstance(w, QArray) else w.dtype.name for w in (gate, up)]
    if formats[0] != formats[1]:
        return f"gate and up must have the same format, got {formats[0]} and {formats[1]}"
    if gate.shape[0] > dispatch.MAX_EXPERTS:
        return f"there must be at most {dispatch.MAX_EXPERTS} experts, got {gate.shape[0]}"
    if x.dtype == jnp.float16 and not is_integer(down):
        return "the hidden activations would be rounded to float16, which they may overflow"
    return _product_refusal(x, gate, **options) or _product_refusal(x, down, **options)


def _post_projection_refusal(attention: Any, w_uv: Any, w_o: Any, **options: Any) -> str | None:
    if isinstance(w_uv, QArray):
        return f"w_uv must be a float array, got {w_uv.kind}"
    if w_uv.shape[1] > head_product.MOST_RANK:
        return f"the latent rank must be at most {head_product.MOST_RANK}, got {w_uv.shape[1]}"
    return _product_refusal(attention, w_uv, **options) or _product_refusal(
        attention, w_o, **options
    )


def _plain_kernel(run: Any, refusal: Any, weight: int) -> Kernel:
    """For an op whose tile settings are those of its product with operand number `weight`."""

    def product(*operands: Any, activation_group: int | None, **_: Any) -> Product:
        return Product.of(operands[0].shape[0], operands[weight], activation_group)

    return Kernel(
        run,
        refusal,
        lambda *operands, **options: product(*operands, **options).regime,
        lambda *operands, **options: product(*operands, **options).candidates(),
    )


def _moe_ffn_products(*operands: Any, activation_group: int | None) -> tuple[Product, Product]:
    _, experts, _, gate, _, down = operands
    return (
        Product.of(experts.size, gate, activation_group, gated=True),
        Product.of(experts.size, down, activation_group),
    )


def _moe_ffn_candidates(*operands: Any, **options: Any) -> list[Tiles]:
    gate, down = (product.candidates() for product in _moe_ffn_products(*operands, **options))
    return [
        {**first, **{_DOWN + name: n for name, n in second.items()}}
        for first, second in zip(gate, down, strict=True)
    ]


KERNELS = {
    "matmul": _plain_kernel(_product, _product_refusal, weight=1),
    "grouped_matmul": _plain_kernel(_product, _product_refusal, weight=1),
    "post_projection": _plain_kernel(_post_projection, _post_projection_refusal, weight=2),
    "moe_ffn": Kernel(
        _moe_ffn,
        _moe_ffn_refusal,
        lambda *operands, **options: _moe_ffn_products(*operands, **options)[0].regime,
        _moe_ffn_candidates,
    ),
}

"""Matmul, grouped matmul, the expert FFN and post-projection on Hopper."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.ops.backends.hopper.tilings import Product
from moe_jax.quant import (
    QArray,
    Weight,
    dequantize,
    effective_group,
    is_integer,
    quantize,
    to_layout,
)
from moe_jax.quant.layouts import round_up
from pallas_kernels.gpu import combine, dispatch, head_product
from pallas_kernels.gpu.grouped_matmul import grouped_matmul
from pallas_kernels.gpu.matmul_operands import (
    CHANNELS,
    FLOAT_DEPTH,
    GROUP_SIZES,
    PANEL_BYTES,
    Activations,
    FloatWeights,
    Panels,
    StoredWeights,
    TransposedPanels,
    WidenedPanels,
)
from pallas_kernels.gpu.row_tiles import ROW_ALIGNMENT

_DOWN = "down_"  # prefix of the down product's tile settings


def stored_weights(w: Weight, product: Product) -> StoredWeights:
    if not isinstance(w, QArray):
        multiples = (CHANNELS, FLOAT_DEPTH) if product.transposed else (ROW_ALIGNMENT, CHANNELS)
        return FloatWeights(round_up(w.reshape(-1, *w.shape[-2:]), *multiples), product.transposed)
    w = to_layout(w, "hopper")
    codes, scales = (
        leaf.reshape(-1, *leaf.shape[-2:]) for leaf in (w.stored_codes, w.stored_scales)
    )
    bits, group_size = 4 if w.kind == "int4" else 8, effective_group(w.group_size, w.shape[-2])
    if product.transposed:
        outputs = product.outputs + -product.outputs % CHANNELS
        return TransposedPanels(codes, scales, bits, group_size, outputs)
    return (WidenedPanels if product.widened else Panels)(codes, scales, bits, group_size)


def float_rows(x: Array) -> Array:
    return round_up(x, ROW_ALIGNMENT, FLOAT_DEPTH)


def _activations(
    x: Array | QArray, product: Product, group_size: int | None, positions: Array | None = None
) -> Activations:
    """`x` as the product takes it, each token at its `positions` if there are any."""
    group_size = effective_group(group_size, x.shape[1])
    if product.widened:
        x = _in_bfloat16(x, product, group_size)
    if product.widened or product.kind == "float":
        assert not isinstance(x, QArray)
        rows = x if positions is None else dispatch.scatter_rows(x, positions)
        return Activations(float_rows(rows))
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


def _is_short(activation_group: int | None) -> bool:
    """Such activations are multiplied in bfloat16, and do not go by way of int8."""
    return activation_group is not None and activation_group < PANEL_BYTES


def _in_bfloat16(x: Array | QArray, product: Product, group_size: int | None) -> Array:
    if not isinstance(x, QArray) and product.kind != "fp8" and not _is_short(group_size):
        x = quantize(x, "int8", axis=-1, group_size=group_size)
    return dequantize(x, jnp.bfloat16) if isinstance(x, QArray) else x.astype(jnp.bfloat16)


def _product(
    x: Array | QArray,
    w: Weight,
    group_sizes: Array | None = None,
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    tiles: Tiles,
) -> Array:
    product = Product.of(x.shape[0], w, activation_group)
    out = grouped_matmul(
        _activations(x, product, activation_group),
        [stored_weights(w, product)],
        group_sizes,
        out_dtype=out_dtype,
        tiling=product.tiling(tiles),
    )
    return out[: product.rows, : product.outputs]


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

    def multiply(
        x: Array, places: Array | None, ws: Sequence[Weight], dtype: DTypeLike, tiles: Tiles
    ) -> Array:
        product = Product.of(experts.size, ws[0], activation_group, gated=len(ws) == 2)
        out = grouped_matmul(
            _activations(x, product, activation_group, places),
            [stored_weights(w, product) for w in ws],
            group_sizes,
            out_dtype=dtype,
            tiling=product.tiling(tiles),
            zero_unused_rows=False,  # no slot points at them
        )
        return out[:, : product.outputs]

    gate_tiles = {name: n for name, n in tiles.items() if not name.startswith(_DOWN)}
    down_tiles = {name[len(_DOWN) :]: n for name, n in tiles.items() if name.startswith(_DOWN)}
    hidden_dtype = jnp.float32 if is_integer(down) else x.dtype
    if is_integer(down) and _is_short(effective_group(activation_group, down.shape[1])):
        hidden_dtype = jnp.bfloat16
    hidden = multiply(x, positions, [gate, up], hidden_dtype, gate_tiles)
    y = multiply(hidden, None, [down], jnp.float32, down_tiles)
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
    if w.kind == "fp8" and x.dtype != jnp.bfloat16:
        return f"fp8 weights need bfloat16 activations, got {x.dtype}"
    return group_refusal(w, activation_group)


def group_refusal(w: Any, activation_group: int | None) -> str | None:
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

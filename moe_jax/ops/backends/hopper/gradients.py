"""`transposed_matmul` and `weight_gradient` on Hopper."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.ops.backends.hopper.products import float_rows, group_refusal, stored_weights
from moe_jax.ops.backends.hopper.tilings import Product
from moe_jax.quant import QArray, Weight
from pallas_kernels.gpu import weight_gradient as outer
from pallas_kernels.gpu.grouped_matmul import grouped_matmul
from pallas_kernels.gpu.matmul_operands import Activations


def _turned(dy: Any, w: Any, *_: Any, **__: Any) -> Product:
    return Product.of(dy.shape[0], w, None).turned()


def _transposed_matmul(
    dy: Array, w: Weight, group_sizes: Array | None, *, out_dtype: DTypeLike, tiles: Tiles
) -> Array:
    product = _turned(dy, w)
    out = grouped_matmul(
        Activations(float_rows(dy.astype(out_dtype))),
        [stored_weights(w, product)],
        group_sizes,
        out_dtype=out_dtype,
        tiling=product.tiling(tiles),
    )
    return out[: product.rows, : product.outputs]


def _weight_gradient(
    x: Array, dy: Array, group_sizes: Array | None, *, out_dtype: DTypeLike, tiles: Tiles
) -> Array:
    # Rows that are added as padding are zero, so sizes that reach into them do no harm.
    left, right = (float_rows(rows.astype(out_dtype)) for rows in (x, dy))
    sizes = jnp.int32([len(x)]) if group_sizes is None else group_sizes
    out = outer.weight_gradient(
        left, right, sizes, out_dtype=out_dtype, tiling=outer.Tiling(**tiles)
    )
    out = out[:, : x.shape[1], : dy.shape[1]]
    return out[0] if group_sizes is None else out


def _dtype_refusal(first: Any, second: Any, *_: Any, out_dtype: DTypeLike) -> str | None:
    """Only a bfloat16 result lets its operands be rounded."""
    types = ["codes" if isinstance(a, QArray) else a.dtype.name for a in (first, second)]
    if out_dtype == jnp.bfloat16 or {*types, jnp.dtype(out_dtype).name} == {"float16"}:
        return None
    return (
        "the result must be bfloat16, or it and both operands float16, "
        f"got {jnp.dtype(out_dtype)} from {' and '.join(types)}"
    )


def _transposed_refusal(dy: Any, w: Any, _: Any, *, out_dtype: DTypeLike) -> str | None:
    if not isinstance(w, QArray) and w.dtype != out_dtype:
        return f"float weights must have the result's dtype, {jnp.dtype(out_dtype)}, got {w.dtype}"
    return _dtype_refusal(dy, w, out_dtype=out_dtype) or group_refusal(w, None)


KERNELS = {
    "transposed_matmul": Kernel(
        _transposed_matmul,
        _transposed_refusal,
        lambda *operands, **_: _turned(*operands).regime,
        lambda *operands, **_: _turned(*operands).candidates(),
    ),
    "weight_gradient": Kernel(
        _weight_gradient, _dtype_refusal, candidates=lambda *_, **__: [{"columns": 128}]
    ),
}

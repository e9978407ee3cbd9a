"""Products with float or quantized weights, and the ops made of them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax import reference
from moe_jax.ops import checks, xla
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op
from moe_jax.ops.core.target import NO_HINTS, Hints
from moe_jax.ops.product_gradients import (
    MOE_FFN_KEEPING,
    moe_ffn_pull_back,
    post_projection_pull_back,
    product_pull_back,
)
from moe_jax.ops.routing import Routing
from moe_jax.quant import QArray, Weight, base_of, dequantize, is_integer

_MAX_EXACT_TERMS = 131_071  # One more product of -128 and -128 would overflow int32.


def matmul(
    x: Float[Array, "... I"] | QArray,
    w: Weight,
    *,
    activation_group: int | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Float[Array, "... O"]:
    """Multiplies `x` by weights `[I, O]`.

    With int8 or int4 weights, `x` is quantized to int8, the codes are multiplied exactly in int32,
    and the scales are applied in float32. Float and fp8 weights multiply `x` as it is. If scales
    are in groups, a GPU or a TPU may instead multiply both operands in bfloat16.

    Args:
        x: activations. A QArray must be quantized along its last axis.
        w: a float array, or a QArray quantized along I.
        activation_group: how many columns of `x` share a scale; None for a whole row.
        out_dtype: the result's dtype; by default that of `x`, or float32 for a QArray.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    x, w = checks.rows("x", x), checks.weight("w", w)
    checks.shapes(w=(w, "I O"))
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"x must have shape [..., I] with I={w.shape[0]} as in w, got {x.shape}")
    leading = x.shape[:-1]
    if len(leading) != 1:
        x = jax.tree.map(lambda leaf: leaf.reshape(math.prod(leading), leaf.shape[-1]), x)
    x, options = _product_arguments(x, w, activation_group, out_dtype)
    y = apply(_MATMUL, x, w, implementation=implementation, **options)
    return y.reshape(*leading, w.shape[1])


def grouped_matmul(
    x: Float[Array, "M I"] | QArray,
    w: Weight,
    group_sizes: Int[Array, " E"],
    *,
    activation_group: int | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Float[Array, "M O"]:
    """Multiplies the first `group_sizes[0]` rows by `w[0]`, the next by `w[1]`, and so on.

    Rows past `sum(group_sizes)` come out as zeros, and an expert without rows is never multiplied.
    `w` has shape `[E, I, O]`. The arithmetic and the keywords are those of `matmul`.
    """
    x, w = checks.rows("x", x), checks.weight("w", w)
    group_sizes = checks.integers("group_sizes", group_sizes)
    checks.shapes(w=(w, "E I O"), x=(x, "M I"), group_sizes=(group_sizes, "E"))
    x, options = _product_arguments(x, w, activation_group, out_dtype)
    return apply(_GROUPED_MATMUL, x, w, group_sizes, implementation=implementation, **options)


def moe_ffn(
    x: Float[Array, "T H"],
    routing: Routing,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    activation_group: int | None = None,
    implementation: Implementation = None,
) -> Float[Array, "T H"]:
    """Runs each token through its experts, `(silu(x @ gate) * (x @ up)) @ down`, and sums them.

    This is `dispatch`, three `grouped_matmul`s and `combine` in one. The activation and the
    weighted sum are float32, and the result is rounded to `x`'s dtype. If that is bfloat16, the
    input of a float or fp8 `down` may be rounded to it too.

    Args:
        x: the tokens.
        routing: from `route`. An id outside [0, E) adds nothing, even if its row or weight is NaN.
        gate: `[E, H, F]`, a float array or a QArray quantized along H.
        up: `[E, H, F]`, likewise.
        down: `[E, F, H]`, a float array or a QArray quantized along F.
        activation_group: as in `matmul`, for all three products.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    return held_ffn(x, routing, (gate, up, down), activation_group, implementation, NO_HINTS)


def held_ffn(
    x: Float[Array, "T H"],
    routing: Routing,
    stacks: tuple[Weight, Weight, Weight],
    activation_group: int | None,
    implementation: Implementation,
    hints: Hints,
) -> Float[Array, "T H"]:
    """`moe_ffn` with hints, for a device that holds only some of the experts."""
    operands = ffn_operands(x, routing, *stacks)
    group = _activation_group(activation_group, gate=operands[3], up=operands[4], down=operands[5])
    return apply(
        _MOE_FFN,
        *operands,
        implementation=implementation,
        hints=hints,
        activation_group=group,
    )


def ffn_operands(
    x: Array, routing: Routing, gate: Weight, up: Weight, down: Weight
) -> tuple[Array, Array, Array, Weight, Weight, Weight]:
    """Checks `moe_ffn`'s arrays, and returns them with the routing as its ids and its weights."""
    checks.instance("routing", routing, Routing)
    x, experts = checks.floats("x", x), checks.integers("routing.experts", routing.experts)
    weights = checks.floats("routing.weights", routing.weights).astype(jnp.float32)
    gate, up = checks.weight("gate", gate), checks.weight("up", up)
    down = checks.weight("down", down)
    checks.shapes(
        x=(x, "T H"),
        gate=(gate, "E H F"),
        up=(up, "E H F"),
        down=(down, "E F H"),
        **{"routing.experts": (experts, "T K"), "routing.weights": (weights, "T K")},
    )
    checks.indexable("tokens x slots", experts.size)
    return x, experts, weights, gate, up, down


def post_projection(
    attention: Float[Array, "T N L"],
    w_uv: Weight,
    w_o: Weight,
    *,
    activation_group: int | None = None,
    implementation: Implementation = None,
) -> Float[Array, "T H"]:
    """Turns MLA's latent output into values, head by head, and applies the output projection.

    The input, the values and the result are rounded to `w_uv`'s dtype, or to `attention`'s if
    `w_uv` is a QArray.

    Args:
        attention: from `mla_attention`.
        w_uv: `[N, L, V]`, a float array or a QArray quantized along L.
        w_o: `[N*V, H]`, a float array or a QArray quantized along N*V.
        activation_group: as in `matmul`, for both products.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    attention = checks.floats("attention", attention)
    w_uv, w_o = checks.weight("w_uv", w_uv), checks.weight("w_o", w_o)
    sizes = checks.shapes(attention=(attention, "T N L"), w_uv=(w_uv, "N L V"), w_o=(w_o, "N*V H"))
    if sizes["N*V"] != (width := sizes["N"] * sizes["V"]):
        raise ValueError(
            f"w_o must have shape [N*V, H] with N*V={width} as in w_uv, got {w_o.shape}"
        )
    if not isinstance(w_uv, QArray) and attention.dtype != w_uv.dtype:
        # Without the barrier XLA may skip this rounding.
        attention = jax.lax.optimization_barrier(attention.astype(w_uv.dtype))
    group = _activation_group(activation_group, w_uv=w_uv, w_o=w_o)
    operands = (attention, w_uv, w_o)
    return apply(_POST_PROJECTION, *operands, implementation=implementation, activation_group=group)


def _product_arguments(
    x: Array | QArray, w: Weight, group: int | None, out_dtype: DTypeLike | None
) -> tuple[Array | QArray, dict[str, Any]]:
    if isinstance(x, QArray) and not (x.kind == "int8" and is_integer(w)):
        x = dequantize(x)
    if isinstance(x, QArray):
        if group not in (None, x.group_size):
            raise ValueError(f"activation_group={group!r}, but x has group_size={x.group_size}")
        group = x.group_size
    if out_dtype is None:
        out_dtype = jnp.float32 if isinstance(x, QArray) else x.dtype
    return x, {
        "activation_group": _activation_group(group, w=w),
        "out_dtype": checks.float_dtype("out_dtype", out_dtype),
    }


def _activation_group(group: int | None, **weights: Any) -> int | None:
    group = checks.optional_positive("activation_group", group)
    integer_weights = {name: base_of(w) for name, w in weights.items() if is_integer(base_of(w))}
    for name, w in integer_weights.items():
        terms = min(filter(None, (w.shape[-2], w.group_size, group)))
        if terms > _MAX_EXACT_TERMS:
            raise ValueError(
                f"{name} of shape {w.shape} needs a sum of {terms} terms, and over "
                f"{_MAX_EXACT_TERMS} can overflow int32; quantize it in groups"
            )
    return group if integer_weights else None


def _product_result(x: Any, w: Any, *_: Any, out_dtype: DTypeLike, **options: Any) -> Any:
    return jax.ShapeDtypeStruct((x.shape[0], w.shape[-1]), out_dtype)


def _last_product_result(x: Any, *operands: Any, **options: Any) -> Any:
    return _product_result(x, operands[-1], out_dtype=x.dtype)


def _matmul_pull_back(run: Any, operands: Any, y: Any, dy: Any, **_: Any) -> Any:
    return product_pull_back(_MATMUL if len(operands) == 2 else _GROUPED_MATMUL, run, operands, dy)


def _post_pull_back(
    run: Any, operands: Any, y: Any, dy: Any, *, activation_group: int | None, **_: Any
) -> Any:
    return post_projection_pull_back(_MATMUL, run, operands, dy, activation_group)


_MATMUL = Op(
    "matmul",
    _product_result,
    reference.matmul,
    xla.matmul,
    pull_back=_matmul_pull_back,
    row_operands=1,
    axes="T I, I O -> T O",
)
_GROUPED_MATMUL = Op(
    "grouped_matmul",
    _product_result,
    reference.grouped_matmul,
    xla.grouped_matmul,
    pull_back=_matmul_pull_back,
)
_MOE_FFN = Op(
    "moe_ffn",
    _last_product_result,
    reference.moe_ffn,
    xla.moe_ffn,
    pull_back=moe_ffn_pull_back,
    keeping=MOE_FFN_KEEPING,
    row_operands=3,
    axes="T, T, T, E _ F, E _ F, E F _ -> T",
)
_POST_PROJECTION = Op(
    "post_projection",
    _last_product_result,
    reference.post_projection,
    xla.post_projection,
    pull_back=_post_pull_back,
    row_operands=1,
)

"""How `load` quantizes weights: with bfloat16 scales, which for int4 are fitted to the values.

native/src/simd/weight_quantizer.h gives the same bits. So every sum here is one of integers, whose
order does not matter, and barriers keep XLA from rewriting the divisions.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.quant.layouts import Format, Kind
from moe_jax.quant.qarray import QArray, encode
from moe_jax.quant.quantizer import is_usable, join_groups, largest_magnitude, split_groups

QUANTIZATIONS = ("int8", "int4")
# Activations share the weights' groups, and larger ones lose more to their outliers.
DEFAULT_GROUP = 32

_CODE_RANGES = {"int8": (-127, 127), "int4": (-8, 7)}
# Where int4's candidates put a group's extreme value: at -7.125, -7.875, -8.25 and -8.75. On
# Granite's experts these four remove 95% of the error that thirty candidates do.
_EXTREME_EIGHTHS = (57, 63, 66, 70)
_FIXED_BITS = 11  # The search sees values as integers, with the extreme at -2^11.


def check_quantize(quantize: str | None) -> None:
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise ValueError(f"quantize must be None or one of {QUANTIZATIONS}, got {quantize!r}")


def weight_format(quantize: str, group: int | None, *, axis: int, is_experts: bool) -> Format:
    """What `quantize=` makes of a matrix. Only routed experts become int4."""
    return Format("int4" if quantize == "int4" and is_experts else "int8", axis, group, "bfloat16")


@functools.partial(jax.jit, static_argnums=1)
def quantize_weights(x: Array, format: Format) -> QArray:
    """`x` in int8 or int4. Zeros, NaN and Inf are treated as `quantize` treats them."""
    groups = split_groups(x.astype(jnp.float32), format)
    scales = choose_scales(groups, format.kind, format.axis)
    codes = join_groups(
        nearest_codes(groups, scales, format.kind), format.axis, x.shape[format.axis]
    )
    return encode(codes, scales.squeeze(format.axis), format)


def choose_scales(groups: Float[Array, "..."], kind: Kind, axis: int) -> Float[Array, "..."]:
    """A scale for the values along `axis`, which is kept. It is a bfloat16, held in float32."""
    amax = largest_magnitude(groups, axis)
    scales = _fitted_int4_scales(groups, amax, axis) if kind == "int4" else amax * (1 / 127)
    return jnp.where(
        is_usable(amax), round_scales(scales), jnp.where(jnp.isfinite(amax), 0, jnp.nan)
    )


def round_scales(scales: Float[Array, "..."]) -> Float[Array, "..."]:
    """To bfloat16's precision. XLA may skip a cast there and back, but not this."""
    return lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)


def nearest_codes(x: Float[Array, "..."], scales: Float[Array, "..."], kind: Kind) -> Array:
    """int8 codes for `x`, against which `scales` broadcast. A scale of 0 or NaN gives zeros."""
    scaled = jnp.where(jnp.abs(scales) > 0, x * lax.optimization_barrier(1 / scales), 0)
    return jnp.rint(scaled.clip(*_CODE_RANGES[kind])).astype(jnp.int8)


def _fitted_int4_scales(groups: Array, amax: Array, axis: int) -> Array:
    """Rounds each group in several ways, and takes the least-squares scale of the best."""
    extreme = jnp.where(groups.min(axis, keepdims=True) == -amax, -amax, amax)
    unit = -(2.0**_FIXED_BITS)
    fixed = jnp.rint(groups * lax.optimization_barrier(unit / extreme)).astype(jnp.int32)
    shift = _FIXED_BITS + 3
    best_fit = best_step = jnp.zeros_like(amax)
    for eighths in _EXTREME_EIGHTHS:
        codes = ((fixed * eighths + (1 << shift - 1)) >> shift).clip(*_CODE_RANGES["int4"])
        products, squares = (
            (codes * other).sum(axis, keepdims=True).astype(jnp.float32) for other in (fixed, codes)
        )
        step = lax.optimization_barrier(products / squares)
        fit = step * products  # The squared error is a constant less this.
        best_step, best_fit = jnp.where(fit > best_fit, step, best_step), jnp.maximum(fit, best_fit)
    return extreme * lax.optimization_barrier(best_step / unit)

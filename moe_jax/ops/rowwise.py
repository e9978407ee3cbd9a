"""The layers' norm and rotation. They are ops so that a kernel can fix the order of their sums,
which XLA chooses by the number of rows. They are private, and trust their arguments.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax import reference
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op


def rms_norm(
    x: Float[Array, "... H"],
    scale: Float[Array, " H"],
    *,
    eps: float,
    out_dtype: DTypeLike,
    implementation: Implementation = None,
) -> Float[Array, "... H"]:
    """Normalizes in float32, and rounds once."""
    options: dict[str, Any] = {"eps": float(eps), "out_dtype": jnp.dtype(out_dtype)}
    y = apply(_RMS_NORM, _rows(x, 1), scale, implementation=implementation, **options)
    return y.reshape(x.shape)


def rotate(
    x: Float[Array, "*T N D"],
    turns: Float[Array, "*T 2 pairs"],
    *,
    interleaved: bool,
    implementation: Implementation = None,
) -> Float[Array, "*T N D"]:
    """Turns the first pairs of each head's features by a token's float32 cosines and sines.

    A pair is two adjacent features if `interleaved`, or else one from each half of those turned.
    """
    operands = _rows(x, 2), _rows(jnp.broadcast_to(turns, x.shape[:-2] + turns.shape[-2:]), 2)
    y = apply(_ROTATE, *operands, implementation=implementation, interleaved=interleaved)
    return y.reshape(x.shape)


def _rows(x: Array, row_axes: int) -> Array:
    return x.reshape(math.prod(x.shape[:-row_axes]), *x.shape[-row_axes:])


def _op(plain: Callable[..., Array], row_operands: int, axes: str) -> Op:
    """XLA fuses the plain version well."""

    def results(x: Any, *_: Any, out_dtype: DTypeLike | None = None, **options: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype if out_dtype is None else out_dtype)

    def xla(*operands: Array, target: Any, **options: Any) -> Array:
        return plain(*operands, **options)

    return Op(plain.__name__, results, plain, xla, row_operands=row_operands, axes=axes)


_RMS_NORM = _op(reference.rms_norm, 1, "T, _ -> T")
_ROTATE = _op(reference.rotate, 2, "T N, T -> T N")

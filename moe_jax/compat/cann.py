"""CANN's NZ layout, which cuts a matrix into strips 32 bytes wide."""

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Shaped

from moe_jax.ops import checks

_STRIP_BITS = 256


def to_nz(a: ArrayLike) -> Shaped[Array, "... cols/c rows c"]:
    """From `[..., rows, cols]` to `[..., cols / c, rows, c]`, where c values fill 32 bytes."""
    a, width = _with_strip_width(a)
    if a.ndim < 2 or a.shape[-1] % width:
        raise ValueError(
            f"an array of {a.dtype} must have shape [..., rows, cols] with cols a multiple of "
            f"{width}, got {a.shape}"
        )
    return a.reshape(*a.shape[:-1], a.shape[-1] // width, width).swapaxes(-2, -3)


def from_nz(a: ArrayLike) -> Shaped[Array, "... rows cols"]:
    """The inverse of `to_nz`."""
    a, width = _with_strip_width(a)
    if a.ndim < 3 or a.shape[-1] != width:
        raise ValueError(
            f"an NZ array of {a.dtype} must have shape [..., strips, rows, {width}], got {a.shape}"
        )
    return jax.lax.collapse(a.swapaxes(-2, -3), a.ndim - 2)


def _with_strip_width(a: ArrayLike) -> tuple[Array, int]:
    array = checks.array("a", a)
    return array, _STRIP_BITS // jax.dtypes.itemsize_bits(array.dtype)

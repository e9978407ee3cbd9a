"""Grouped weights for XLA's products on a GPU: the plain bytes, with the scales in another shape.

The axis of the groups is split into its factors of two, as in `[2, 2, 7, out]` for 28 groups. XLA
may cut a product's depth into 2^k parts. It then dequantizes inside the product only if the cut
falls between axes of the scales, and it does not look through a reshape of them.
"""

from jax import lax
from jaxtyping import Array

from moe_jax.quant.layouts import Format, plain

padded_shape = plain.padded_shape


def suits(format: Format, inputs: int) -> bool:
    """Whether there are several groups, all full, and no byte of int4 lies in two of them."""
    size = format.group_size
    return size is not None and size < inputs and inputs % size == 0 and size % 2 == 0


def encode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    *leading, groups, outputs = scales.shape
    factors: list[int] = []
    while groups > 2 and groups % 2 == 0:
        factors, groups = [*factors, 2], groups // 2
    return plain.encode(codes, scales.reshape(*leading, *factors, groups, outputs), format)


def decode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    return plain.decode(codes, _plain_scales(codes, scales), format)


def columns(codes: Array, scales: Array, format: Format, indices: Array) -> tuple[Array, Array]:
    return plain.columns(codes, _plain_scales(codes, scales), format, indices)


def _plain_scales(codes: Array, scales: Array) -> Array:
    return lax.collapse(scales, codes.ndim - 2, scales.ndim - 1)

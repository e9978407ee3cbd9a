"""The plain layout, padded with zeros to whole TPU registers.

XLA stores an array whose last two sizes are awkward with its axes in another order. A kernel needs
them in order, so without the padding every call would first transpose the whole weight.
"""

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.quant.layouts import Format, plain

LANES = 128
SUBLANES = 8

decode = plain.decode
padded_shape = plain.padded_shape


def encode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    scale_rows = SUBLANES if scales.shape[-2] > 1 else 1
    return plain.encode(_pad(codes, LANES), _pad(scales, scale_rows), format)


def _pad(x: Array, row_multiple: int) -> Array:
    *leading, rows, columns = x.shape
    widths = [(0, 0)] * len(leading) + [(0, -rows % row_multiple), (0, -columns % LANES)]
    return jnp.pad(x, widths)

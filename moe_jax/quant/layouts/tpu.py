"""The plain layout, padded with zeros to whole TPU registers.

XLA stores an array whose last two sizes are awkward with its axes in another order. A kernel needs
them in order, so without the padding every call would first transpose the whole weight.
"""

from jaxtyping import Array

from moe_jax.quant.layouts import Format, plain, round_up

LANES = 128
SUBLANES = 8

decode = plain.decode
columns = plain.columns
padded_shape = plain.padded_shape


def encode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    scale_rows = SUBLANES if scales.shape[-2] > 1 else 1
    scales = round_up(scales, scale_rows, LANES)
    return plain.encode(round_up(codes, LANES, LANES), scales, format)

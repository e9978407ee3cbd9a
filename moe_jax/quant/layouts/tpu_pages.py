"""An int8 cache `[P, S, L]` on a TPU: plain codes, and each page's scales padded to whole lanes.

XLA then stores a page's scales as rows of 128. With fewer it would put the pages along the lanes,
and transpose all the scales for the kernel in every step.
"""

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.quant.layouts import Format, plain, round_up
from moe_jax.quant.layouts.tpu import LANES

decode = plain.decode
padded_shape = plain.padded_shape


def encode(codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
    return plain.encode(codes, round_up(scales, LANES, 1), format)


def in_rows(scales: Array, slots: Array, page_size: int) -> tuple[Array, Array]:
    """Stored scales as pages of 128, which XLA writes in place, and a cache's slots among them."""
    pages, offsets = divmod(slots, page_size)
    is_slot = (pages >= 0) & (pages < len(scales))
    return scales.reshape(-1, LANES, 1), jnp.where(is_slot, pages * scales.shape[1] + offsets, -1)

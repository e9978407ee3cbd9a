"""Binds the Mosaic GPU kernels for Hopper to the ops."""

import functools

from moe_jax.ops.backends import pallas_kernel, pallas_unavailable
from moe_jax.quant import QArray

unavailable = pallas_unavailable
kernel = functools.partial(pallas_kernel, __name__)


def preferred_layout(w: QArray) -> str:
    return "hopper"

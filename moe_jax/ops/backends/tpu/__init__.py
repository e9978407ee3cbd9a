"""Binds the Mosaic TPU kernels to the ops."""

import functools

from moe_jax.ops.backends import pallas_kernel, pallas_unavailable
from moe_jax.quant import QArray
from moe_jax.quant.layouts.tpu import LANES, SUBLANES

unavailable = pallas_unavailable
kernel = functools.partial(pallas_kernel, __name__)


def preferred_layout(w: QArray) -> str:
    depth, columns = w.shape[-2:]
    groups = -(-depth // (w.group_size or depth))
    awkward = depth % LANES or columns % LANES or (groups > 1 and groups % SUBLANES)
    return "tpu" if awkward and min(depth, columns) >= LANES else "plain"

"""Repacking weights for a device."""

from typing import TypeVar, cast

import jax

from moe_jax.native import host_memory
from moe_jax.ops import backends
from moe_jax.ops.target import Target
from moe_jax.quant import QArray, to_layout

W = TypeVar("W", bound=jax.Array | QArray)


def pack(w: W, *, device_kind: str | None = None) -> W:
    """Returns the same weights in the layout that a device multiplies fastest.

    Do it once, ahead of use. Every implementation accepts every layout, but may have to convert
    another device's on each call. Leading axes are kept, and float arrays come back as they are.

    Args:
        w: weights `[..., in, out]`; if a QArray, quantized along `in`.
        device_kind: as in `jax.Device.device_kind`; by default that of the device `w` is on.
    """
    if not hasattr(w, "shape") or len(w.shape) < 2:
        raise ValueError(f"w must have shape [..., in, out], got {getattr(w, 'shape', w)}")
    if not isinstance(w, QArray):
        return w
    if w.axis != -2:
        raise ValueError(f"w must be quantized along its input axis, -2, got axis {w.axis}")
    leaves = jax.tree.leaves(w)
    target = Target.expected_for(leaves) if device_kind is None else Target.of_kind(device_kind)
    layout = "plain"
    if target.backend and not (backend := backends.load(target.backend)).unavailable():
        layout = backend.preferred_layout(w)
    packed = to_layout(w, layout)
    if layout == "cpu" and w.layout != layout:
        packed = jax.tree.map(host_memory.in_huge_pages, packed)
    return cast(W, packed)

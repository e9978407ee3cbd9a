"""Repacking weights for a device."""

import fnmatch
from collections.abc import Iterable
from typing import TypeVar, cast

import jax

from moe_jax.native import host_memory
from moe_jax.ops import backends
from moe_jax.ops.core import forms, tuning
from moe_jax.ops.core.call import Implementation, check_implementation
from moe_jax.ops.core.target import Target
from moe_jax.quant import QArray, to_layout
from moe_jax.quant.layouts import xla_gpu

W = TypeVar("W", bound=jax.Array | QArray)

_PRODUCTS = ("matmul", "grouped_matmul", "moe_ffn", "post_projection")


def pack(w: W, *, device_kind: str | None = None, implementation: Implementation = None) -> W:
    """Returns the same weights in the layout that a device multiplies fastest.

    Do it once, ahead of use. Every implementation accepts every layout, but may have to convert
    another's on each call. Leading axes are kept, and float arrays come back as they are.

    Args:
        w: weights `[..., in, out]`; if a QArray, quantized along `in`.
        device_kind: as in `jax.Device.device_kind`; by default that of the device `w` is on.
        implementation: the one that will multiply them. With None, a GPU or a TPU gets its
            kernels' layout only if the tuning table gives such weights to a kernel.
    """
    check_implementation(implementation)
    if not hasattr(w, "shape") or len(w.shape) < 2:
        raise ValueError(f"w must have shape [..., in, out], got {getattr(w, 'shape', w)}")
    if not isinstance(w, QArray):
        return w
    if w.axis != -2:
        raise ValueError(f"w must be quantized along its input axis, -2, got axis {w.axis}")
    leaves = jax.tree.leaves(w)
    target = Target.expected_for(leaves) if device_kind is None else Target.of_kind(device_kind)
    layout = _layout(w, target, implementation)
    packed = to_layout(w, layout)
    if layout == "cpu" and w.layout != layout:
        packed = jax.tree.map(host_memory.in_huge_pages, packed)
    return cast(W, packed)


def xla_layout(w: QArray, target: Target) -> str:
    is_for_gpu = target.platform == "cuda" and xla_gpu.suits(w.format, w.shape[-2])
    return "xla_gpu" if is_for_gpu else "plain"


def _layout(w: QArray, target: Target, implementation: Implementation) -> str:
    if target.backend is None or (backend := backends.load(target.backend)).unavailable():
        return xla_layout(w, target)
    kernels = backends.implementation_of(target.backend)
    if implementation is None and kernels == "pallas":
        entries = tuning.snapshot().in_force(target.device_kind)
        is_for_kernels = has_kernel(forms.type_of(w), entries)
    else:
        is_for_kernels = implementation in (None, kernels)
    return backend.preferred_layout(w) if is_for_kernels else xla_layout(w, target)


def has_kernel(weight_type: str, entries: Iterable[tuning.Entry]) -> bool:
    """Whether any of these entries gives weights of this type to a Pallas kernel."""
    return any(
        entry.implementation == "pallas"
        and fnmatch.filter(_PRODUCTS, entry.op)
        and (tuning.is_pattern(entry.form) or weight_type in entry.form.split(", "))
        for entry in entries
    )

"""NumPy arrays that JAX's CPU back end adopts without a copy."""

import contextlib
import math
import mmap
import sys

import jax
import numpy as np

_ALIGNMENT = 64  # XLA copies an array that starts anywhere else.
_HUGE_PAGE = 2 << 20


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On Linux a large array lies in huge pages, which take far fewer faults and TLB entries."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or size < _HUGE_PAGE:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    # Leaving out the last, partial page wastes no memory. A kernel may lack huge pages.
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return np.ndarray(shape, dtype, memory, start)


def in_huge_pages(array: jax.Array) -> jax.Array:
    """A copy of a large array on one CPU device, made by `empty`. Any other comes back as it is."""
    if isinstance(array, jax.core.Tracer) or sys.platform != "linux" or array.nbytes < _HUGE_PAGE:
        return array
    device, *others = array.devices()
    if others or device.platform != "cpu" or not array.is_fully_addressable:
        return array
    memory = empty(array.shape, array.dtype)
    memory[...] = array
    with jax.default_device(device):
        return jax.device_put(memory, array.sharding if array.committed else None)

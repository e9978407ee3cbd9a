"""Bookkeeping over short integer arrays, in as few launches as possible."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int32

# Comparing all pairs is one small kernel; a scan or a search is several dependent ones.
_MOST_PAIRS = 1 << 22


def running_total(counts: Int32[Array, " n"]) -> Int32[Array, " n"]:
    if counts.size**2 > _MOST_PAIRS:
        return jnp.cumsum(counts)
    index = jnp.arange(counts.size)
    return jnp.sum(jnp.where(index <= index[:, None], counts, 0), axis=1, dtype=jnp.int32)


def count_at_most(ascending: Int32[Array, " n"], bounds: Int32[Array, " m"]) -> Int32[Array, " m"]:
    few = ascending.size * bounds.size <= 16 * _MOST_PAIRS
    method = "compare_all" if few else "scan_unrolled"
    return jnp.searchsorted(ascending, bounds, side="right", method=method).astype(jnp.int32)


def search(ascending: Any, bound: Int32[Array, ""]) -> Int32[Array, ""]:
    """Inside a kernel: how many values are at most `bound`. A few cached loads save a launch."""
    size, count = ascending.shape[0], jnp.int32(0)
    for bit in reversed(range(size.bit_length())):
        more = jnp.minimum(count + (1 << bit), size)
        count = jnp.where(ascending[more - 1] <= bound, more, count)
    return count

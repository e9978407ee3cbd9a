"""Bookkeeping over short integer arrays, each written so that XLA makes it one launch."""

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

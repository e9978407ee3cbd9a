"""Writing rows into a paged cache in place."""

from jaxtyping import Array, Int

from moe_jax import reference
from moe_jax.ops.target import Target


def write_cache(cache: Array, rows: Array, slots: Int[Array, " T"], *, target: Target) -> Array:
    return reference.write_cache(cache, rows, slots)

"""Writing rows into a paged cache in place."""

from jaxtyping import Array, Int

from moe_jax.ops.core.target import Target


def write_cache(cache: Array, rows: Array, slots: Int[Array, " T"], *, target: Target) -> Array:
    # Flattening the pages would make XLA copy a cache that the TPU stores transposed.
    pages, offsets = divmod(slots, cache.shape[1])
    return cache.at[pages, offsets].set(rows, mode="drop", wrap_negative_indices=False)

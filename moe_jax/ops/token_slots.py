"""From the positions that each query asks for to the cache slots that it reads."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from moe_jax.ops.indexing import on_any_sharding
from moe_jax.ops.xla.bounded_loops import largest
from moe_jax.ops.xla.tiles import query_positions

_SKIPPED = np.uint32(2**32 - 1)


@on_any_sharding
def selected_slots(
    indices: Int[Array, "T K"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    q_lens: Int[Array, " B"] | None,
    *,
    pages: tuple[int, int],
    causal: bool,
) -> tuple[Int[Array, "T K"], Int[Array, " T"]]:
    """Where in the cache each query's tokens are, by ascending position, and how many it has.

    Positions are unsigned here. Negative ones then sort last, and a division is one instruction.
    """
    (num_pages, page_size), tokens = pages, len(indices)
    if block_table.size == 0 or indices.size == 0:
        return jnp.zeros((tokens, 0), jnp.int32), jnp.zeros(tokens, jnp.int32)
    kv_lens = kv_lens.clip(0, block_table.shape[1] * page_size)
    sequences, last = query_positions(tokens, kv_lens, q_lens)
    if not causal and q_lens is not None:
        is_query = jnp.arange(tokens) < q_lens.clip(0, tokens).sum()
        last = jnp.where(is_query, kv_lens[sequences] - 1, -1)
    ends = jnp.maximum(last + 1, 0).astype(jnp.uint32)[:, None]
    firsts = block_table.clip(0, num_pages - 1) * page_size

    def of_ascending(positions: Array) -> tuple[Array, Array]:
        entries, offsets = divmod(jnp.where(positions < ends, positions, 0), np.uint32(page_size))
        slots = firsts[sequences[:, None], entries] + offsets.astype(jnp.int32)
        return slots, (positions < ends).sum(axis=1, dtype=jnp.int32)

    def of_any(positions: Array) -> tuple[Array, Array]:
        positions = jnp.sort(positions, stable=False)
        is_repeat = jnp.pad(positions[:, :-1] == positions[:, 1:], [(0, 0), (1, 0)])
        return of_ascending(jnp.sort(jnp.where(is_repeat, _SKIPPED, positions), stable=False))

    positions = indices.astype(jnp.uint32)
    is_misplaced = (positions[:, 1:] < ends) & (positions[:, 1:] <= positions[:, :-1])
    return lax.cond(largest(is_misplaced.any()), of_any, of_ascending, positions)

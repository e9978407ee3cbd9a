"""Lays whole sequences out in pages, so that NSA's plain call can use the paged ops."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import unless_pallas
from moe_jax.nn.causal import tokens_at
from moe_jax.ops.core.call import Implementation
from moe_jax.ops.xla.tiles import query_positions

# The accelerators' kernels read keys in pieces of this many.
_PAGE_SIZE = 64


def with_segments_joined(
    call: Callable[..., Any], layer: Any, x: Array, positions: Array, segment_ids: Array
) -> Any:
    """Makes the call on rows that are sorted by id, and puts its results back in order."""
    order = jnp.argsort(segment_ids, axis=1, stable=True)
    results = call(layer, *tokens_at((x, positions, segment_ids), order))
    return tokens_at(results, jnp.argsort(order, axis=1))


def segment_lens(
    segment_ids: Int[Array, "B T"], max_segments: int
) -> tuple[Int[Array, " S"], Bool[Array, " B"]]:
    """The lengths of each row's runs of equal ids, padded with zeros, and which rows fit."""
    runs = jnp.cumsum(segment_ids != jnp.roll(segment_ids, 1, axis=1), axis=1)
    runs -= runs[:, :1]
    count = min(max_segments, segment_ids.shape[1])
    lens = jax.vmap(lambda row: jnp.bincount(row, length=count))(runs.clip(max=count - 1))
    return lens.ravel().astype(jnp.int32), runs[:, -1] < count


def check_segment_count(segment_ids: Int[Array, "... T"], max_segments: int, joined: bool) -> None:
    """Refuses too many segments, if the ids are known while tracing."""
    if isinstance(segment_ids, jax.core.Tracer):
        return
    ids = np.sort(np.asarray(segment_ids)) if joined else np.asarray(segment_ids)
    count = 1 + np.count_nonzero(np.diff(ids), axis=-1).max(initial=0)
    if count > max_segments:
        raise ValueError(
            f"a row of segment_ids has {count} runs of equal ids, which is more than the layer's "
            f"max_segments={max_segments}"
        )


@dataclasses.dataclass(frozen=True)
class Pages:
    """Consecutive pages for each of the segments that are packed in an array."""

    table: Int[Array, "S W"]
    slots: Int[Array, " T"]
    count: int

    @classmethod
    def of(cls, lens: Int[Array, " S"], size: int, batch: int) -> "Pages":
        """For an array of `size` items, where each of `batch` rows has an equal share at most."""
        width = max(-(-(size // batch) // _PAGE_SIZE), 1)
        own_pages = -(-lens // _PAGE_SIZE)
        first_page = jnp.cumsum(own_pages) - own_pages
        segment, position = query_positions(size, lens, lens)
        slots = jnp.where(position >= 0, first_page[segment] * _PAGE_SIZE + position, -1)
        # Each segment after a row's first costs one more page at most.
        return cls(first_page[:, None] + jnp.arange(width), slots, batch * (width - 1) + len(lens))

    def holding(
        self,
        keys: Float[Array, "T G D"],
        values: Float[Array, "T G V"],
        implementation: Implementation,
    ) -> tuple[Float[Array, "P page G D"], Float[Array, "P page G V"], Int[Array, "S W"]]:
        """The caches and the table that an attention op takes."""

        def paged(items: Array) -> Array:
            empty = jnp.zeros((self.count, _PAGE_SIZE, *items.shape[1:]), items.dtype)
            return ops.write_cache(
                empty, items, self.slots, implementation=unless_pallas(implementation)
            )

        return paged(keys), paged(values), self.table

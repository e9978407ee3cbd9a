"""Schedules in which several experts each multiply a tile of rows, as one batched product.

They are for accelerators, where a loop whose length depends on data makes the host wait in every
iteration, and for calls that XLA partitions.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.ops.adapters import Products
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.accelerator_product import MOST_COPIED, is_read_in_place
from moe_jax.ops.xla.arithmetic import contract, narrowed
from moe_jax.ops.xla.batch import RowBatch, Slots, Terms, Visit, add
from moe_jax.ops.xla.permute import take_rows
from moe_jax.ops.xla.product import product, transposed_product
from moe_jax.quant import QArray, base_of


def without_loops(visit: Visit, slots: Slots, stacks: Sequence[Any], target: Target) -> Terms:
    """For the forward pass of few tokens. It never reads more than the whole stack once.

    While there are no more slots than experts, each slot reads its own expert. Beyond that most
    experts are chosen, and every expert multiplies every token.
    """
    count, experts = slots.experts.size, slots.num_experts
    expected = count * target.hints.occupancy
    usual = min(count, math.ceil(expected + 2 * math.sqrt(expected)))
    every_pair = functools.partial(_every_pair, visit, slots, stacks)
    if target.is_sharded or usual > experts:
        return every_pair(target)
    if usual == count:
        own = jnp.arange(count, dtype=jnp.int32)
        places = jnp.where(slots.experts < 0, -1, own.reshape(slots.experts.shape))
        return visit(_one_row_each(own, places, slots.experts, target))

    # Most slots are for other devices, and the number of the rest picks a branch.
    def first_slots(size: int) -> Terms:
        own = slots.at(jnp.arange(size, dtype=jnp.int32))
        return visit(_one_row_each(own, slots.positions, slots.experts.ravel()[own], target))

    sizes = sorted({usual, min(count, experts)})
    branches = [functools.partial(first_slots, size) for size in sizes]
    if count > experts:
        branches.append(functools.partial(every_pair, target.with_copied_weights()))
    return lax.switch((slots.ends[-1] > jnp.array(sizes)).sum(dtype=jnp.int32), branches)


def _one_row_each(own: Array, places: Array, ids: Array, target: Target) -> RowBatch:
    owners = jnp.where(ids < 0, ids.max(), ids).ravel()  # Skipped slots read nothing new.
    return RowBatch(own, places, _ExpertTiles(len(owners), owners, target).products)


def _every_pair(visit: Visit, slots: Slots, stacks: Sequence[Any], target: Target) -> Terms:
    (tokens, top_k), experts = slots.experts.shape, slots.num_experts
    own = jnp.arange(tokens, dtype=jnp.int32)
    is_in_place = all(is_read_in_place(w, tokens, target) for w in stacks)
    count = experts if is_in_place else _experts_at_once(stacks, target)

    def some_experts(first: Any) -> Terms:
        tile = slots.experts - first
        places = jnp.where((tile >= 0) & (tile < count), tile * tokens + own[:, None], -1)
        owners = None if count == experts else first + jnp.arange(count, dtype=jnp.int32)
        tiles = _ExpertTiles(count, owners, target)
        return visit(RowBatch(jnp.tile(own * top_k, count), places, tiles.products))

    total = some_experts(0)
    for first in range(count, experts, count):
        # Without the barrier XLA would dequantize all the experts at once.
        total, start = lax.optimization_barrier((total, jnp.int32(first)))
        total = add(total, some_experts(start))
    return total


def with_capacity(
    visit: Visit, slots: Slots, stacks: Sequence[Any], target: Target, is_forward: bool
) -> Terms:
    """Each expert's rows are cut into tiles of a fixed capacity, and most experts have one.

    All the first tiles are one batch, or a fixed number of batches if the weights must be
    dequantized. Only tiles that overflow need a loop of unknown length.
    """
    experts, size = slots.num_experts, _capacity(slots, target)
    own = slots.experts.clip(0)
    ranks, offsets = jnp.divmod(slots.positions - slots.starts[own], size)
    is_in_place = is_forward and all(is_read_in_place(w, size, target) for w in stacks)

    def tiles_of(owners: Array | None, tile_ranks: Any, tile_of_slot: Array) -> Terms:
        """An owner past the last expert has no rows, and a slot may be in none of the tiles."""
        starts, ends = (
            a if owners is None else a.at[owners].get(mode="fill", fill_value=0)
            for a in (slots.starts, slots.ends)
        )
        rows = (starts + tile_ranks * size)[:, None] + jnp.arange(size, dtype=jnp.int32)
        is_here = (slots.experts >= 0) & (tile_of_slot >= 0) & (tile_of_slot < len(rows))
        places = jnp.where(is_here, tile_of_slot * size + offsets, -1)
        tiles = _ExpertTiles(len(rows), owners, target, rows < ends[:, None])
        return visit(RowBatch(slots.at(rows.ravel()), places, tiles.products))

    def every_expert(rank: Any) -> Terms:
        return tiles_of(None, rank, jnp.where(ranks == rank, own, -1))

    def add_tiles(total: Terms, owners: Array, *which: Any) -> Terms:
        terms = tiles_of(owners, *which)
        sums = jax.tree.map(lambda t, part: t.at[owners].add(part), total[1], terms[1])
        return Terms(add(total.by_token, terms.by_token), sums)

    count = experts if is_in_place else _experts_at_once(stacks, target)

    def add_first_tiles(index: Array, total: Terms) -> Terms:
        owners = index * count + jnp.arange(count, dtype=jnp.int32)
        return add_tiles(total, owners, 0, jnp.where(ranks == 0, own - index * count, -1))

    if count == experts:
        total = every_expert(0)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: every_expert(0)))
        total = lax.fori_loop(0, -(-experts // count), add_first_tiles, zeros)
    if size >= slots.experts.size:
        return total

    extras = jnp.maximum(slots.ends - slots.starts - 1, 0) // size
    if target.is_sharded:  # Picking out some experts would make XLA gather the weights.
        return lax.fori_loop(0, extras.max(), lambda i, t: add(t, every_expert(i + 1)), total)
    extra_ends = jnp.cumsum(extras, dtype=jnp.int32)
    extra_starts = extra_ends - extras
    few = max(1, min(experts // 8, _most_copied(stacks)))

    def add_extra_tiles(index: Array, total: Terms) -> Terms:
        numbers = index * few + jnp.arange(few, dtype=jnp.int32)
        owners = (numbers[:, None] >= extra_ends).sum(1, jnp.int32)
        tile_of_slot = jnp.where(ranks > 0, extra_starts[own] + ranks - 1 - index * few, -1)
        tile_ranks = numbers - take_rows(extra_starts, owners) + 1
        return add_tiles(total, owners, tile_ranks, tile_of_slot)

    return lax.fori_loop(0, (extra_ends[-1] + few - 1) // few, add_extra_tiles, total)


def _capacity(slots: Slots, target: Target) -> int:
    mean = slots.experts.size * target.hints.occupancy / slots.num_experts
    # A product of few rows is bound by reading the weights, so room for busier experts is cheap.
    rows = max(1.25 * mean, min(4 * mean, mean + 96))
    multiple = 64 if rows > 64 else 16
    return min(math.ceil(rows / multiple) * multiple, len(slots.experts))


def _experts_at_once(stacks: Sequence[Any], target: Target) -> int:
    """If quantized weights have to be dequantized into memory."""
    experts = stacks[0].shape[0]
    if target.is_sharded or not any(isinstance(base_of(w), QArray) for w in stacks):
        return experts
    return math.ceil(experts / math.ceil(experts / _most_copied(stacks)))


def _most_copied(stacks: Sequence[Any]) -> int:
    return max(1, MOST_COPIED // math.prod(stacks[0].shape[1:]))


@dataclasses.dataclass(frozen=True)
class _ExpertTiles:
    """A batch's rows as `count` tiles of equal size, each for one expert."""

    count: int
    owners: Int[Array, " X"] | None  # None if tile i is expert i's.
    target: Target
    is_own: Bool[Array, "X C"] | None = None  # Which rows count for the weights' gradients.

    @property
    def products(self) -> Products:
        return Products(self._plain, self._transposed, self._outer)

    def _plain(self, x: Any, w: Any, dtype: Any) -> Array:
        target = self.target if self.owners is None else self.target.with_copied_weights()
        return self._map(functools.partial(product, target=target), x, w).astype(dtype)

    def _transposed(self, dy: Array, w: Any, dtype: Any) -> Array:
        multiply = functools.partial(transposed_product, dtype=dtype, target=self.target)
        return self._map(multiply, dy, w).astype(dtype)

    def _outer(self, x: Array, dy: Array, dtype: Any) -> Array:
        """In float32, since further tiles may be added."""
        assert self.is_own is not None
        left, right = (
            jnp.where(self.is_own[..., None], self._split(narrowed(a, dtype, self.target)), 0)
            for a in (x, dy)
        )
        return contract("xmi,xmo->xio", left, right, self.target)

    def _map(self, multiply: Any, x: Any, w: Any) -> Array:
        w = w if self.owners is None else take_rows(w, self.owners)
        return lax.collapse(jax.vmap(multiply)(jax.tree.map(self._split, x), w), 0, 2)

    def _split(self, rows: Array) -> Array:
        return rows.reshape(self.count, -1, *rows.shape[1:])

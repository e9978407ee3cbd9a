"""What the schedules of the experts' work have in common.

A slot is one choice of an expert by one token. A schedule lays the slots out as the rows of one or
more batches, and sums what a visitor makes of each. So `moe_ffn` is written once for all devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.ops.adapters import Products
from moe_jax.ops.xla.permute import by_slot, sort_slots, take_rows


class Slots(NamedTuple):
    """A call's slots, and their order when sorted by expert. XLA drops what a schedule ignores."""

    experts: Int[Array, "T K"]  # -1 for a skipped slot.
    order: Int[Array, " T*K"] | None  # The slot of each sorted row; None if they come sorted.
    positions: Int[Array, "T K"]  # The sorted row of each slot, or -1.
    starts: Int[Array, " E"]
    ends: Int[Array, " E"]

    @classmethod
    def of_routing(cls, experts: Int[Array, "T K"], num_experts: int) -> "Slots":
        order, sizes, positions = sort_slots(experts, num_experts)
        ends = jnp.cumsum(sizes, dtype=jnp.int32)
        valid = jnp.where(experts < num_experts, jnp.maximum(experts, -1), -1)
        return cls(valid, order, positions, ends - sizes, ends)

    @classmethod
    def of_groups(cls, sizes: Int[Array, " E"], num_rows: int) -> "Slots":
        """Each row is a token with one slot."""
        ends = jnp.minimum(jnp.cumsum(sizes.clip(0, num_rows), dtype=jnp.int32), num_rows)
        rows = jnp.arange(num_rows, dtype=jnp.int32)[:, None]
        experts = (rows >= ends).sum(1, jnp.int32, keepdims=True)
        experts, positions = (jnp.where(rows < ends[-1], a, -1) for a in (experts, rows))
        return cls(experts, None, positions, jnp.pad(ends[:-1], (1, 0)), ends)

    @property
    def num_experts(self) -> int:
        return len(self.ends)

    def at(self, rows: Int[Array, " R"]) -> Int[Array, " R"]:
        """The slots of these sorted rows."""
        return rows if self.order is None else take_rows(self.order, rows)


class RowBatch(NamedTuple):
    """Rows to multiply at once. One that no slot has as its place may hold anything."""

    slots: Int[Array, " R"] | None  # None if the rows are the tokens themselves.
    places: Int[Array, "T K"]  # Each slot's row, or -1 if it is not in this batch.
    products: Products  # Of rows `[R, ...]` and whole stacks. `plain` takes prepared rows.

    @classmethod
    def of_all(cls, slots: Slots, products: Products) -> "RowBatch":
        """Every slot, sorted by expert, for products that give zeros past the last group."""
        return cls(slots.order, slots.positions, products)

    def of_tokens(self, x: Any) -> Any:
        return x if self.slots is None else take_rows(x, self.slots // self.places.shape[1])

    def of_slots(self, x: Array) -> Array:
        rows = jax.lax.collapse(x, 0, 2)
        return rows if self.slots is None else take_rows(rows, self.slots)

    def by_slot(self, rows: Array) -> Array:
        """`[R, ...]` to `[T, K, ...]`, with zeros for the slots that are not in this batch."""
        return rows[:, None] if self.slots is None else by_slot(rows, self.places)


class Terms(NamedTuple):
    """A batch's part of the results, as two pytrees."""

    by_token: Any
    by_expert: Any = None  # Made by `products.outer`.


Visit = Callable[[RowBatch], Terms]


def add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)

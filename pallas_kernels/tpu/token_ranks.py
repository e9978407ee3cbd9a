"""Finds each query's best tokens, exactly and with no sort, among scores that stay in VMEM.

A score is kept as its rank: an integer of the same order. The search for the lowest rank that makes
the cut settles one bit in each pass. Matrix products then turn the marked tokens into positions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.tpu.common import LANES, SUBLANES, aligned, count_of, float_dot, iota, widen

SQUARE = LANES * LANES  # keys whose marks make one matrix
_UNSEEN = -(1 << 31)  # a rank below every score's
_INFINITY = 0x7F800000


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Row `r * queries + q` of `ref` has query q's ranks for the 128 keys from `128 * r` on.

    So several queries share each register and each pass, and a lone one still fills its registers.
    Values for each query are `[queries, 128]`, repeated across the lanes.
    """

    ref: Any
    queries: int  # 1, or a multiple of 8
    length: Array  # how many keys are scored

    def clear_end(self) -> None:
        """Must come first, since the passes read whole squares."""
        rows = LANES * self.queries
        last = aligned(count_of(self.length, SQUARE) - 1, rows)
        self.ref[last, :] = jnp.full((rows, LANES), _UNSEEN, jnp.int32)

    def store(
        self, index: Array, scores: Float32[Array, "queries keys"], starts: Array, stops: Array
    ) -> None:
        """For the `index`th keys of this number. A query sees those with start <= key < stop."""
        keys = scores.shape[1]
        rows = jnp.concatenate([scores[:, at : at + LANES] for at in range(0, keys, LANES)])
        bits = self._folded(lax.bitcast_convert_type(rows, jnp.int32))
        size = bits & ~_UNSEEN
        ranks = jnp.where(size > _INFINITY, _INFINITY, jnp.where(bits < 0, -size, size))
        key = self._keys(index * keys, ranks.shape)
        ranks = jnp.where((starts <= key) & (key < stops), ranks, _UNSEEN)
        self.ref[aligned(index, len(rows)), :] = ranks.reshape(rows.shape)

    def mark_best(self, top_k: int) -> None:
        """Leaves a 1 at the best keys of each query that sees at least `top_k`."""
        lowest = self._greatest(
            _UNSEEN, 32, lambda rank: self._count(lambda ranks, _: ranks >= rank) >= top_k
        )

        def is_best(last_tie: Array) -> Callable[[Array, Array], Array]:
            return lambda ranks, key: ranks >= jnp.where(key <= last_tie, lowest, lowest + 1)

        # A tie across the cut is rare. It takes a second search, for the last key that wins it.
        excess = self._count(lambda ranks, _: ranks >= lowest) - top_k
        has_ties = jnp.max(jnp.where(lowest > _UNSEEN, excess, 0)) > 0
        key_bits = (self.ref.shape[0] // self.queries * LANES).bit_length()
        last_tie = self._greatest(
            jnp.where(has_ties, 0, 1 << key_bits),
            jnp.where(has_ties, key_bits, 0),
            lambda key: self._count(is_best(key)) <= top_k,
        )

        @pl.loop(0, count_of(self.length, self._slab_keys))
        def _(slab: Array) -> None:
            rows, ranks, key = self._slab(slab)
            self.ref[rows, :] = jnp.where(is_best(last_tie)(ranks, key), 1, 0).reshape(-1, LANES)

    def marked_keys(self, query: Any, count: int) -> Int32[Array, "1 count"]:
        """The first of them, ascending.

        Key n lies in the last row that has at most n marks before it. The product with a matrix of
        such comparisons adds up the steps from row to row, which gives that row's running counts.
        """
        row, lane = iota((LANES, LANES), 0), iota((LANES, LANES), 1)
        wanted = iota((1, count), 1).astype(jnp.float32)

        def add_square(square: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            running, rows_reached, total, earlier = carry
            rows = pl.ds(square * LANES * self.queries + query, LANES, self.queries)
            marks = jnp.where(self.ref[rows, :] > 0, 1.0, 0.0)
            rolled = pltpu.roll(marks, 1, 0)
            above = jnp.where(row == 0, earlier, rolled)
            # Steps and a row's counts are at most 128, so bfloat16 holds them.
            steps = _dot(_ones(lane <= row), marks, transpose_rhs=True)
            steps += _dot(_ones(lane > row), above, transpose_rhs=True)
            counts = _dot(marks, jnp.ones_like(marks))
            before = total + _dot(_ones(lane < row), counts)
            is_reached = _ones(widen(before, count) <= wanted)
            return (
                running + _dot(steps, is_reached),
                rows_reached + jnp.sum(is_reached.reshape(-1, SUBLANES, count), axis=0),
                total + jnp.sum(counts, axis=0, keepdims=True),
                rolled,
            )

        shapes = (LANES, count), (SUBLANES, count), (1, LANES), (LANES, LANES)
        zeros = tuple(jnp.zeros(shape, jnp.float32) for shape in shapes)
        running, rows_reached, *_ = lax.fori_loop(
            0, count_of(self.length, SQUARE), add_square, zeros
        )
        rows, lanes = (
            jnp.sum(x, axis=0, keepdims=True).astype(jnp.int32)
            for x in (rows_reached, _ones(running <= wanted))
        )
        return (rows - 1) * LANES + lanes

    def _greatest(self, zero: Any, bits: Any, holds: Callable[[Array], Array]) -> Array:
        """Each query's greatest value for which `holds`, of this many bits from `zero` on."""

        def settle(i: Array, value: Array) -> Array:
            raised = value ^ (jnp.int32(1) << (bits - 1 - i))
            return jnp.where(holds(raised), raised, value)

        return lax.fori_loop(0, bits, settle, jnp.full((self.queries, LANES), zero, jnp.int32))

    def _count(self, test: Callable[[Array, Array], Array]) -> Float32[Array, "queries 128"]:
        """How many of each query's ranks, with their keys, pass."""

        def add(slab: Array, counts: Array) -> Array:
            return counts + jnp.sum(_ones(test(*self._slab(slab)[1:])), axis=0)

        counts = jnp.zeros((max(self.queries, SUBLANES), LANES), jnp.float32)
        counts = lax.fori_loop(0, count_of(self.length, self._slab_keys), add, counts)
        if self.queries == 1:
            counts = jnp.sum(counts, axis=0, keepdims=True)
        return jnp.broadcast_to(jnp.sum(counts, axis=1, keepdims=True), counts.shape)

    @property
    def _slab_keys(self) -> int:
        """Enough registers for one turn of a loop."""
        return SQUARE if self.queries == 1 else SQUARE // 4

    def _slab(self, index: Array) -> tuple[Any, Array, Array]:
        """Its rows, ranks and keys."""
        rows = aligned(index, self._slab_keys // LANES * self.queries)
        ranks = self._folded(self.ref[rows, :])
        return rows, ranks, self._keys(index * self._slab_keys, ranks.shape)

    def _folded(self, rows: Array) -> Array:
        """In a shape to which a value for each query broadcasts."""
        return rows.reshape(-1, max(self.queries, SUBLANES), LANES)

    def _keys(self, first: Array, shape: tuple[int, ...]) -> Array:
        row = iota(shape, 0) * SUBLANES + iota(shape, 1) if self.queries == 1 else iota(shape, 0)
        return first + row * LANES + iota(shape, 2)


def _ones(where: Bool[Array, "..."]) -> Float32[Array, "..."]:
    return jnp.where(where, 1.0, 0.0)


def _dot(lhs: Array, rhs: Array, *, transpose_rhs: bool = False) -> Array:
    lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
    return float_dot(lhs, rhs, transpose_rhs=transpose_rhs)

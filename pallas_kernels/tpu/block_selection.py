"""NSA's choice of blocks, from logits that the compressed attention left in VMEM.

So the compressed keys are read once, and no score reaches HBM. Entries and blocks lie along the
lanes, and each key head of each token is a row.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.tpu.attention_core import Rows
from pallas_kernels.tpu.common import LANES, SUBLANES, divide, float_dot, iota, round_up, widen
from pallas_kernels.tpu.softmax import Softmax, finite_shift

_MOST_STRIDES = 64  # in an entry or in a block


@dataclasses.dataclass(frozen=True)
class Selection:
    block: int
    stride: int
    select_block: int
    num_selected: int

    def refusal(self) -> str | None:
        if self.num_selected > LANES:
            return f"at most {LANES} blocks can be selected, got {self.num_selected}"
        if max(self.block, self.select_block) > _MOST_STRIDES * self.stride:
            return (
                f"block and select_block must be at most {_MOST_STRIDES} strides, got "
                f"{self.block} and {self.select_block} with stride={self.stride}"
            )
        return None

    def entries_in(self, tokens: Array) -> Array:
        return divide(jnp.maximum(tokens - self.block + self.stride, 0), self.stride)

    def most_tokens(self, entries: int) -> int:
        return entries * self.stride + self.block - 1


class Scratch(NamedTuple):
    logits: Any  # [heads, blocks of keys, rows, keys]
    shares: Any  # [heads, tokens, 128 + entries]: probabilities, summed over the query heads
    scores: Any  # [heads * tokens, blocks]

    @classmethod
    def of(cls, rule: Selection, rows: Rows, heads: int, entries: int, keys: int) -> "Scratch":
        tokens = round_up(rows.tokens, SUBLANES)
        blocks = round_up(pl.cdiv(rule.most_tokens(entries), rule.select_block), LANES)
        entries = round_up(entries, keys)
        shapes = (
            (heads, entries // keys, rows.count, keys),
            (heads, tokens, LANES + max(entries, blocks * rule.select_block // rule.stride)),
            (heads * tokens, blocks),
        )
        return cls(*(pltpu.VMEM(shape, jnp.float32) for shape in shapes))

    @property
    def nbytes(self) -> int:
        """With the temporaries of the search among the scores."""
        return 4 * sum(math.prod(a.shape) for a in (*self, self.scores, self.scores))

    def keep_logits(self, head: Array, position: Array, logits: Array) -> None:
        self.logits[head, divide(position, logits.shape[1])] = logits


def select(
    rule: Selection, rows: Rows, scratch: Scratch, softmax: Softmax, entries: Array, first: Array
) -> Int32[Array, "heads tokens 128"]:
    """The blocks, ascending and then -1, of a tile whose first token has the position `first`."""
    heads, tokens, _ = scratch.shares.shape
    _sum_probabilities(rows, scratch, softmax, entries)
    _score_blocks(rule, scratch)
    position = first + iota((heads, tokens, LANES), 1).reshape(-1, LANES)
    own = jnp.where(position < 0, -1, divide(jnp.maximum(position, 0), rule.select_block))
    return _top_blocks(scratch.scores[...], own, rule.num_selected).reshape(heads, tokens, LANES)


def _sum_probabilities(rows: Rows, scratch: Scratch, softmax: Softmax, entries: Array) -> None:
    heads, _, _, keys = scratch.logits.shape
    scratch.shares[...] = jnp.zeros(scratch.shares.shape, jnp.float32)

    @pl.loop(0, heads)
    def sum_head(head: Array) -> None:
        shift = widen(finite_shift(softmax.at(head).results()[1]), keys)

        @pl.loop(0, divide(entries + keys - 1, keys))
        def sum_block(block: Array) -> None:
            weights = jnp.exp(scratch.logits[head, block] - shift)
            weights = weights.reshape(rows.tokens, rows.per_token, keys)
            if rows.shared < rows.per_token:
                weights = jnp.where(iota(weights.shape, 1) < rows.shared, weights, 0)
            lanes = pl.ds(pl.multiple_of(LANES + block * keys, LANES), keys)
            scratch.shares[head, : rows.tokens, lanes] = jnp.sum(weights, axis=1)


def _score_blocks(rule: Selection, scratch: Scratch) -> None:
    """A product with the strides that each entry has in common with each of 128 blocks."""
    per_entry, per_block = rule.block // rule.stride, rule.select_block // rule.stride
    shape = (LANES + per_block * LANES, LANES)
    entry, start = iota(shape, 0) - LANES, iota(shape, 1) * per_block
    overlap = jnp.minimum(entry + per_entry, start + per_block) - jnp.maximum(entry, start)
    overlap = jnp.maximum(overlap, 0).astype(jnp.float32).astype(jnp.bfloat16)

    @pl.loop(0, scratch.scores.shape[1] // LANES)
    def _(chunk: Array) -> None:
        lanes = pl.ds(pl.multiple_of(chunk * per_block * LANES, LANES), shape[0])
        scores = _exact_dot(scratch.shares[:, :, lanes].reshape(-1, shape[0]), overlap)
        scores = jnp.where(scores == scores, scores, 0)
        scratch.scores[:, pl.ds(pl.multiple_of(chunk * LANES, LANES), LANES)] = scores


def _exact_dot(x: Float32[Array, "M K"], short: Array) -> Float32[Array, "M N"]:
    """In one pass over a bfloat16 matrix, with `x` as three bfloat16 terms."""
    terms = []
    for _ in range(3):
        leading_bits = lax.bitcast_convert_type(x, jnp.int32) & -(1 << 16)
        terms.append(lax.bitcast_convert_type(leading_bits, jnp.float32))
        x -= terms[-1]
    high, middle, low = jnp.split(float_dot(jnp.concatenate(terms).astype(short.dtype), short), 3)
    return high + (middle + low)


def _top_blocks(
    scores: Float32[Array, "R J"], own: Int32[Array, "R 128"], count: int
) -> Int32[Array, "R 128"]:
    """Repeated maximum and mask. Ids are float32, for which the lanes have a minimum."""
    block = iota(scores.shape, 1).astype(jnp.float32)
    last = widen(own.astype(jnp.float32), scores.shape[1])
    scores = jnp.where((block == 0) | (block >= last - 1), jnp.inf, scores)

    def take_best(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, chosen = carry
        is_best = (scores == jnp.max(scores, axis=1, keepdims=True)) & (scores >= 0)
        best = jnp.min(jnp.where(is_best, block, jnp.inf), axis=1, keepdims=True)
        before = jnp.where(iota(chosen.shape, 1) == 0, -1, pltpu.roll(chosen, 1, 1))
        in_order = jnp.minimum(chosen, jnp.maximum(best, before))
        return jnp.where(block == best, -1, scores), in_order

    start = jnp.where(block <= last, scores, -1), jnp.full(own.shape, jnp.inf, jnp.float32)
    _, chosen = lax.fori_loop(0, count, take_best, start)
    return jnp.where(chosen == jnp.inf, -1, chosen).astype(jnp.int32)

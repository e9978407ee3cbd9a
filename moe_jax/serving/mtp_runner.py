"""Runs the multi-token-prediction layer behind each step, with no wait for the host in between.

The layer's cache has the same pages as the model's. Its slot i depends on the model's state at
token i and on token i + 1, so two programs follow the step and any second pass:

- `_keep` writes the slots of the step's tokens, from the tokens that were really drawn. It attends
  to nothing, and is all that runs while guesses do not pay.
- `_guess` makes one guess for each request, and can run again on its own result. The slots of
  further guesses lie past the request's tokens, so a later `_keep` writes them anew.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from moe_jax.models.decoder import Cache, Decoder
from moe_jax.ops.core import tuning
from moe_jax.parallel.meshes import split_rows
from moe_jax.serving.drafter import Work
from moe_jax.serving.inputs import Shape
from moe_jax.serving.runner import WholeModelRunner, abstract, split_of
from moe_jax.serving.sampling import NUM_SETTINGS, sample
from moe_jax.serving.scheduler import Chunk
from moe_jax.serving.second_pass import DRAWN, Edits

_NO_GUESS = array("i", [0] * (1 + NUM_SETTINGS))


class _Sequences(NamedTuple):
    block_table: Int32[Array, "rows width"]
    limits: Int32[Array, " rows"]  # The longest that each may get in the layer's cache.
    settings: Int32[Array, "rows settings"]


class _Ends(NamedTuple):
    """What each sequence's next guess is made from."""

    next_tokens: Int32[Array, " rows"]
    hidden: Float[Array, "rows H"]
    kv_lens: Int32[Array, " rows"]


class MTPRunner(WholeModelRunner):
    """Its cache is a pair, the model's arrays and the layer's. A shape has three programs."""

    has_mtp = True

    def __init__(self, model: Decoder, page_size: int, quantize_cache: Literal["int8"] | None):
        model.require_mtp()
        super().__init__(model, page_size, quantize_cache)
        self._left: Any = None  # By the last step: its inputs and states.

    def launch(self, shape: Shape, lanes: Work) -> Array:
        packed, (pages, own) = self._pack(shape, lanes), self.cache
        tokens, logits, pages, hidden = self._programs[shape][0](self._weights, pages, packed)
        self.cache = pages, own
        self._drawn, self._left = (logits, tokens), (packed, hidden)
        return tokens

    def guess(self, shape: Shape, lanes: Work, depth: int) -> list[Array]:
        """Must follow every step. Each result has a token for each row of each lane, or -1."""
        (_, keep, guess), (pages, own), guesses = self._programs[shape], self.cache, []
        drawn, following = self._drawn[1], self._following(shape, lanes)
        _, own, (sequences, ends) = keep(self._weights, own, *self._left, drawn, following)
        for _ in range(depth):
            tokens, own, ends = guess(self._weights, own, sequences, ends)
            guesses.append(tokens)
        self.cache, self._left = (pages, own), None
        return guesses

    def _second_pass(self, shape: Shape, edits: Edits, counts: Any, scored: Any) -> Array:
        results = super()._second_pass(shape, edits, counts, scored)
        self._drawn = self._drawn[0], _first_column(results)
        return results

    def _following(self, shape: Shape, lanes: Work) -> Array | np.ndarray:
        return self._from_lanes(
            lambda chunks: _pack_following(shape, chunks, self.page_size), lanes
        )

    def _new_cache(self) -> Any:
        own, self._own_tree = jax.tree.flatten(self._empty_cache(mtp=True))
        return super()._new_cache(), own

    def _compile(self, shape: Shape) -> Any:
        tree, table, weights = self._signature
        padding: Work = [[]] * self.lanes
        pages, own = jax.tree.map(abstract, self.cache)
        step = self._compile_step(shape, pages, return_hidden=True)
        tokens, _, _, hidden = step.out_info
        inputs = (self._pack(shape, padding), hidden, tokens, self._following(shape, padding))
        keep = _jitted(_keep, tree, self._own_tree, table, shape=shape)
        keep = self._compiled(keep.lower(weights, own, *inputs))
        for other, (_, _, guess) in self._programs.items():
            if (other.rows, other.table_width) == (shape.rows, shape.table_width):
                return step, keep, guess
        guess = _jitted(_guess, tree, self._own_tree, table)
        return step, keep, self._compiled(guess.lower(weights, own, *keep.out_info[2]))


@jax.jit
def _first_column(results: Array) -> Array:
    return results[:, 0]


def _pack_following(shape: Shape, chunks: Sequence[Chunk], page_size: int) -> np.ndarray:
    """The token after each of the step's, or `DRAWN`; then each row's limit and settings."""
    following, rows = array("i"), array("i")
    for chunk in chunks:
        request, start, tokens, _ = chunk
        known = request.tokens[start + 1 : start + 1 + len(tokens)]
        following.fromlist(known + [DRAWN] * (len(tokens) - len(known)))
        # No draft goes past `max_slots`, and a guess lies two places after the slot that it writes.
        limit = min(len(request.pages) * page_size, request.max_slots - 2)
        rows.fromlist([limit if chunk.draws else 0, *request.settings])
    following.fromlist([0] * (shape.tokens - len(following)))
    return np.frombuffer(following + rows + _NO_GUESS * (shape.rows - len(chunks)), np.int32)


def _keep(
    model: Decoder,
    cache: Cache,
    packed: Array,
    hidden: Float[Array, "T H"],
    drawn: Int32[Array, " outputs"],
    packed_following: Array,
    *,
    shape: Shape,
) -> tuple[None, tuple[Cache, tuple[_Sequences, _Ends]]]:
    tokens, block_table, kv_lens, q_lens, draws, _ = shape.unpack(packed)
    known, rows = jnp.split(packed_following, [shape.tokens])
    rows = rows.reshape(shape.rows, -1)
    drawn = known.at[draws[:, 0]].set(drawn, mode="drop", wrap_negative_indices=False)
    following = jnp.where(known == DRAWN, drawn, known)
    # The compiler drops all that only the other results need.
    _, cache, _ = model.mtp_step(following, hidden, cache, block_table, kv_lens, q_lens=q_lens)
    if q_lens is not None:  # Each sequence goes on from its last token that was rightly drafted.
        index, ends = jnp.arange(shape.tokens), jnp.cumsum(q_lens)[:, None]
        is_wrong = (index >= ends - q_lens[:, None]) & (following != jnp.roll(tokens, -1))
        last = jnp.argmax(is_wrong | (index >= ends - 1), axis=1)
        following, hidden = following[last], hidden[last]
        kv_lens -= ends[:, 0] - 1 - last
    sequences = _Sequences(block_table, rows[:, 0], rows[:, 1:])
    return None, (cache, (sequences, _Ends(following, hidden, kv_lens.astype(jnp.int32))))


def _guess(
    model: Decoder, cache: Cache, sequences: _Sequences, ends: _Ends
) -> tuple[Array, tuple[Cache, _Ends]]:
    """It draws with the noise that the real draw will have, so like logits give the same token."""
    fits = (ends.kv_lens <= sequences.limits) & (sequences.limits > 0)
    logits, cache, hidden = model.mtp_step(
        ends.next_tokens,
        ends.hidden,
        cache,
        sequences.block_table,
        jnp.where(fits, ends.kv_lens, 0),
    )
    tokens = jnp.where(fits, sample(logits, sequences.settings, ends.kv_lens + 1), -1)
    return tokens, (cache, _Ends(tokens, hidden, ends.kv_lens + 1))


@functools.lru_cache(maxsize=64)
def _jitted(
    stage: Callable[..., Any],
    model_tree: Any,
    cache_tree: Any,
    table: tuning.Snapshot,
    **static: Any,
) -> Any:
    """`stage` in each lane. It returns what the host reads, the cache, and what stays beside it."""

    def in_lane(model: Decoder, cache: Cache, inputs: tuple[Any, ...]) -> Any:
        return stage(model, cache, *inputs, **static)

    def run(weights: list[Array], pages: list[Array], *inputs: Any) -> Any:
        model, cache = model_tree.unflatten(weights), cache_tree.unflatten(pages)
        if split := split_of(model):
            inputs = split_rows(inputs, split.mesh, split.mesh.axis_names)
            result, (cache, rest) = split.run_split_step(in_lane, model, cache, inputs)
        else:
            result, (cache, rest) = in_lane(model, cache, inputs)
        return result, jax.tree.leaves(cache), rest

    run.__name__ = f"mtp{stage.__name__}"  # As profiles show it.
    return jax.jit(run, donate_argnums=1)


def runner_for(
    model: Decoder, page_size: int, quantize_cache: Literal["int8"] | None, speculate: str | None
) -> WholeModelRunner:
    kind = MTPRunner if speculate == "mtp" else WholeModelRunner
    return kind(model, page_size, quantize_cache)

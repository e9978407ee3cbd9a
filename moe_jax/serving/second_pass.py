"""A small program after a step, for the requests that edit their logits or want log-probabilities.

The step draws from the model's own logits and leaves them on the device. This draws again from
edited ones, and scores tokens. A step in which no request needs either goes without it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from moe_jax.reference.sampling import NO_TOKEN
from moe_jax.serving.grammar import mask_words
from moe_jax.serving.options import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS
from moe_jax.serving.results import TokenLogprobs
from moe_jax.serving.sampling import NUM_SETTINGS, sample

if TYPE_CHECKING:  # Requests read this module's results.
    from moe_jax.serving.inputs import Shape
    from moe_jax.serving.scheduler import Chunk

NONE_ALLOWED = -2  # Drawn where the edits leave no token.
DRAWN = -1  # Stands for the token that is drawn, among those to score.
_LARGEST = np.finfo(np.float32).max


class Edits(NamedTuple):
    """A row for each draw from edited logits, or one such row."""

    draws: Any  # The index of the step's output (-1 if unused), the position, and the settings.
    strengths: Any  # Of the repetition, frequency and presence penalties, and the gap of min-p.
    biased_tokens: Any
    biases: Any
    banned: Any  # A bit for each token.

    @classmethod
    def unused(cls, rows: int, vocab_size: int) -> "Edits":
        biased = (rows, min(MAX_BIASED_TOKENS, vocab_size))
        return cls(
            np.full((rows, 2 + NUM_SETTINGS), -1, np.int32),
            np.zeros((rows, 4), np.float32),
            np.zeros(biased, np.int32),
            np.zeros(biased, np.float32),
            np.zeros((rows, mask_words(vocab_size)), np.uint32),
        )


class SecondPassInputs(NamedTuple):
    """One lane's. `second_pass` describes them."""

    edits: Edits
    counts: np.ndarray | None  # None if no request has a penalty.
    scored: np.ndarray

    @classmethod
    def of(cls, shape: "Shape", chunks: Sequence["Chunk"], vocab_size: int) -> "SecondPassInputs":
        edits, counts = Edits.unused(shape.most_draws, vocab_size), None
        scored = np.full((shape.outputs, 2), -1, np.int32)
        output = row = 0
        for chunk in chunks:
            request, first_row = chunk.request, row
            for following in range(chunk.outputs.start + 1, chunk.outputs.stop + 1):
                if following < request.prompt_length:
                    scored[output] = request.tokens[following], request.prompt_top or 0
                else:
                    scored[output] = DRAWN, -1 if request.top is None else request.top
                    if request.editor:
                        edits.draws[row] = output, following, *request.settings
                        row += 1
                output += 1
            if request.editor and row > first_row:
                request.editor.fill_edits(Edits(*(a[first_row:row] for a in edits)), chunk.draft)
                if request.editor.penalizes:
                    if counts is None:
                        counts = np.zeros((shape.most_draws, vocab_size), np.int32)
                    request.editor.fill_counts(counts[first_row:row], chunk.draft)
        return cls(edits, counts, scored)


def second_pass(
    logits: Float[Array, "N vocab"],
    tokens: Int32[Array, " N"],
    edits: Edits,
    counts: Int32[Array, "rows vocab"],
    scored: Int32[Array, "N 2"],
    *,
    is_cpu: bool,
) -> Int32[Array, "N result"]:
    """Each output's token, and then its scores, which `read_scores` reads.

    Args:
        tokens: those that the step drew.
        counts: for each row of `edits`: 0 for a token that has not appeared, and otherwise 1 more
            than how often it is in the answer.
        scored: which token to score, and how many of the likeliest are wanted; -1 for no scores.
    """

    def redraw(row: Array) -> Array:
        own = Edits(*(array[row] for array in edits))
        output, position, settings = own.draws[0], own.draws[1:2], own.draws[None, 2:]
        (token,) = sample(_edited(logits[output], own, counts[row])[None], settings, position)
        token = jnp.where(token == NO_TOKEN, NONE_ALLOWED, token)
        return jnp.where(tokens[output] == NO_TOKEN, NO_TOKEN, token)

    outputs = edits.draws[:, 0]
    redrawn = _for_rows(redraw, outputs >= 0, (), is_cpu)
    chosen = tokens.at[outputs].set(redrawn, mode="drop", wrap_negative_indices=False)
    targets, top = jnp.where(scored[:, 0] == DRAWN, chosen, scored[:, 0]), scored[:, 1]
    most = min(MAX_TOP_LOGPROBS, logits.shape[1])

    def score(output: Array) -> Array:
        row = logits[output]
        likeliest = functools.partial(_likeliest, row, most)
        ids = lax.cond(top[output] > 0, likeliest, lambda: jnp.zeros(most, jnp.int32))
        ids, shifted = jnp.append(targets[output], ids), row - row.max()
        logprobs = shifted[ids] - jnp.log(jnp.exp(shifted).sum())
        return jnp.append(ids, lax.bitcast_convert_type(logprobs, jnp.int32))

    scores = _for_rows(score, top >= 0, (result_width(logits.shape[1]) - 1,), is_cpu)
    return jnp.concatenate([chosen[:, None], scores], axis=1)


def result_width(vocab_size: int) -> int:
    """The drawn token, then the ids and the log-probabilities of the scored and the likeliest."""
    return 1 + 2 * (1 + min(MAX_TOP_LOGPROBS, vocab_size))


def read_scores(scores: Int32[np.ndarray, " scores"], top: int) -> TokenLogprobs:
    ids, bits = scores.reshape(2, -1)[:, : 1 + top]
    (token, logprob), *likeliest = zip(ids.tolist(), bits.view(np.float32).tolist(), strict=True)
    return TokenLogprobs(token, logprob, tuple(likeliest))


def _edited(
    logits: Float[Array, " vocab"], edits: Edits, counts: Int32[Array, " vocab"]
) -> Float[Array, " vocab"]:
    """In vLLM's order. The draw then applies the temperature, top-k and top-p."""
    repetition, frequency, presence, gap = edits.strengths
    logits = logits.at[edits.biased_tokens].add(edits.biases)
    penalized = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(counts > 0, penalized.clip(-_LARGEST, _LARGEST), logits)
    logits = jnp.where(counts > 1, logits - frequency * (counts - 1) - presence, logits)
    bits = edits.banned[:, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    logits = jnp.where(bits.ravel()[: len(logits)] == 1, -jnp.inf, logits)
    return jnp.where(logits < logits.max() - gap, -jnp.inf, logits)


def _likeliest(logits: Float[Array, " vocab"], count: int) -> Int32[Array, " count"]:
    return lax.top_k(logits[None], count)[1][0]


def _for_rows(
    compute: Callable[[Array], Array],
    is_wanted: Bool[Array, " rows"],
    shape: tuple[int, ...],
    is_cpu: bool,
) -> Int32[Array, "rows ..."]:
    """`compute` of each wanted row's index. The other rows' results mean nothing.

    A CPU goes row by row. That skips the others, and gives a row the same bits in any batch.
    """
    rows, blank = jnp.arange(len(is_wanted), dtype=jnp.int32), jnp.zeros(shape, jnp.int32)
    if is_cpu:
        return lax.map(lambda row: lax.cond(is_wanted[row], compute, lambda _: blank, row), rows)
    return lax.cond(is_wanted.any(), jax.vmap(compute), jax.vmap(lambda _: blank), rows)


@functools.lru_cache(maxsize=8)
def second_pass_program(
    mesh: jax.sharding.Mesh | None, spec: jax.P, *, is_cpu: bool, gathers: bool = False
) -> Callable[..., Array]:
    """On a mesh, all arrays lie as `spec` says. If it `gathers`, tokens and results are whole."""
    run = functools.partial(second_pass, is_cpu=is_cpu)
    if mesh is None:
        return jax.jit(run)

    def gathering(logits: Array, tokens: Array, *inputs: Any) -> Array:
        own = tokens.reshape(mesh.size, -1)[lax.axis_index(mesh.axis_names)]
        return lax.all_gather(run(logits, own, *inputs), mesh.axis_names, tiled=True)

    ends = jax.P() if gathers else spec
    specs: dict[str, Any] = {"in_specs": (spec, ends, spec, spec, spec), "out_specs": ends}
    return jax.jit(
        jax.shard_map(gathering if gathers else run, mesh=mesh, check_vma=False, **specs)
    )

"""How well a model predicts a text, and how far it lies from a reference model."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.models.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class Scores:
    """Without a reference, the last three are None."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    mean_kl: float | None = None  # In nats, of the model from the reference, at every position.
    same_top_token: float | None = None


def windows_of(tokens: Sequence[int], length: int) -> list[Sequence[int]]:
    """The last may be short. A lone last token is left out, since nothing would predict it."""
    return [tokens[start : start + length] for start in range(0, len(tokens) - 1, length)]


def evaluate(
    model: Decoder, windows: Iterable[Sequence[int]], reference: Decoder | None = None
) -> Scores:
    """Reads each window from its start. None may be longer than the first."""
    length = tokens = predicted = 0
    totals = np.zeros(4 if reference else 1)
    for window in windows:
        length = length or len(window)
        # Attention is causal, so padding changes nothing before it, and one shape serves.
        padded = np.pad(np.asarray(window, np.int32), (0, length - len(window)))
        log_p = _log_probabilities(model, padded)
        log_r = _log_probabilities(reference, padded) if reference else None
        sums = np.asarray(_sums(log_p, log_r, padded, len(window)))
        if not np.isfinite(sums).all():
            which = "reference" if np.isfinite(sums[0]) else "model"
            raise ValueError(
                f"the {which}'s logits for tokens {tokens:,} to {tokens + len(window):,} are NaN "
                "or infinite: a weight is not finite, or a value overflowed"
            )
        totals += sums
        tokens += len(window)
        predicted += len(window) - 1
    if (worst := max(totals[:2]) / predicted) > math.log(sys.float_info.max):
        raise ValueError(f"the perplexity, e to the power of {worst:.0f}, is too large to state")
    perplexities = (math.exp(surprise / predicted) for surprise in totals[:2])
    return Scores(tokens, *perplexities, *(totals[2:] / tokens).tolist())


@jax.jit
def _log_probabilities(model: Decoder, tokens: Int[Array, " T"]) -> Float[Array, "T vocab"]:
    return jax.nn.log_softmax(model(tokens[None])[0])


@jax.jit
def _sums(log_p: Array, log_r: Array | None, tokens: Array, count: Array) -> list[Array]:
    is_token = jnp.arange(len(tokens)) < count

    def surprise(log_q: Array) -> Array:
        return -jnp.take_along_axis(log_q[:-1], tokens[1:, None], -1)[:, 0].sum(where=is_token[1:])

    if log_r is None:
        return [surprise(log_p)]
    kl = jnp.sum(jnp.exp(log_r) * (log_r - log_p), axis=-1).sum(where=is_token)
    same = jnp.sum(log_p.argmax(-1) == log_r.argmax(-1), where=is_token)
    return [surprise(log_p), surprise(log_r), kl, same]

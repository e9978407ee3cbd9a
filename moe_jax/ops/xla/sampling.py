"""Draws tokens. Nothing here sorts the vocabulary."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int32, UInt32

from moe_jax.ops.core.target import Target
from moe_jax.reference.sampling import NO_TOKEN, gumbel_noise

_SIGN = np.uint32(1 << 31)


def draw(
    logits: Float[Array, "B vocab"],
    temperatures: Float[Array, " B"],
    top_ps: Float[Array, " B"],
    top_ks: Int[Array, " B"],
    keys: UInt32[Array, "B 2"],
    positions: Int[Array, " B"],
    *,
    target: Target,
) -> Int32[Array, " B"]:
    is_drawn = temperatures > 0

    def at_random() -> Array:
        # The Gumbel-max trick. Scaling the noise instead of the logits cannot overflow near 0.
        scores = logits + temperatures[:, None] * gumbel_noise(keys, positions, logits.shape[1])
        floors = _top_k_floors(logits, jnp.where(is_drawn, top_ks, 0))[:, None]
        kept = jnp.where(logits < floors, -jnp.inf, logits)
        scores = jnp.where(logits < floors, -jnp.inf, scores)
        return _draw_in_nucleus(kept, scores, temperatures, top_ps)

    tokens = lax.cond(jnp.any(is_drawn), at_random, lambda: _argmax(logits))
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0]
    is_sound = jnp.all(logits < jnp.inf, axis=-1) & (chosen > -jnp.inf)
    return jnp.where(is_sound, tokens, NO_TOKEN)


def _top_k_floors(logits: Float[Array, "B vocab"], ks: Int[Array, " B"]) -> Float[Array, " B"]:
    """A value that only the k largest logits reach, or NaN, which no logit is below, for k = 0.

    It is found a bit at a time, from the highest, among integers that are ordered like floats.
    """

    def as_float(ordered: Array) -> Array:
        bits = jnp.where(ordered >= _SIGN, ordered ^ _SIGN, ~ordered)
        return lax.bitcast_convert_type(bits, jnp.float32)

    def try_bit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bit, floors, is_open = state
        counts = jnp.sum(logits >= as_float(floors | bit)[:, None], axis=-1, dtype=jnp.int32)
        floors = jnp.where(is_open & (counts >= ks), floors | bit, floors)
        return bit >> 1, floors, is_open & (counts != ks) & (bit > 1)

    start = (jnp.asarray(_SIGN), jnp.zeros(len(ks), jnp.uint32), (ks > 0) & (ks < logits.shape[-1]))
    return as_float(lax.while_loop(lambda state: jnp.any(state[2]), try_bit, start)[1])


def _draw_in_nucleus(
    logits: Float[Array, "B vocab"],
    scores: Float[Array, "B vocab"],
    temperatures: Float[Array, " B"],
    top_ps: Float[Array, " B"],
) -> Int32[Array, " B"]:
    """The best score among the tokens whose likelier tokens have less than top-p of the mass.

    If the best of all is outside that nucleus, so is every token no likelier than it, and the best
    of the rest is tried. With probability top-p, the first try is the last.
    """

    def check(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, is_open = state
        is_likelier = logits > jnp.take_along_axis(logits, tokens[:, None], axis=-1)
        weights = jnp.exp((logits - logits.max(-1, keepdims=True)) / temperatures[:, None])
        above = jnp.where(is_likelier, weights, 0).sum(-1)
        is_open &= (above > 0) & (above >= top_ps * weights.sum(-1))
        best_of_rest = _argmax(jnp.where(is_likelier, scores, -jnp.inf))
        return jnp.where(is_open, best_of_rest, tokens), is_open

    start = (_argmax(scores), (temperatures > 0) & (top_ps < 1))
    return lax.while_loop(lambda state: jnp.any(state[1]), check, start)[0]


def _argmax(scores: Array) -> Array:
    return lax.argmax(scores, 1, jnp.int32)

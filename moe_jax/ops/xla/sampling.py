"""Draws tokens. Nothing here sorts the vocabulary."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int32, UInt32

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.floors import top_k_floors, weight_floors
from moe_jax.reference.sampling import NO_TOKEN, gumbel_noise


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
        ks = jnp.where(is_drawn, top_ks, 0)
        if target.platform != "cpu":
            return _draw_without_loops(logits, scores, temperatures, top_ps, ks)
        floors = top_k_floors(logits, ks)[:, None]
        kept = jnp.where(logits < floors, -jnp.inf, logits)
        scores = jnp.where(logits < floors, -jnp.inf, scores)
        return _draw_in_nucleus(kept, scores, temperatures, top_ps)

    tokens = lax.cond(jnp.any(is_drawn), at_random, lambda: _argmax(logits))
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0]
    is_sound = jnp.all(logits < jnp.inf, axis=-1) & (chosen > -jnp.inf)
    return jnp.where(is_sound, tokens, NO_TOKEN)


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


def _draw_without_loops(
    logits: Float[Array, "B vocab"],
    scores: Float[Array, "B vocab"],
    temperatures: Float[Array, " B"],
    top_ps: Float[Array, " B"],
    ks: Int[Array, " B"],
) -> Int32[Array, " B"]:
    """Top-k and top-p each set a floor for the logits. A loop would stay out of a CUDA graph."""

    def above_floor(logits: Array, is_cut: Array, weights: Array, least: Array) -> Array:
        def cut() -> Array:
            is_below = is_cut[:, None] & (logits < weight_floors(logits, weights, least))
            return jnp.where(is_below, -jnp.inf, logits)

        return lax.cond(is_cut.any(), cut, lambda: logits)

    kept = above_floor(logits, (ks > 0) & (ks < logits.shape[-1]), jnp.ones((1, 1), jnp.int32), ks)
    weights = jnp.exp((kept - kept.max(-1, keepdims=True)) / temperatures[:, None])
    kept = above_floor(kept, (temperatures > 0) & (top_ps < 1), weights, top_ps * weights.sum(-1))
    return _argmax(jnp.where(kept == -jnp.inf, -jnp.inf, scores))


def _argmax(scores: Array) -> Array:
    return lax.argmax(scores, 1, jnp.int32)

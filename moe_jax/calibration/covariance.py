"""Estimates, from few and unrepresentative tokens, which directions a matrix's inputs take."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.calibration.gptq import product

_ROWS_AT_ONCE = 256


def isotropic(size: int) -> Float[Array, "I I"]:
    """The covariance that prefers no direction. With it, GPTQ rounds to the nearest code."""
    return jnp.eye(size, dtype=jnp.float32) / size


def covariance(
    rows: Float[Array, "T H"],
    weights: Float[Array, " T"],
    prior: Float[Array, "I I"],
    inputs_of: Callable[[Array], Array] = lambda rows: rows,
) -> Float[Array, "I I"]:
    """The weighted mean of `outer(u, u)` over the inputs' directions u, drawn towards `prior`.

    Lengths are left out because those of a few tokens are thousands of times the others'. Rows
    of weight zero cost no time.
    """
    (chosen,) = jnp.nonzero(weights, size=len(rows) + _ROWS_AT_ONCE, fill_value=len(rows))
    shares = jnp.where(weights > 0, weights / weights.sum(), 0)

    def add_rows(step: Array, total: Array) -> Array:
        at = lax.dynamic_slice_in_dim(chosen, step * _ROWS_AT_ONCE, _ROWS_AT_ONCE)
        x = inputs_of(rows.at[at].get(mode="clip").astype(jnp.float32))
        share = shares.at[at].get(mode="fill", fill_value=0)
        squares = jnp.sum(x * x, axis=1)
        x *= jnp.where(squares > 0, jnp.sqrt(share / squares), 0)[:, None]
        return total + product(x.T, x)

    steps = -(-jnp.count_nonzero(weights) // _ROWS_AT_ONCE)
    mean = lax.fori_loop(0, steps, add_rows, jnp.zeros_like(prior))

    # Ledoit and Wolf's rule: keep the part of the difference that sampling does not explain.
    noise, distance = jnp.sum(shares**2), jnp.sum((mean - prior) ** 2)
    trust = jnp.where((distance > noise) & (steps > 0), 1 - noise / distance, 0)
    return prior + trust * (mean - prior)

"""Draws the next tokens, inside the jitted step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


@jax.named_scope("sample")
def sample(
    logits: Float[Array, "B vocab"],
    temperatures: Float[Array, " B"],
    seeds: UInt32[Array, "B 2"],
    positions: Int[Array, " B"],
) -> Int[Array, " B"]:
    """Greedy at temperature 0. A row's draw depends on its own seed and position alone."""

    def noise(seed: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, position), logits.shape[1:], jnp.float32)

    def perturbed() -> Array:
        # The Gumbel-max trick. Scaling the noise instead of the logits cannot overflow near 0.
        return logits + temperatures[:, None] * jax.vmap(noise)(seeds, positions)

    scores = jax.lax.cond(jnp.any(temperatures > 0), perturbed, lambda: logits)
    return jnp.argmax(scores, axis=-1)

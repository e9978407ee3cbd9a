"""Draws tokens, by sorting the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int32, UInt32

NO_TOKEN = -1  # Drawn from logits that are no distribution.


def draw(
    logits: Float[Array, "B vocab"],
    temperatures: Float[Array, " B"],
    top_ps: Float[Array, " B"],
    top_ks: Int[Array, " B"],
    keys: UInt32[Array, "B 2"],
    positions: Int[Array, " B"],
) -> Int32[Array, " B"]:
    def row(logits: Array, temperature: Array, top_p: Array, top_k: Array, noise: Array) -> Array:
        rising = jnp.sort(logits)
        floor = jnp.where((top_k > 0) & (top_k < len(logits)), rising[-top_k], -jnp.inf)
        weights = jnp.where(rising >= floor, jnp.exp((rising - rising[-1]) / temperature), 0)
        from_here_on = jnp.append(jnp.cumsum(weights[::-1])[::-1], 0)
        above = from_here_on[(rising <= logits[:, None]).sum(-1)]
        is_kept = (logits >= floor) & (
            (above == 0) | (top_p >= 1) | (above < top_p * weights.sum())
        )
        drawn = jnp.where(is_kept, logits + temperature * noise, -jnp.inf).argmax()
        token = jnp.where(temperature > 0, drawn, logits.argmax())
        return jnp.where(jnp.isfinite(rising[-1]), token, NO_TOKEN).astype(jnp.int32)

    noise = gumbel_noise(keys, positions, logits.shape[1])
    return jax.vmap(row)(logits, temperatures, top_ps, top_ks, noise)


def gumbel_noise(
    keys: UInt32[Array, "B 2"], positions: Int[Array, " B"], vocab_size: int
) -> Float[Array, "B vocab"]:
    def row(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    return jax.vmap(row)(keys, positions)

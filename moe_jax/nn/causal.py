"""Causal attention over whole sequences, for the layers' cache-free calls."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_QUERY_BLOCK = 256


def per_token(name: str, given: Array | None, default: Array, x: Array) -> Int[Array, "B T"]:
    """`given` or else `default`, with one value for each token of x[B, T, H]."""
    values = default if given is None else jnp.asarray(given)
    batch, length = x.shape[:2]
    if values.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(f"{name} must have shape {(batch, length)}, got {values.shape}")
    return jnp.broadcast_to(values, (batch, length))


def causal_attention(
    q: Float[Array, "B T N D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segment_ids: Int[Array, "B T"] | None,
    scale: float,
) -> Float[Array, "B T N*V"]:
    """Each token attends to those up to itself in its own segment.

    Queries go in blocks whose scores the backward pass recomputes, so memory is linear in T.
    """
    batch, length, groups, _ = k.shape
    index = jnp.arange(length)
    segments = per_token("segment_ids", segment_ids, jnp.zeros_like(index), q)
    keys, values = k.astype(jnp.float32), v.astype(jnp.float32)

    @jax.checkpoint
    def attend(token: tuple[Array, Array, Array]) -> Array:
        query, at, segment = token
        query = query.astype(jnp.float32).reshape(batch, groups, -1, query.shape[-1])
        scores = scale * jnp.einsum("bgrd,bsgd->bgrs", query, keys)
        visible = (index <= at) & (segments == segment[:, None])
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
        return jnp.einsum("bgrs,bsgv->bgrv", weights, values).reshape(batch, -1).astype(q.dtype)

    tokens = (q.swapaxes(0, 1), index, segments.T)
    return jax.lax.map(attend, tokens, batch_size=min(length, _QUERY_BLOCK)).swapaxes(0, 1)

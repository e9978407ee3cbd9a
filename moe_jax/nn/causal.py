"""Causal attention over whole sequences, for the layers' cache-free calls."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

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
    window: int | None = None,
) -> Float[Array, "B T N*V"]:
    """Each token attends to those up to itself in its own segment, or the last `window`.

    Queries go in blocks whose scores the backward pass recomputes, so memory is linear in T.
    NaN or Inf in a token reaches only the tokens that see it, and no other token's gradient.
    """
    batch, length, groups, _ = k.shape
    index = jnp.arange(length)
    segments = per_token("segment_ids", segment_ids, jnp.zeros_like(index), q)
    # A weight of zero would not remove NaN, so it is taken out here and put back in the results.
    (q, is_bad_query), (k, is_bad_key), (v, is_bad_value) = map(_finite_tokens, (q, k, v))
    keys, values = k.astype(jnp.float32), v.astype(jnp.float32)
    spoils = is_bad_key | is_bad_value

    @jax.checkpoint
    def attend(token: tuple[Array, Array, Array, Array]) -> Array:
        query, is_bad, at, segment = token
        query = query.astype(jnp.float32).reshape(batch, groups, -1, query.shape[-1])
        scores = scale * jnp.einsum("bgrd,bsgd->bgrs", query, keys)
        visible = (index <= at) & (segments == segment[:, None])
        if window is not None:
            visible &= index > at - window
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
        out = jnp.einsum("bgrs,bsgv->bgrv", weights, values).reshape(batch, -1).astype(q.dtype)
        return jnp.where((is_bad | (visible & spoils).any(axis=1))[:, None], jnp.nan, out)

    tokens = (q.swapaxes(0, 1), is_bad_query.T, index, segments.T)
    return jax.lax.map(attend, tokens, batch_size=min(length, _QUERY_BLOCK)).swapaxes(0, 1)


def _finite_tokens(
    x: Float[Array, "B T N D"],
) -> tuple[Float[Array, "B T N D"], Bool[Array, "B T"]]:
    """Zeros in place of the tokens that hold NaN or Inf, and which those are."""
    is_bad = ~jnp.isfinite(x).all(axis=(2, 3))
    return jnp.where(is_bad[..., None, None], 0, x), is_bad

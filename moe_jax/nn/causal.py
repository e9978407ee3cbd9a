"""Causal attention over whole sequences, for the layers' cache-free calls."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import unless_pallas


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
    window: int | None,
    implementation: ops.Implementation,
) -> Float[Array, "B T N*V"]:
    """Each token attends to those up to itself in its own segment, or the last `window`."""
    if segment_ids is not None:
        segment_ids = per_token("segment_ids", segment_ids, segment_ids, q)
        segment_ids = segment_ids.astype(jnp.int32) if segment_ids.dtype == bool else segment_ids
    how = unless_pallas(implementation)
    out = ops.attention(
        q, k, v, scale=scale, segment_ids=segment_ids, window=window, implementation=how
    )
    return out.reshape(*out.shape[:2], -1)

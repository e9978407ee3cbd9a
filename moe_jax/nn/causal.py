"""Causal attention over whole sequences, for the layers' cache-free calls."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from moe_jax import ops
from moe_jax.nn.basic import unless_pallas
from moe_jax.ops import checks


def per_token(name: str, given: Array | None, default: Array, x: Array) -> Int[Array, "B T"]:
    """`given` or else `default`, with one value for each token of x[B, T, H]."""
    values = default if given is None else jnp.asarray(given)
    batch, length = x.shape[:2]
    if values.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(f"{name} must have shape {(batch, length)}, got {values.shape}")
    return jnp.broadcast_to(values, (batch, length))


def checked_segments(segment_ids: Array | None, x: Array) -> Int[Array, "B T"] | None:
    if segment_ids is None:
        return None
    ids = per_token("segment_ids", segment_ids, segment_ids, x)
    return ids.astype(jnp.int32) if ids.dtype == bool else checks.integers("segment_ids", ids)


def tokens_at(arrays: PyTree, at: Int[Array, "B ..."]) -> PyTree:
    """From each row of these arrays [B, T, ...], the tokens that its row of `at` names."""
    return jax.tree.map(lambda rows: jax.vmap(lambda row, own: row[own])(rows, at), arrays)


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
    segment_ids, how = checked_segments(segment_ids, q), unless_pallas(implementation)
    out = ops.attention(
        q, k, v, scale=scale, segment_ids=segment_ids, window=window, implementation=how
    )
    return out.reshape(*out.shape[:2], -1)

"""Attention over whole sequences, with every logit at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.reference.attention import float32_einsum


def is_seen(
    queries: Int[Array, " Q"],
    keys: Int[Array, " S"],
    segments: Int[Array, "B T"] | None,
    causal: bool,
    window: int | None,
) -> Bool[Array, "#B Q S"]:
    """Whether the tokens at some positions see those at others."""
    distance = (queries[:, None] - keys)[None]
    seen = (distance >= 0) | (not causal)
    if window is not None:
        seen &= distance < window
    if segments is not None:
        own, other = (jnp.take(segments, at, axis=1, mode="clip") for at in (queries, keys))
        seen &= own[:, :, None] == other[:, None]
    return seen


def sequence_attention(
    q: Float[Array, "B T G R D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segments: Int[Array, "B T"] | None,
    *,
    scale: float,
    causal: bool,
    window: int | None,
) -> tuple[Float[Array, "B T G R V"], Float[Array, "B T G R"]]:
    positions = jnp.arange(q.shape[1])
    seen = is_seen(positions, positions, segments, causal, window)[:, :, None, None]
    logits = jnp.where(seen, scale * float32_einsum("btgrd,bsgd->btgrs", q, k), -jnp.inf)
    out = float32_einsum("btgrs,bsgv->btgrv", jax.nn.softmax(logits), v)
    return out.astype(q.dtype), jax.nn.logsumexp(logits, axis=-1)


def sequence_attention_backward(
    q: Array, k: Array, v: Array, segments: Any, out: Array, lse: Array, d_out: Array, **mask: Any
) -> tuple[Array, Array, Array]:
    attend = functools.partial(sequence_attention, segments=segments, **mask)
    return jax.vjp(lambda *xs: attend(*xs)[0], q, k, v)[1](d_out)

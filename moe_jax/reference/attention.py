"""Attention over a paged cache, one query at a time."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.quant import QArray, dequantize


def write_cache(cache: Array, rows: Array, slots: Int[Array, " T"]) -> Array:
    flat = cache.reshape(-1, *cache.shape[2:])
    flat = flat.at[slots].set(rows, mode="drop", wrap_negative_indices=False)
    return flat.reshape(cache.shape)


def paged_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    q_lens: Int[Array, " B"] | None,
    *,
    scale: float,
    max_q_len: int,
    causal: bool,
    window: int | None,
) -> tuple[Float[Array, "T N V"], Float[Array, "T N"]]:
    num_pages, page_size, kv_heads, _ = k_cache.shape
    keys = jnp.arange(block_table.shape[1] * page_size)
    kv_lens = kv_lens.clip(0, len(keys))
    q_lens = jnp.ones_like(kv_lens) if q_lens is None else q_lens.clip(0, len(q))
    q_ends = jnp.cumsum(q_lens)

    def attend(token: Array) -> tuple[Array, Array]:
        sequence = (token >= q_ends).sum()
        end = kv_lens[sequence] - (q_ends[sequence] - 1 - token if causal else 0)
        is_seen = (keys < end) & (token < q_ends[-1])
        if window is not None:
            is_seen &= keys >= end - window

        pages = block_table[sequence].clip(0, num_pages - 1)
        k, v = (
            jnp.where(is_seen[:, None, None], lax.collapse(cache[pages], 0, 2), 0)
            for cache in (k_cache, v_cache)
        )
        query = jnp.where(is_seen.any(), q[token], 0).reshape(kv_heads, -1, q.shape[-1])
        logits = jnp.where(is_seen, scale * float32_einsum("gnd,cgd->gnc", query, k), -jnp.inf)
        peak = lax.stop_gradient(jnp.where(is_seen.any(), logits.max(-1, keepdims=True), 0))
        weights = jnp.exp(logits - peak)
        total = jnp.where(is_seen.any(), weights.sum(-1, keepdims=True), 1)
        out = float32_einsum("gnc,cgv->gnv", weights / total, v)
        lse = jnp.where(is_seen.any(), peak + jnp.log(total), -jnp.inf)
        return lax.collapse(out, 0, 2).astype(q.dtype), lse.ravel()

    return lax.map(attend, jnp.arange(len(q)))


def mla_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Float[Array, "P S L"] | QArray,
    rope_cache: Float[Array, "P S R"],
    *sequences: Any,
    **options: Any,
) -> tuple[Float[Array, "T N L"], Float[Array, "T N"]]:
    """All heads share one key, (latent, rope), and the value is the latent."""
    if isinstance(latent_cache, QArray):
        latent_cache = dequantize(latent_cache)
    q = jnp.concatenate([q_latent, q_rope], axis=-1)
    keys = jnp.concatenate([latent_cache, rope_cache], axis=-1)
    return paged_attention(
        q, keys[:, :, None], latent_cache[:, :, None], *sequences, window=None, **options
    )


def float32_einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")

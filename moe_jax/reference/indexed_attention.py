"""DeepSeek Sparse Attention's choice of tokens, and attention over them, one query at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.quant import QArray, dequantize
from moe_jax.reference.attention import mla_attention


def choose_tokens(
    q: Float[Array, "T J D"],
    weights: Float[Array, "T J"],
    k_cache: Float[Array, "P S D"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    q_lens: Int[Array, " B"] | None,
    starts: Int[Array, " T"] | None,
    *,
    top_k: int,
    max_q_len: int,
) -> Int[Array, "T K"]:
    num_pages, page_size, _ = k_cache.shape
    keys = jnp.arange(block_table.shape[1] * page_size, dtype=jnp.int32)
    kv_lens = kv_lens.clip(0, len(keys))
    q_lens = jnp.ones_like(kv_lens) if q_lens is None else q_lens.clip(0, len(q))
    q_ends = jnp.cumsum(q_lens)

    def choose(token: Array) -> Array:
        sequence = (token >= q_ends).sum()
        position = kv_lens[sequence] - (q_ends[sequence] - token)
        is_seen = (keys <= position) & (token < q_ends[-1])
        if starts is not None:
            is_seen &= keys >= starts[token]

        k = lax.collapse(k_cache[block_table[sequence].clip(0, num_pages - 1)], 0, 2)
        dots = jnp.matmul(
            q[token].astype(jnp.float32), k.T.astype(jnp.float32), precision="highest"
        )
        scores = jnp.matmul(weights[token], jax.nn.relu(dots), precision="highest")
        scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
        best = jnp.lexsort((keys, -scores, ~is_seen))[:top_k].astype(jnp.int32)
        best = jnp.sort(jnp.where(is_seen[best], best, len(keys)))
        best = jnp.where(best < len(keys), best, -1)
        return jnp.pad(best, (0, top_k - len(best)), constant_values=-1)

    return lax.map(choose, jnp.arange(len(q)))


def mla_selected_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Float[Array, "P S L"] | QArray,
    rope_cache: Float[Array, "P S R"],
    slots: Int[Array, "T K"],
    lens: Int[Array, " T"],
    *,
    scale: float,
) -> tuple[Float[Array, "T N L"], Float[Array, "T N"]]:
    """Every query is a sequence whose pages hold one token."""
    if isinstance(latent_cache, QArray):
        latent_cache = dequantize(latent_cache)
    caches = (lax.collapse(cache, 0, 2)[:, None] for cache in (latent_cache, rope_cache))
    return mla_attention(
        q_latent, q_rope, *caches, slots, lens, None, scale=scale, max_q_len=1, causal=False
    )

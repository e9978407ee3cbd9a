"""Native Sparse Attention's compressed and selected branches, one query at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.reference.attention import paged_attention

_over_all_keys = functools.partial(
    paged_attention, q_lens=None, max_q_len=1, causal=False, window=None
)


def nsa_compressed_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    q_lens: Int[Array, " B"] | None,
    *,
    scale: float,
    max_q_len: int,
    block: int,
    stride: int,
    select_block: int,
    num_selected: int,
) -> tuple[Float[Array, "T N V"], Float[Array, "T N"], Int[Array, "T G n"]]:
    num_pages, page_size, kv_heads, _ = k_cache.shape
    entries = jnp.arange(block_table.shape[1] * page_size)
    most_tokens = len(entries) * stride + block - 1
    kv_lens = kv_lens.clip(0, most_tokens)
    q_lens = jnp.ones_like(kv_lens) if q_lens is None else q_lens.clip(0, len(q))
    q_ends, tokens = jnp.cumsum(q_lens), jnp.arange(len(q))
    sequences = (tokens[:, None] >= q_ends).sum(axis=1)
    positions = jnp.where(tokens < q_ends[-1], (kv_lens - q_ends)[sequences] + tokens, -1)
    tables = block_table[sequences].clip(0, num_pages - 1)
    is_seen = entries * stride + block - 1 <= positions[:, None]
    out, lse = _over_all_keys(q, k_cache, v_cache, tables, is_seen.sum(axis=1), scale=scale)

    # An entry counts towards a block once for each stride of tokens that they have in common.
    blocks = jnp.arange(max(-(-most_tokens // select_block), num_selected))
    first = jnp.maximum(entries[:, None] * stride, blocks * select_block)
    end = jnp.minimum(entries[:, None] * stride + block, (blocks + 1) * select_block)
    overlap = jnp.maximum(end - first, 0) // stride

    def select(token: Array) -> Array:
        keys = lax.collapse(k_cache[tables[token]], 0, 2).astype(jnp.float32)
        query = q[token].reshape(kv_heads, -1, q.shape[-1]).astype(jnp.float32)
        logits = scale * jnp.einsum("gnd,cgd->gnc", query, keys, precision="highest")
        weights = jax.nn.softmax(logits, where=is_seen[token]).sum(axis=1)
        scores = jnp.matmul(weights, overlap.astype(jnp.float32), precision="highest")
        own = positions[token] // select_block
        scores = jnp.where((blocks == 0) | (blocks >= own - 1), jnp.inf, jnp.nan_to_num(scores))
        best = jnp.argsort(jnp.where(blocks <= own, -scores, jnp.inf))[:, :num_selected]
        best = jnp.sort(best).astype(jnp.int32)
        return jnp.where(best <= own, best, -1)

    return out, lse, lax.stop_gradient(lax.map(select, tokens))


def nsa_selected_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    pages: Int[Array, "T G W"],
    lens: Int[Array, "T G"],
    *,
    scale: float,
) -> tuple[Float[Array, "T N V"], Float[Array, "T N"]]:
    """For each key head, every token is a sequence with pages of its own."""

    def one_head(q: Array, k: Array, v: Array, table: Array, lens: Array) -> tuple[Array, Array]:
        return _over_all_keys(q, k[:, :, None], v[:, :, None], table, lens, scale=scale)

    by_head = q.reshape(len(q), k_cache.shape[2], -1, q.shape[-1])
    out, lse = jax.vmap(one_head, (1, 2, 2, 1, 1), 1)(by_head, k_cache, v_cache, pages, lens)
    return lax.collapse(out, 1, 3), lax.collapse(lse, 1, 3)

"""Native Sparse Attention's branches, as cases of paged attention."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.ops.xla.attention import Attention
from moe_jax.ops.xla.selection import block_scores, top_blocks
from moe_jax.ops.xla.tiles import Compression, Tiles, query_positions


def nsa_compressed_attention(
    *operands: Any, block: int, stride: int, select_block: int, num_selected: int, **options: Any
) -> tuple[Array, Array, Array]:
    """A second pass scores the blocks, a few tiles at a time, so memory is linear in the length."""
    attention = _compressed(operands, block, stride, options)
    out, lse = attention.forward()
    q, k_cache, _, _, kv_lens, q_lens = operands
    most_tokens = Compression(block, stride).most_tokens(attention.schedule.capacity)
    _, positions = query_positions(len(q), kv_lens.clip(0, most_tokens), q_lens)

    def select(tiles: Tiles, blocks: Array) -> Array:
        weights = attention.key_weights(tiles, lse).swapaxes(1, 2)
        scores = block_scores(weights, block=block, stride=stride, select_block=select_block)
        own = positions.at[tiles.tokens, None].get(mode="clip")
        best = top_blocks(scores, own, select_block, num_selected)
        return blocks.at[tiles.tokens].set(best, mode="drop")

    # Tiles that see no entry are not visited. Their queries lie within the first `block` tokens.
    unscored = jnp.zeros((len(q), 1, -(-block // select_block)), jnp.float32)
    blocks = top_blocks(unscored, positions[:, None], select_block, num_selected)
    blocks = blocks.repeat(k_cache.shape[2], axis=1)
    return out, lse, attention.schedule.fold_batches(select, blocks)


def nsa_compressed_attention_backward(
    operands: Any,
    results: Any,
    cotangents: Any,
    *,
    block: int,
    stride: int,
    select_block: int,
    num_selected: int,
    **options: Any,
) -> Any:
    attention = _compressed(operands, block, stride, options)
    return *attention.backward(*results[:2], *cotangents[:2]), None, None, None


def nsa_selected_attention(*operands: Any, **options: Any) -> tuple[Array, Array]:
    out, lse = _selected(*operands, **options).forward()
    return _by_token(out, len(operands[0])), _by_token(lse, len(operands[0]))


def nsa_selected_attention_backward(
    operands: Any, results: Any, cotangents: Any, **options: Any
) -> Any:
    rows = (_by_key_head(x, operands[1].shape[2]) for x in (*results, *cotangents))
    d_q, d_k, d_v = _selected(*operands, **options).backward(*rows)
    return _by_token(d_q, len(operands[0])), d_k, d_v, None, None


def _compressed(operands: Any, block: int, stride: int, options: dict[str, Any]) -> Attention:
    options = options | {"causal": True, "window": None, "compression": Compression(block, stride)}
    return Attention(operands[:1], operands[1:3], 1, operands[3:], **options)


def _selected(
    q: Array, k_cache: Array, v_cache: Array, pages: Array, lens: Array, **options: Any
) -> Attention:
    """Each key head of each token is a sequence with one query."""
    tokens, kv_heads, _ = pages.shape
    return Attention(
        [_by_key_head(q, kv_heads)],
        [k_cache, v_cache],
        1,
        (lax.collapse(pages, 0, 2), lens.ravel(), None),
        own_heads=jnp.tile(jnp.arange(kv_heads), tokens),
        max_q_len=1,
        causal=False,
        window=None,
        **options,
    )


def _by_key_head(x: Array, kv_heads: int) -> Array:
    return x.reshape(len(x) * kv_heads, -1, *x.shape[2:])


def _by_token(x: Array, tokens: int) -> Array:
    return x.reshape(tokens, -1, *x.shape[2:])

"""The loss that teaches an indexer to choose what its layer attends to."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.nn.causal import tokens_at
from moe_jax.nn.indexer import IndexFeatures
from moe_jax.ops.indexing import on_any_sharding
from moe_jax.ops.xla.arithmetic import precision_of

_TILE = 64  # Queries at a time. Their logits then take less room than the heads' keys do.
_BAND_TILES, _MAX_BANDS = 4, 4  # A band skips the keys after its end, but is a loop to compile.
_UNREAD = jnp.finfo(jnp.float32).min  # Finite, so that a row of padding gives no NaN.


class HeadSplit(NamedTuple):
    """Inside `shard_map`, the devices of `axes` each hold a run of heads, up to `whole_count`."""

    axes: tuple[str, ...]
    whole_count: int


class _Tile(NamedTuple):
    tokens: Int[Array, "1 Q"]
    q: Float[Array, "B Q N D"]
    index_q: Float[Array, "B Q J _"]
    weights: Float[Array, "B Q J"]
    indices: Int[Array, "B Q K"] | None
    segment_ids: Int[Array, "B Q"] | None


@on_any_sharding
@jax.named_scope("indexer_loss")
def indexer_loss(
    features: IndexFeatures,
    q: Float[Array, "B T N D"],
    k: Float[Array, "B T *N D"],
    indices: Int[Array, "B T K"] | None,
    segment_ids: Int[Array, "B T"] | None,
    *,
    scale: float,
    split: HeadSplit | None,
) -> Float[Array, "B T"]:
    """KL(the heads' mean attention || softmax of the index scores), over the tokens read.

    With `indices` the heads share `k`, and without them each has its own. Only `features` get a
    gradient, for which each tile is computed again.
    """
    product = functools.partial(jnp.einsum, precision=precision_of(q.dtype))
    operands = (features, *lax.stop_gradient((q, k)))
    features, q, k = jax.tree.map(lambda a: a.astype(jnp.float32), operands)
    length, is_dense = q.shape[1], indices is None

    def of_tile(keys: Array, index_keys: Array, tile: _Tile) -> Float[Array, "B Q"]:
        if tile.indices is None:
            end = index_keys.shape[1]
            is_read = jnp.arange(end)[None, None] <= tile.tokens[..., None]
            if segment_ids is not None and tile.segment_ids is not None:
                is_read &= segment_ids[:, None, :end] == tile.segment_ids[..., None]
            logits = product("bqnd,bnsd->bnqs", tile.q, keys)
            dots = product("bqjd,bsd->bqjs", tile.index_q, index_keys)
        else:
            is_read = tile.indices >= 0
            keys, index_keys = tokens_at((keys, index_keys), tile.indices)
            logits = product("bqnd,bqsd->bnqs", tile.q, keys)
            dots = product("bqjd,bqsd->bqjs", tile.index_q, index_keys)
        wanted = _mean_attention(scale * logits, is_read, split)
        scores = product("bqj,bqjs->bqs", tile.weights, jax.nn.relu(dots))
        given = jax.nn.log_softmax(jnp.where(is_read, scores, _UNREAD))
        return (jax.scipy.special.xlogy(wanted, wanted) - wanted * given).sum(axis=-1)

    def of_band(start: int, end: int) -> Float[Array, "B _"]:
        keys = k[:, :end].swapaxes(1, 2) if is_dense else k
        each = functools.partial(of_tile, keys, features.k[:, :end])
        tiles = jax.tree.map(lambda a: _in_tiles(a[:, start:end]), queries)
        losses = lax.map(jax.checkpoint(each, prevent_cse=False), tiles)  # The loop prevents it.
        return lax.collapse(losses.swapaxes(0, 1), 1)[:, : end - start]

    queries = _Tile(jnp.arange(length)[None], q, features.q, features.weights, indices, segment_ids)
    bands = min(-(-length // (_BAND_TILES * _TILE)), _MAX_BANDS) if is_dense else 1
    edges = itertools.pairwise(length * i // bands for i in range(bands + 1))
    return jnp.concatenate([of_band(*edge) for edge in edges], axis=1)


def _in_tiles(rows: Array) -> Array:
    """From [B, T, ...] to [tiles, B, Q, ...], filled up with zeros."""
    batch, length, *rest = rows.shape
    count = -(-length // _TILE)
    rows = jnp.pad(rows, [(0, 0), (0, -length % count), *[(0, 0)] * len(rest)])
    return rows.reshape(batch, count, -(-length // count), *rest).swapaxes(0, 1)


def _mean_attention(
    logits: Float[Array, "B N Q S"], is_read: Bool[Array, "#B Q S"], split: HeadSplit | None
) -> Float[Array, "B Q S"]:
    attention = jax.nn.softmax(jnp.where(is_read[:, None], logits, _UNREAD))
    if split is None:
        return attention.mean(axis=1)
    heads = logits.shape[1] * lax.axis_index(split.axes) + jnp.arange(logits.shape[1])
    own = jnp.where((heads < split.whole_count)[None, :, None, None], attention, 0).sum(axis=1)
    return lax.psum(own, split.axes) / split.whole_count

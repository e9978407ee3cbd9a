"""Multi-head latent attention over tokens that each query chose, which are copied one by one.

A query's heads are an item whose pages hold one token. XLA tiles a cache's tokens as it does key
heads, so a copy takes the row of 32-bit words that a token shares with its neighbours. They are
shifted out in registers, before any arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32, Shaped

from pallas_kernels.tpu import head_layout, page_scales
from pallas_kernels.tpu import mla_attention as mla
from pallas_kernels.tpu.common import INT8_ROWS, LANES, SUBLANES, divide, iota, round_up, widen
from pallas_kernels.tpu.head_layout import HeadLayout
from pallas_kernels.tpu.items import MOST_PAGES, Tiles, attend_each
from pallas_kernels.tpu.page_stream import Keys, PageStream, Progress, Walk
from pallas_kernels.tpu.softmax import Softmax

_UNROLLED = 8  # tokens whose copies one turn of the loop starts


def default_tiles(tokens: int, cores: int) -> Tiles:
    return Tiles(keys=512, items=min(pl.cdiv(tokens, cores), LANES))


def refusal(q_latent: Array, rope_cache: Array, slots: Array) -> str | None:
    if slots.shape[1] > MOST_PAGES:
        return f"the {slots.shape[1]} tokens that one query selects do not fit SMEM"
    reason = mla.size_refusal(q_latent, rope_cache)
    return reason or head_layout.padding_refusal(rope_cache, len(q_latent))


class _Scratch(NamedTuple):
    buffers: Any  # for latents, rotary keys and any scales
    progress: Progress
    softmax: Softmax


@functools.partial(jax.jit, static_argnames=("scale", "tiles"))
def mla_selected_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Shaped[Array, "P S L"],
    latent_scales: Float32[Array, "P padded_S 1"] | None,
    rope_cache: Float[Array, "P S R"],
    slots: Int32[Array, "T K"],
    lens: Int32[Array, " T"],
    *,
    scale: float,
    tiles: Tiles,
) -> tuple[Float[Array, "T N L"], Float32[Array, "T N"]]:
    """The attention output and its log-sum-exp. Slots and lengths must be in range."""
    (tokens, heads, latent), rows = q_latent.shape, round_up(q_latent.shape[1], SUBLANES)
    block_keys = min(tiles.keys, round_up(slots.shape[1], LANES))
    row_keys = min(rope_cache.shape[1], LANES)  # tokens whose scales share a row
    layouts = [_layout_of(cache) for cache in (latent_cache, rope_cache)]
    as_heads = [cache.reshape(1, 1, -1, cache.shape[2]) for cache in (latent_cache, rope_cache)]
    views = [layout.view(cache) for layout, cache in zip(layouts, as_heads, strict=True)]
    buffers = [layout.buffer(c, block_keys) for layout, c in zip(layouts, as_heads, strict=True)]
    if latent_scales is not None:
        views.append(page_scales.in_rows(latent_scales))
        buffers.append(pltpu.VMEM((2, block_keys, 1, LANES), jnp.float32))

    def stream_of(scratch: _Scratch, views: Any, slot_at: Callable[..., Array]) -> PageStream:
        def sources(slot: Array, *_: Any) -> list[Any]:
            pairs = zip(layouts, views, strict=False)
            words = [layout.source(view, 0, pl.ds(0, 1), slot) for layout, view in pairs]
            return words + [scales.at[pl.ds(divide(slot, row_keys), 1)] for scales in views[2:]]

        def targets(half: Array, keys: Any) -> list[Any]:
            return [buffer.at[half, keys] for buffer in scratch.buffers]

        return PageStream(slot_at, sources, targets, scratch.progress, 1, block_keys, _UNROLLED)

    def attend(walk: Walk, keys: Keys, operands: Any, scratch: _Scratch) -> Softmax:
        *queries, slots = operands
        scratch.softmax.reset()

        def attend_block(position: Array, half: Array) -> None:
            lanes, count = slots[0, divide(position, block_keys)], keys.stop - position
            column = jnp.broadcast_to(lanes, (LANES, block_keys)).T
            words = [layout.words(scratch.buffers[i], half) for i, layout in enumerate(layouts)]
            # A weight of zero would not remove a NaN.
            words[0] = jnp.where(iota(words[0].shape, 0) < count, words[0], 0)
            k = (_unpack(words[i], column, cache.dtype) for i, cache in enumerate(as_heads))
            factors = None
            if latent_scales is not None:
                factors = _own_scales(scratch.buffers[2], half, lanes & (row_keys - 1))
            q, seen = mla.Pair(*(ref[0] for ref in queries)), iota((rows, block_keys), 1) < count
            mla.attend_keys(scratch.softmax.at(0), q, mla.Pair(*k), factors, seen, scale=scale)

        walk(attend_block)
        return scratch.softmax

    padding = ((0, 0), (0, rows - heads), (0, 0))
    queries = (jnp.pad(head_layout.pad_lanes(q), padding) for q in (q_latent, q_rope))
    blocks = jnp.pad(slots, ((0, 0), (0, -slots.shape[1] % block_keys)))
    progress = Progress(pltpu.SemaphoreType.DMA((len(views), 2)))
    out, lse = attend_each(
        stream_of,
        attend,
        blocks[:, : round_up(slots.shape[1], _UNROLLED)],
        lens,
        (*queries, blocks.reshape(tokens, -1, 1, block_keys)),
        views,
        _Scratch(buffers, progress, Softmax.scratch((1, rows), latent)),
        width=latent,
        dtype=q_latent.dtype,
        most_items=tiles.items,
        name="mla_selected_attention",
    )
    return out[:, :heads], lse[:, :heads]


def _layout_of(cache: Shaped[Array, "P S D"]) -> HeadLayout:
    """XLA's tiles have 8 tokens, or 32 of int8 if a page is made of such tiles."""
    packed = 4 // cache.dtype.itemsize
    is_tall = cache.dtype == jnp.int8 and cache.shape[1] % INT8_ROWS == 0
    return HeadLayout(INT8_ROWS if is_tall else SUBLANES, packed, packed)


def _unpack(words: Array, slots: Int32[Array, "keys 128"], dtype: Any) -> Float[Array, "keys D"]:
    """Each slot's part of its words. Codes become bfloat16, which holds them exactly."""
    if dtype == jnp.float32:
        return lax.bitcast_convert_type(words, dtype)
    bits = 8 * dtype.itemsize
    higher_bits = widen(bits * (~slots & (32 // bits - 1)), words.shape[1])
    leading = lax.bitcast_convert_type(words, jnp.int32) << higher_bits
    if dtype == jnp.int8:
        return (leading >> 24).astype(jnp.float32).astype(jnp.bfloat16)
    return lax.bitcast_convert_type(leading & -(1 << 16), jnp.float32).astype(dtype)


def _own_scales(buffer: Any, half: Array, lanes: Int32[Array, "1 keys"]) -> Float[Array, "1 keys"]:
    """Each token came with a row of 128 scales, and has the one in its lane."""
    keys = lanes.shape[1]
    words = head_layout.strided_words(buffer, half * keys, keys, 1)
    scales = lax.bitcast_convert_type(words, jnp.float32).T
    return jnp.sum(jnp.where(iota(scales.shape, 0) == lanes, scales, 0), axis=0, keepdims=True)

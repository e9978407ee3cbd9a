"""Reads key heads from a cache `[P, S, G, D]` as it lies in HBM, so that XLA never copies it.

XLA tiles the last two axes: up to 8 heads by 128 lanes, with two bfloat16 heads in each 32-bit
word. A copy brings some heads of a tile into VMEM as they are, and a strided load then takes one
row of words from each key. A lone bfloat16 head is stored as a plain matrix of keys.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, UInt32

from pallas_kernels.mode import interpreting
from pallas_kernels.tpu.common import LANES, MIB, SUBLANES, divide, round_up

# Padding a cache is worth its copy if it is small, or has few slots for each query.
_SMALL_CACHE = 16 * MIB
_SLOTS_PER_QUERY = 64


def refusal(cache: Array, tokens: int) -> str | None:
    kv_heads, width = cache.shape[2:]
    if kv_heads % SUBLANES and SUBLANES % kv_heads:
        return f"there must be 1, 2, 4 or a multiple of 8 key heads, got {kv_heads}"
    if width % (LANES // 2):
        return f"the width of a head must be a multiple of {LANES // 2}, got {width}"
    if kv_heads == 1 and cache.dtype == jnp.float32 and width > LANES:
        return f"XLA would rearrange a lone float32 key head wider than {LANES}, got {width}"
    return padding_refusal(cache, tokens)


def padding_refusal(cache: Array, tokens: int) -> str | None:
    pages, page_size, *_, width = cache.shape
    is_large = cache.size * cache.dtype.itemsize > _SMALL_CACHE
    if width % LANES and is_large and pages * page_size > _SLOTS_PER_QUERY * tokens:
        return (
            f"all of a cache of shape {cache.shape} would be copied for {tokens} queries; "
            f"pad it and the queries with zeros to a width of {round_up(width, LANES)}"
        )
    return None


def pad_lanes(x: Array) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANES)])


@dataclasses.dataclass(frozen=True)
class HeadLayout:
    tile: int  # heads in a tile of the cache
    packed: int  # heads in a word
    heads: int  # heads in a copy

    @classmethod
    def of(cls, cache: Any, heads: int) -> "HeadLayout":
        """For copies of as nearly `heads` heads, a power of two, as the cache allows."""
        tile, packed = min(cache.shape[2], SUBLANES), 4 // cache.dtype.itemsize
        return cls(tile, packed, min(max(heads, packed), tile))

    @property
    def is_matrix(self) -> bool:
        return self.tile < self.packed

    def view(self, cache: Float[Array, "P S G D"]) -> Array:
        """The cache with its axes in the order of its bytes."""
        cache = pad_lanes(cache)
        if self.is_matrix:
            return cache[:, :, 0]
        pages, page_size, kv_heads, width = cache.shape
        heads = (kv_heads // self.tile, self.tile // self.packed, self.packed)
        tiled = cache.reshape(pages, page_size, *heads, width // LANES, LANES)
        return jnp.moveaxis(tiled, 5, 3)

    def buffer(self, cache: Float[Array, "P S G D"], keys: int) -> Any:
        width = round_up(cache.shape[3], LANES)
        words = (width // LANES, self.heads // self.packed, self.packed, LANES)
        return pltpu.VMEM((2, keys, *((width,) if self.is_matrix else words)), cache.dtype)

    def source(self, view: Any, page: Any, keys: Any, head: Array) -> Any:
        """What to copy for the heads from `head`'s word on."""
        if self.is_matrix:
            return view.at[page, keys]
        tile = divide(head, self.tile)
        words = pl.ds(divide(head & (self.tile - 1), self.packed), self.heads // self.packed)
        return view.at[page, keys, tile, :, slice(None) if self.heads == self.tile else words]

    def read(self, buffer: Any, half: Array, head: Array) -> Float[Array, "keys D"]:
        """One of the copied heads, in float32."""
        if self.is_matrix:
            return buffer[half].astype(jnp.float32)
        bits = self.words(buffer, half, divide(head, self.packed))
        if self.packed == 2:
            bits = (bits >> (16 * (head & 1)).astype(jnp.uint32)) << 16
        return lax.bitcast_convert_type(bits, jnp.float32)

    def words(self, buffer: Any, half: Array, word: Any = 0) -> UInt32[Array, "keys D"]:
        """One of the copied rows of words, from each key."""
        _, keys, columns, words = buffer.shape[:4]
        stride = columns * words
        firsts = (half * (keys * stride) + word + column * words for column in range(columns))
        return jnp.concatenate([strided_words(buffer, at, keys, stride) for at in firsts], axis=1)


def strided_words(buffer: Any, first: Array, count: int, stride: int) -> UInt32[Array, "count 128"]:
    if not interpreting():
        rows = buffer.bitcast(jnp.uint32).reshape(2 * count * stride, LANES)
        return rows[pl.ds(first, count, stride), :]
    # The interpreter cannot recast a reference, so it recasts the half that is read.
    half, first = divmod(first, count * stride)
    rows = pltpu.bitcast(buffer[half], jnp.uint32).reshape(count, stride, LANES)
    return rows[:, first]

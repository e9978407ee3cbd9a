"""Grouped-query attention over a stream of pages: what the paged and the NSA kernels share.

The query heads of a key head, times the tokens of a tile, are the rows of one matrix. A block of
keys that all of a tile's queries see is not masked.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.tpu import head_layout
from pallas_kernels.tpu.common import LANES, MIB, SUBLANES, float_dot, iota, round_up, widen
from pallas_kernels.tpu.head_layout import HeadLayout
from pallas_kernels.tpu.page_stream import PageStream, Progress, Walk, page_refusal
from pallas_kernels.tpu.softmax import Softmax

_WIDEST_HEAD = 512
_MOST_SHARED = 256  # query heads of a key head
_BLOCK_BYTES = 2 * MIB


def refusal(q: Array, k_cache: Array, v_cache: Array) -> str | None:
    shared, width = q.shape[1] // k_cache.shape[2], max(k_cache.shape[3], v_cache.shape[3])
    if shared > _MOST_SHARED or width > _WIDEST_HEAD:
        return (
            f"at most {_MOST_SHARED} query heads for each key head, of width {_WIDEST_HEAD}, "
            f"fit VMEM, got {shared} and {width}"
        )
    reason = head_layout.refusal(k_cache, len(q)) or head_layout.refusal(v_cache, len(q))
    # Only a lone head's keys lie along the rows of a tile, where a copy must be aligned.
    return reason or (page_refusal(k_cache.shape[1]) if k_cache.shape[2] == 1 else None)


def key_bytes(k_cache: Array, v_cache: Array) -> int:
    """Of one head's key and value."""
    return sum(round_up(c.shape[3], LANES) * c.dtype.itemsize for c in (k_cache, v_cache))


def default_block_keys(k_cache: Array, v_cache: Array, heads: int) -> int:
    """Enough that the time of a block's copy hides the latencies of its products."""
    keys = _BLOCK_BYTES // (HeadLayout.of(k_cache, heads).heads * key_bytes(k_cache, v_cache))
    return min(max(1 << keys.bit_length() - 1, LANES), 1024)


@dataclasses.dataclass(frozen=True)
class Rows:
    """How queries become matrices: one for each tile of tokens and each key head."""

    tokens: int  # in a tile
    shared: int  # query heads of a key head
    per_token: int  # rows; those past `shared` are padding

    @property
    def count(self) -> int:
        return round_up(self.tokens * self.per_token, SUBLANES)

    def pack(self, q: Float[Array, "T N D"]) -> Float[Array, "tiles G rows D"]:
        q = head_layout.pad_lanes(q)
        q = q.reshape(len(q), -1, self.shared, q.shape[2])
        spare_heads = self.per_token - self.shared
        q = jnp.pad(q, ((0, -len(q) % self.tokens), (0, 0), (0, spare_heads), (0, 0)))
        q = lax.collapse(q.reshape(-1, self.tokens, *q.shape[1:]).swapaxes(1, 2), 2, 4)
        return jnp.pad(q, ((0, 0), (0, 0), (0, self.count - q.shape[2]), (0, 0)))

    def unpack(self, x: Float[Array, "tiles G rows ..."], tokens: int) -> Float[Array, "T N ..."]:
        x = x[:, :, : self.tokens * self.per_token]
        x = x.reshape(*x.shape[:2], self.tokens, self.per_token, *x.shape[3:]).swapaxes(1, 2)
        return lax.collapse(lax.collapse(x[:, :, :, : self.shared], 2, 4), 0, 2)[:tokens]


class Scratch(NamedTuple):
    buffers: tuple[Any, Any]  # for keys and for values
    progress: Progress
    softmax: Softmax

    @classmethod
    def of(
        cls, layout: HeadLayout, caches: tuple[Array, Array], keys: int, rows: tuple[int, int]
    ) -> "Scratch":
        buffers = layout.buffer(caches[0], keys), layout.buffer(caches[1], keys)
        return cls(buffers, Progress(), Softmax.scratch(rows, round_up(caches[1].shape[3], LANES)))

    def stream(self, layout: HeadLayout, views: Any, page_at: Callable[..., Any]) -> PageStream:
        page_size, block_keys = views[0].shape[1], self.buffers[0].shape[1]
        return PageStream(
            page_at,
            lambda page, keys, head: [layout.source(view, page, keys, head) for view in views],
            lambda half, keys: [buffer.at[half, keys] for buffer in self.buffers],
            self.progress,
            page_size,
            block_keys,
            # Long pages come in pieces, so that little outside a length or a window is read.
            piece=math.gcd(page_size, block_keys, LANES),
        )


class Sight(NamedTuple):
    """The keys start <= position < stop: scalars, or for each row and across the lanes."""

    start: Any  # None for all from the first
    stop: Array

    def sees(self, first: Array, shape: tuple[int, ...], axis: int) -> Bool[Array, "..."]:
        """Of the keys from `first` on, which lie along `axis`."""

        def edge(position: Array) -> Array:
            return widen(position - first, shape[1]) if position.ndim else position - first

        key = iota(shape, axis)
        is_before_stop = key < edge(self.stop)
        return is_before_stop if self.start is None else is_before_stop & (key >= edge(self.start))


def attend(
    walk: Walk,
    queries: Any,
    scratch: Scratch,
    layout: HeadLayout,
    *,
    scale: float,
    seen_by_all: Sight,
    seen_by_row: Sight | None = None,
    first_head: Any = 0,
    keep_logits: Callable[[Array, Array, Array], None] | None = None,
) -> Softmax:
    """Takes the walk with queries `[heads, rows, D]`, and returns the state of their softmax.

    Args:
        seen_by_row: None if all queries see the same keys.
        first_head: which of the copied key heads the first queries read.
        keep_logits: gets each head, block's position and masked logits.
    """
    heads, rows, _ = queries.shape
    block_keys, dtype = scratch.buffers[0].shape[1], scratch.buffers[0].dtype
    softmax = scratch.softmax.at(slice(None), slice(rows))
    softmax.reset()

    def attend_head(position: Array, half: Array, is_masked: bool, head: Array) -> None:
        keys, values = (layout.read(b, half, first_head + head) for b in scratch.buffers)
        logits = scale * float_dot(queries[head], keys.astype(dtype), transpose_rhs=True)
        state = softmax.at(head)
        if is_masked:
            is_seen = (seen_by_row or seen_by_all).sees(position, (rows, block_keys), 1)
            logits = jnp.where(is_seen, logits, -jnp.inf)
            # A weight of zero would not remove a NaN.
            if seen_by_row is None:
                values = jnp.where(seen_by_all.sees(position, values.shape, 0), values, 0)
            else:
                values = _set_aside_nonfinite(values, is_seen, state.weighted)
        if keep_logits is not None:
            keep_logits(head, position, logits)
        state.update(logits, values.astype(dtype), queries.dtype)

    def attend_block(position: Array, half: Array) -> None:
        def each_head(is_masked: bool) -> None:
            body = functools.partial(attend_head, position, half, is_masked)
            # With few rows, one head's products are too short to hide their own latency.
            pl.loop(0, heads, unroll=heads * rows <= LANES)(body)

        is_inner = position + block_keys <= seen_by_all.stop
        if seen_by_all.start is not None:
            is_inner &= position >= seen_by_all.start
        lax.cond(is_inner, lambda: each_head(False), lambda: each_head(True))

    walk(attend_block)
    return softmax


def _set_aside_nonfinite(
    values: Float32[Array, "keys V"], is_seen: Bool[Array, "rows keys"], weighted: Any
) -> Float32[Array, "keys V"]:
    """Replaces NaN and Inf by zero, and puts NaN in the sums of just the rows that see them."""
    is_finite = jnp.abs(values) < jnp.inf
    flags = jnp.where(is_seen, 1.0, 0.0), jnp.where(is_finite, 0.0, 1.0)
    hits = float_dot(*(flag.astype(jnp.bfloat16) for flag in flags))
    weighted[...] = jnp.where(hits > 0, jnp.nan, weighted[...])
    return jnp.where(is_finite, values, 0)


def store(softmax: Softmax, out: Any, lse: Any, first_lane: Any = 0, is_own: Any = None) -> None:
    """Fills `out[heads, rows, V]`, and a lane of `lse[rows, 128]` for each head.

    Rows where `is_own[rows, 128]` is false stay as they are.
    """

    @pl.loop(0, out.shape[0])
    def _(head: Array) -> None:
        mean, log_total = softmax.at(head).results()
        is_here = iota(lse.shape, 1) == first_lane + head
        if is_own is not None:
            is_here &= is_own
            mean = jnp.where(widen(is_own, mean.shape[1]), mean, out[head].astype(jnp.float32))
        out[head] = mean.astype(out.dtype)
        lse[...] = jnp.where(is_here, log_total, lse[...])

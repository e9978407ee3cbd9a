"""NSA's attention over selected blocks: each key head of each token has pages of its own.

Such a pair is an item. A copy takes only the item's head, or in bfloat16 the two in its word.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tpu import attention_core as core
from pallas_kernels.tpu.attention_core import Rows, Sight
from pallas_kernels.tpu.common import LANES, round_up
from pallas_kernels.tpu.head_layout import HeadLayout
from pallas_kernels.tpu.items import MOST_PAGES, Tiles, attend_each
from pallas_kernels.tpu.page_stream import Keys, Walk
from pallas_kernels.tpu.softmax import Softmax


def default_tiles(q: Array, k_cache: Array, v_cache: Array, cores: int) -> Tiles:
    items = pl.cdiv(len(q) * k_cache.shape[2], cores)
    return Tiles(core.default_block_keys(k_cache, v_cache, 1), min(items, LANES))


def refusal(q: Array, k_cache: Array, v_cache: Array, pages: Array) -> str | None:
    if pages.shape[2] > MOST_PAGES:
        return f"the {pages.shape[2]} pages that one query selects do not fit SMEM"
    return core.refusal(q, k_cache, v_cache)


@functools.partial(jax.jit, static_argnames=("scale", "tiles"))
def selected_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    pages: Int32[Array, "T G W"],
    lens: Int32[Array, "T G"],
    *,
    scale: float,
    tiles: Tiles,
) -> tuple[Float[Array, "T N V"], Float32[Array, "T N"]]:
    """The attention output and its log-sum-exp. Pages and lengths must be in range."""
    tokens, kv_heads, own_pages = pages.shape
    shared = q.shape[1] // kv_heads
    rows, layout, caches = Rows(1, shared, shared), HeadLayout.of(k_cache, 1), (k_cache, v_cache)
    block_keys = min(tiles.keys, round_up(own_pages * k_cache.shape[1], LANES))

    def attend(walk: Walk, keys: Keys, operands: Any, scratch: core.Scratch) -> Softmax:
        return core.attend(
            walk,
            operands[0],
            scratch,
            layout,
            scale=scale,
            seen_by_all=Sight(None, keys.stop),
            first_head=keys.head & (layout.heads - 1),
        )

    results = attend_each(
        lambda scratch, views, page_at: scratch.stream(layout, views, page_at),
        attend,
        lax.collapse(pages, 0, 2),
        lens.reshape(-1),
        (lax.collapse(rows.pack(q), 0, 2),),
        tuple(map(layout.view, caches)),
        core.Scratch.of(layout, caches, block_keys, (1, rows.count)),
        width=v_cache.shape[3],
        dtype=q.dtype,
        most_items=tiles.items,
        name="nsa_selected_attention",
        kv_heads=kv_heads,
    )
    out, lse = (rows.unpack(x.reshape(tokens, kv_heads, *x.shape[1:]), tokens) for x in results)
    return out, lse

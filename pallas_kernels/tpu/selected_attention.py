"""NSA's attention over selected blocks: each key head of each token has pages of its own.

Such a pair is an item. A grid step brings the pages of some items into SMEM and streams their keys,
one item after another. A copy takes only the item's head, or in bfloat16 the two in its word.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tpu import attention_core as core
from pallas_kernels.tpu import common
from pallas_kernels.tpu.attention_core import Rows, Sight
from pallas_kernels.tpu.common import LANES, round_up
from pallas_kernels.tpu.head_layout import HeadLayout
from pallas_kernels.tpu.page_stream import Keys, kept_in_hbm

_MOST_PAGES = 32768  # in a grid step, which has two such tables in SMEM
_MOST_ROWS = 2048  # in a grid step


@dataclasses.dataclass(frozen=True)
class Tiles:
    keys: int  # in a block
    items: int = LANES  # in a grid step, at most; each has a lane of the log-sum-exp

    def __post_init__(self) -> None:
        common.check_multiples(self, keys=LANES, items=1)


def default_tiles(q: Array, k_cache: Array, v_cache: Array, cores: int) -> Tiles:
    items = pl.cdiv(len(q) * k_cache.shape[2], cores)
    return Tiles(core.default_block_keys(k_cache, v_cache, 1), min(items, LANES))


def refusal(q: Array, k_cache: Array, v_cache: Array, pages: Array) -> str | None:
    if pages.shape[2] > _MOST_PAGES:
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
    (tokens, kv_heads, own_pages), width = pages.shape, v_cache.shape[3]
    shared = q.shape[1] // kv_heads
    rows, layout, caches = Rows(1, shared, shared), HeadLayout.of(k_cache, 1), (k_cache, v_cache)
    keys = min(tiles.keys, round_up(own_pages * k_cache.shape[1], LANES))
    most_items = min(tiles.items, LANES, _MOST_PAGES // own_pages, _MOST_ROWS // rows.count)
    items = common.even_block(lens.size, most_items, 1)
    steps = pl.cdiv(lens.size, items)

    def by_step(x: Array) -> Array:
        x = lax.collapse(x, 0, 2)
        x = jnp.pad(x, [(0, steps * items - len(x))] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(steps, items, *x.shape[1:])

    def by_token(x: Array) -> Array:
        x = lax.collapse(x, 0, 2)[: lens.size]
        return rows.unpack(x.reshape(tokens, kv_heads, *x.shape[1:]), tokens)

    def one_step(x: Any, **memory: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda i: (i,) + (0,) * (x.ndim - 1), **memory)

    tables = [by_step(x).reshape(steps, 1, -1) for x in (pages, lens)]
    queries = by_step(rows.pack(q))
    results = (
        jax.ShapeDtypeStruct((steps, items, rows.count, round_up(width, LANES)), q.dtype),
        jax.ShapeDtypeStruct((steps, rows.count, LANES), jnp.float32),
    )
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    out, lse = pl.pallas_call(
        functools.partial(_kernel, scale=scale, kv_heads=kv_heads, layout=layout),
        out_shape=results,
        grid=(steps,),
        in_specs=[
            *(one_step(table, memory_space=pltpu.SMEM) for table in tables),
            one_step(queries),
            (in_hbm, in_hbm),
        ],
        out_specs=tuple(map(one_step, results)),
        scratch_shapes=[core.Scratch.of(layout, caches, keys, (1, rows.count))],
        compiler_params=common.compiler_params(parallel=1, serial=0, disable_bounds_checks=True),
        name="nsa_selected_attention",
    )(*tables, queries, kept_in_hbm(tuple(map(layout.view, caches))))
    return by_token(out[..., :width]), by_token(lse[..., :items].swapaxes(1, 2))


def _kernel(
    pages: Any,
    lens: Any,
    queries: Any,
    views: Any,
    out: Any,
    lse: Any,
    scratch: core.Scratch,
    *,
    scale: float,
    kv_heads: int,
    layout: HeadLayout,
) -> None:
    items = lens.shape[1]
    first_item = pl.program_id(0) * items
    stream = scratch.stream(layout, views, lambda i: pages[0, i])

    def keys_of(item: Array) -> Keys:
        length = jnp.where(item < items, lens[0, jnp.minimum(item, items - 1)], 0)
        head = lax.rem(first_item + item, jnp.int32(kv_heads))
        return Keys(item * (pages.shape[1] // items), jnp.int32(0), length, head)

    @pl.loop(0, items)
    def _(item: Array) -> None:
        keys, own = keys_of(item), pl.ds(item, 1)
        softmax = core.attend(
            stream.open(keys, keys_of(item + 1), item == 0),
            queries.at[own],
            scratch,
            layout,
            scale=scale,
            seen_by_all=Sight(None, keys.stop),
            first_head=keys.head & (layout.heads - 1),
        )
        core.store(softmax, out.at[own], lse, first_lane=item)

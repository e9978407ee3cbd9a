"""Launches attention in which each item, a matrix of queries, has pages of its own.

A grid step brings the pages of some items into SMEM and streams their keys, one item after another.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tpu import attention_core as core
from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import LANES
from pallas_kernels.tpu.page_stream import Keys, PageStream, kept_in_hbm
from pallas_kernels.tpu.softmax import Softmax

MOST_PAGES = 32768  # in a grid step, which has two such tables in SMEM
_MOST_ROWS = 2048  # in a grid step


@dataclasses.dataclass(frozen=True)
class Tiles:
    keys: int  # in a block
    items: int = LANES  # in a grid step, at most; each has a lane of the log-sum-exp

    def __post_init__(self) -> None:
        common.check_multiples(self, keys=LANES, items=1)


def attend_each(
    stream_of: Callable[..., PageStream],
    attend: Callable[..., Softmax],
    pages: Int32[Array, "I W"],
    lens: Int32[Array, " I"],
    operands: tuple[Array, ...],
    views: Any,
    scratch: Any,
    *,
    width: int,
    dtype: DTypeLike,
    most_items: int,
    name: str,
    kv_heads: int = 1,
) -> tuple[Float[Array, "I rows width"], Float32[Array, "I rows"]]:
    """The output and its log-sum-exp. Pages and lengths must be in range.

    Args:
        stream_of: gets the scratch memory, the views and a function that reads the pages.
        attend: gets an item's walk, keys and operands `[1, ...]`, and the scratch memory.
        operands: with an entry for each item. The first is the queries, `[I, rows, D]`.
        views: of the caches, which stay in HBM.
        kv_heads: consecutive items read this many key heads in turn.
    """
    (count, own_pages), rows = pages.shape, operands[0].shape[1]
    most_items = min(most_items, LANES, MOST_PAGES // own_pages, _MOST_ROWS // rows)
    items = common.even_block(count, most_items, 1)
    steps = pl.cdiv(count, items)

    def kernel(pages: Any, lens: Any, operands: Any, views: Any, *refs: Any) -> None:
        out, lse, scratch = refs
        first_item = pl.program_id(0) * items
        stream = stream_of(scratch, views, lambda i: pages[0, i])

        def keys_of(item: Array) -> Keys:
            length = jnp.where(item < items, lens[0, jnp.minimum(item, items - 1)], 0)
            head = lax.rem(first_item + item, jnp.int32(kv_heads))
            return Keys(item * own_pages, jnp.int32(0), length, head)

        @pl.loop(0, items)
        def _(item: Array) -> None:
            keys, own = keys_of(item), pl.ds(item, 1)
            walk = stream.open(keys, keys_of(item + 1), item == 0)
            softmax = attend(walk, keys, [ref.at[own] for ref in operands], scratch)
            core.store(softmax, out.at[own], lse, first_lane=item)

    tables = [common.by_step(x, items).reshape(steps, 1, -1) for x in (pages, lens)]
    operands = tuple(common.by_step(x, items) for x in operands)
    results = (
        jax.ShapeDtypeStruct((steps, items, rows, common.round_up(width, LANES)), dtype),
        jax.ShapeDtypeStruct((steps, rows, LANES), jnp.float32),
    )
    out, lse = pl.pallas_call(
        kernel,
        out_shape=results,
        grid=(steps,),
        in_specs=[
            *(common.one_step(table, memory_space=pltpu.SMEM) for table in tables),
            tuple(map(common.one_step, operands)),
            jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), views),
        ],
        out_specs=tuple(map(common.one_step, results)),
        scratch_shapes=[scratch],
        compiler_params=common.compiler_params(parallel=1, serial=0, disable_bounds_checks=True),
        name=name,
    )(*tables, operands, kept_in_hbm(views))
    out, lse = out[..., :width], lse[..., :items].swapaxes(1, 2)
    return lax.collapse(out, 0, 2)[:count], lax.collapse(lse, 0, 2)[:count]

"""Where NSA's compressed entries lie, so that a page depends on no token after its end.

The ops read entries in pages of their own, here called *sheets*. An entry spans `block` tokens, so
a sheet's last entries need tokens from beyond the page in which its first ones start. Each page
therefore owns two consecutive sheets:

0. the sheet whose last token is in this page, which never changes again;
1. the unfinished sheet of the sequence that ends in this page.

Each step computes the unfinished sheet anew from the cached tokens. So a sequence can go on from
the end of any full page, even one that another sequence fills in the same step.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.nn.paging import StepPlan
from moe_jax.ops.indexing import on_any_sharding
from moe_jax.ops.xla.tiles import Compression

_SHEETS_IN_A_PAGE = 2


def sheets_for(num_pages: int, page_size: int, stride: int) -> tuple[int, int]:
    """How many sheets these pages own, and their size."""
    # Sheets are an axis of their own, since XLA copies a cache that is reshaped to be written.
    return _SHEETS_IN_A_PAGE * num_pages, _sheet_size(page_size, stride)


@dataclasses.dataclass(frozen=True)
class SheetPlan:
    """A step's sheets, and how many of each sequence's last tokens to compress into them."""

    table: Int[Array, "B W"]
    q_lens: Int[Array, " B"]
    num_tokens: int  # A bound on the sum of `q_lens`.

    @classmethod
    def of(cls, plan: StepPlan, page_size: int, block: int, stride: int) -> "SheetPlan":
        sizes: dict[str, Any] = {"page_size": page_size, "block": block, "stride": stride}
        table, q_lens = _table_and_lens(plan.block_table, plan.kv_lens, plan.q_lens, **sizes)
        tokens, most_repeated = len(plan.positions), (_sheet_size(page_size, stride) - 1) * stride
        return cls(table, q_lens, tokens + min(len(table), tokens) * most_repeated)


def _sheet_size(page_size: int, stride: int) -> int:
    """Rounded up, so that no two sheets end in one page."""
    return -(-page_size // stride)


@on_any_sharding
def _table_and_lens(
    block_table: Array,
    kv_lens: Array,
    q_lens: Array | None,
    *,
    page_size: int,
    block: int,
    stride: int,
) -> tuple[Array, Array]:
    size = _sheet_size(page_size, stride)
    width = -(-block_table.shape[1] * page_size // (size * stride))
    ends = (jnp.arange(1, width + 1, dtype=jnp.int32) * size - 1) * stride + block
    last_tokens = jnp.minimum(ends, kv_lens[:, None]) - 1
    pages = jnp.take_along_axis(block_table, last_tokens.clip(0) // page_size, axis=1)
    table = _SHEETS_IN_A_PAGE * pages + (ends > kv_lens[:, None])

    old_lens = (kv_lens - (1 if q_lens is None else q_lens)).clip(0)
    finished = Compression(block, stride).keys_in(old_lens) // size
    # From the token that completes the first entry of the sheet that was unfinished.
    starts = jnp.minimum(old_lens, finished * size * stride + block - 1)
    return table, jnp.where(kv_lens > old_lens, kv_lens - starts, 0)

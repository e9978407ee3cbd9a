"""Blocks of a paged cache, copied into one half of a buffer while the other half is used.

Pages are read only as far as the keys go. The last block of one run of keys fetches the first block
of the next, so the stream does not pause between sequences.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import aligned, count_of, divide

_PAGE_MULTIPLE = 16  # rows in a bfloat16 register
LONGEST_COPY = 512  # keys; a long page is read in pieces, and only as far as the length

# Calls its argument with each block's first position, and the half of the buffer that holds it.
Walk = Callable[[Callable[[Array, Array], None]], None]


def page_refusal(page_size: int) -> str | None:
    if page_size % _PAGE_MULTIPLE:
        return f"the page size must be a multiple of {_PAGE_MULTIPLE}, got {page_size}"
    return None


def table_refusal(table: Array, tokens: int, tile_tokens: int = 1) -> str | None:
    visits = min(tokens // tile_tokens + len(table), tokens)
    if 4 * (table.size + len(table)) + 16 * visits > common.SMEM_BUDGET:
        return f"a block table of shape {table.shape}, with {tokens} tokens, does not fit SMEM"
    return None


def kept_in_hbm(caches: Any) -> Any:
    """Or XLA may move all of a cache that fits into VMEM, and back, in every step."""
    return jax.tree.map(lambda x: pltpu.with_memory_space_constraint(x, pltpu.HBM), caches)


class Keys(NamedTuple):
    """The keys start <= position < stop of the sequence whose pages begin at `table_row`."""

    table_row: Array
    start: Array  # a multiple of the stream's piece
    stop: Array
    head: Any = 0  # the first key head to read

    def part(self, index: Array, parts: int, piece: int) -> "Keys":
        """One of several about equal parts."""
        share = count_of(self.stop - self.start, parts * piece) * piece
        start = self.start + index * share
        return self._replace(start=start, stop=jnp.minimum(start + share, self.stop))


class Progress(NamedTuple):
    """The scratch memory of a stream, by default over two caches."""

    arrived: Any = pltpu.SemaphoreType.DMA((2, 2))  # for each cache and half
    next_half: Any = pltpu.SMEM((1,), jnp.int32)


@dataclasses.dataclass(frozen=True)
class PageStream:
    page_at: Callable[[Array], Array]  # reads the flat block table
    sources: Callable[[Array, Any, Any], Sequence[Any]]  # of a page, a slice of keys and a head
    targets: Callable[[Array, Any], Sequence[Any]]  # of a half and a slice of keys
    progress: Progress
    page_size: int
    block_keys: int
    piece: int  # keys fetched at once: a part of a page, or whole pages; it divides the block

    def open(self, keys: Keys, next_keys: Keys, is_first: Array) -> Walk:
        """Unless there are no keys, the walk must be taken, once, before the next is opened."""
        next_half = self.progress.next_half
        blocks = count_of(keys.stop - keys.start, self.block_keys)

        @pl.when(is_first)
        def _() -> None:
            next_half[0] = 0
            self._start(keys, jnp.int32(0))

        first_half = next_half[0]
        next_half[0] = (first_half + blocks) & 1
        pl.when(blocks == 0)(lambda: self._start(next_keys, first_half))

        def walk(visit: Callable[[Array, Array], None]) -> None:
            @pl.loop(0, blocks)
            def _(block: Array) -> None:
                half = (first_half + block) & 1
                here = keys._replace(start=keys.start + block * self.block_keys)
                ahead = here._replace(start=here.start + self.block_keys)
                pick = functools.partial(jnp.where, block + 1 < blocks)
                self._start(jax.tree.map(pick, ahead, next_keys), 1 - half)
                self._wait(here, half)
                visit(here.start, half)

        return walk

    def _start(self, keys: Keys, half: Array) -> None:
        size = min(self.piece, self.page_size)

        def start(i: Array) -> None:
            position = keys.start + i * size
            page = divide(position, self.page_size)
            is_whole = size == self.page_size
            offset = 0 if is_whole else pl.multiple_of(position - page * self.page_size, size)
            sources = self.sources(
                self.page_at(keys.table_row + page), pl.ds(offset, size), keys.head
            )
            for copy in self._copies(sources, self.targets(half, aligned(i, size)), half):
                copy.start()

        def start_pages(i: Array) -> None:
            pages = self.piece // size
            pl.loop(0, pages, unroll=True)(lambda page: start(i * pages + page))

        pl.loop(0, self._pieces(keys))(start if size == self.piece else start_pages)

    def _wait(self, keys: Keys, half: Array) -> None:
        def wait_for(size: int) -> None:
            targets = self.targets(half, pl.ds(0, size))
            for copy in self._copies(targets, targets, half):
                copy.wait()

        # A semaphore counts bytes, so one wait serves a full block.
        pieces = self._pieces(keys)
        lax.cond(
            pieces == self.block_keys // self.piece,
            lambda: wait_for(self.block_keys),
            lambda: pl.loop(0, pieces)(lambda _: wait_for(self.piece)),
        )

    def _copies(self, sources: Sequence[Any], targets: Sequence[Any], half: Array) -> list[Any]:
        return [
            pltpu.make_async_copy(source, target, self.progress.arrived.at[cache, half])
            for cache, (source, target) in enumerate(zip(sources, targets, strict=True))
        ]

    def _pieces(self, keys: Keys) -> Array:
        return count_of(jnp.minimum(keys.stop - keys.start, self.block_keys), self.piece)

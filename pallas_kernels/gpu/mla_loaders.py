"""How blocks of 64 keys reach the MLA kernel's shared memory: page by page, or token by token.

A block has a "latent" part and a "rope" part, each with a ring of its own. Int8 latents' scales
come with the rope part.
"""

import abc
from typing import ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.gpu import gather
from pallas_kernels.gpu.attention_schedule import BLOCK, Piece
from pallas_kernels.gpu.warpgroup import Ref, Scalar, plgpu

Part = Literal["latent", "rope"]
CODE_TILE_BYTES = BLOCK


class Cache(NamedTuple):
    latent: Ref
    scales: Ref  # None unless the latents are int8
    rope: Ref
    table: Ref  # each sequence's pages, or each query's slots


class Ring(NamedTuple):
    sources: tuple[Ref, ...]
    buffers: tuple[Ref, ...]
    loaded: Ref


class Loader(abc.ABC):
    gathers: ClassVar[bool]

    def __init__(self, table: Ref, rings: dict[Part, Ring]) -> None:
        self.table, self.rings = table, rings
        self.page_size = self.page_size_of(rings["rope"].sources[0])

    @classmethod
    def page_size_of(cls, cache: Ref) -> int:
        """How many keys an entry of the table stands for."""
        return BLOCK if cls.gathers else cache.shape[1]

    def locate(self, block: Array) -> tuple[Array, Array]:
        """A block's column in the table and its offset in that page."""
        per_page = pl.cdiv(self.page_size, BLOCK)
        return lax.div(block, per_page), lax.rem(block, per_page) * BLOCK

    def _entry(self, sequence: Array, block: Array) -> tuple[Array, Array]:
        return sequence, jnp.minimum(self.locate(block)[0], self.table.shape[1] - 1)

    @abc.abstractmethod
    def look_up(self, sequence: Array, block: Array) -> Array:
        """A block's place in the cache. Asking early hides the load."""

    @abc.abstractmethod
    def fetch(self, part: Part, piece: Piece, place: Array, block: Array, stage: Scalar) -> None:
        """Starts to copy a part of a block, if the piece goes that far."""


class PageLoader(Loader):
    """A block lies in one page, and the TMA copies it and signals the barrier."""

    gathers = False

    def look_up(self, sequence: Array, block: Array) -> Array:
        pages = self.rings["rope"].sources[0].shape[0]
        return jnp.clip(self.table[self._entry(sequence, block)], 0, pages - 1)

    def fetch(self, part: Part, piece: Piece, place: Array, block: Array, stage: Scalar) -> None:
        sources, buffers, loaded = self.rings[part]

        @pl.when(block < piece.end_block)
        def _() -> None:
            keys = pl.ds(self.locate(block)[1], BLOCK)
            for source, buffer in zip(sources, buffers, strict=True):
                plgpu.copy_gmem_to_smem(source.at[place, keys], buffer.at[stage], loaded.at[stage])


class SlotLoader(Loader):
    """The table is `[queries, blocks, 64]` slots, and the caches have a row for each slot.

    Only the threads that start a gather can wait for it. So each fetch of latents, once started,
    waits for the fetches before it and signals their barriers. Keys past the length are zeros.
    """

    gathers = True

    def look_up(self, sequence: Array, block: Array) -> Array:
        return gather.ROW_NUMBERS.load(self.table.at[self._entry(sequence, block)])

    def fetch(self, part: Part, piece: Piece, place: Array, block: Array, stage: Scalar) -> None:
        sources, buffers = self.rings[part][:2]
        are_codes = buffers[0].dtype == jnp.int8

        @pl.when(block < piece.end_block)
        def _() -> None:
            count = piece.tile.keys - block * BLOCK
            tile_bytes = CODE_TILE_BYTES if are_codes else gather.LINE
            for source, buffer in zip(sources, buffers, strict=True):
                gather.gather_rows(source, place, count, buffer.at[stage], tile_bytes)

        gather.end_group()
        if part == "latent":
            gather.finish_earlier_groups()
            self._signal("latent", piece, block - 1)
            # Latents are fetched one block ahead of their rope keys, and codes two.
            self._signal("rope", piece, block - (2 if are_codes else 1))

    def _signal(self, part: Part, piece: Piece, block: Array) -> None:
        ring = self.rings[part]

        @pl.when((block >= piece.first_block) & (block < piece.end_block))
        def _() -> None:
            stage = lax.rem(block - piece.first_block, ring.buffers[0].shape[0])
            plgpu.barrier_arrive(ring.loaded.at[stage])

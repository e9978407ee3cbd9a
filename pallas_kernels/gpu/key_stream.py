"""The core of grouped-query attention: streams paged keys past tiles of queries.

A tile's rows are the query heads of one key head, times tokens. Each multiprocessor has one or two
teams, which are warpgroups with 64 or more rows each, and a copier. The copier walks the worker's
share of the schedule ahead of the teams, across tiles, and fills a ring with blocks of 64 keys of
that head alone. A block is put together from as many pages as it takes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.attention_merge import Rows
from pallas_kernels.gpu.attention_schedule import (
    BLOCK,
    Mask,
    Piece,
    Schedule,
    Shares,
    Tiling,
    make_schedule,
)
from pallas_kernels.gpu.warpgroup import MATRIX, Ref, plgpu

MOST_ROWS = 2 * BLOCK
_MOST_STAGES = 8
_TEAM_REGISTERS, _COPIER_REGISTERS = 224, 56


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call is laid out and shared."""

    schedule: Schedule
    block_table: Int32[Array, "B W"]
    mask: Mask
    tokens: int
    group: int  # query heads per key head
    teams: int
    team_rows: int
    is_packed: bool  # whether a tile may have several tokens

    @classmethod
    def of(
        cls,
        q: Float[Array, "T N D"],
        cache: Float[Array, "P S G D"],
        block_table: Int32[Array, "B W"] | Int32[Array, "T G W"],
        kv_lens: Int32[Array, " B"] | Int32[Array, "T G"],
        q_lens: Int32[Array, " B"] | None,
        *,
        max_q_len: int,
        mask: Mask,
        tiling: Tiling,
        most_team_rows: int = BLOCK,
    ) -> "Plan":
        """With a table for each key head, each of those is a sequence with one query."""
        (tokens, heads, _), (_, page_size, key_heads, _) = q.shape, cache.shape
        group = heads // key_heads
        if block_table.ndim == 3:
            tokens, key_heads = tokens * key_heads, 1
            block_table, kv_lens = lax.collapse(block_table, 0, 2), kv_lens.ravel()
        teams = 1 if max_q_len * group <= BLOCK else 2
        team_rows = min(max(pl.next_power_of_2(max_q_len * group) // 2, BLOCK), most_team_rows)
        schedule = make_schedule(
            jnp.clip(kv_lens, 0, mask.most_tokens(block_table.shape[1] * page_size)),
            q_lens,
            tokens=tokens,
            heads=group,
            tile_rows=teams * team_rows,
            page_size=BLOCK,
            mask=mask,
            workers=max(tiling.blocks // key_heads, 1),
            least_share=tiling.least_share,
        )
        is_packed = q_lens is not None
        strides = (1, tokens * group) if is_packed else (key_heads, group)
        schedule = dataclasses.replace(schedule, key_heads=key_heads, row_strides=strides)
        return cls(schedule, block_table, mask, tokens, group, teams, team_rows, is_packed)

    @property
    def rows(self) -> int:
        return self.tokens * self.schedule.key_heads * self.group

    def to_rows(self, x: Float[Array, "T N ..."]) -> Float[Array, "rows ..."]:
        """Brings each tile's rows together, and pads them to one team's."""
        x = x.reshape(self.tokens, -1, self.group, *x.shape[2:])
        x = lax.collapse(x.swapaxes(0, 1) if self.is_packed else x, 0, 3)
        return jnp.pad(x, [(0, max(self.team_rows - len(x), 0))] + [(0, 0)] * (x.ndim - 1))

    def by_token(self, x: Float[Array, "rows ..."], tokens: int) -> Float[Array, "T N ..."]:
        rest = x.shape[1:]
        if self.is_packed:
            x = x.reshape(-1, tokens, self.group, *rest).swapaxes(0, 1)
        return x.reshape(tokens, -1, *rest)


class _Inputs(NamedTuple):
    schedule: Schedule
    block_table: Ref
    queries: Ref
    caches: Sequence[Ref]


class _Ring(NamedTuple):
    blocks: Sequence[Ref]  # for each cache
    loaded: Ref
    released: Ref


class Worker:
    """One warpgroup's view of the call."""

    def __init__(self, plan: Plan, inputs: _Inputs, ring: _Ring) -> None:
        self.plan, self._inputs, self._ring = plan, inputs, ring
        self.index, self.key_head = lax.axis_index("worker"), lax.axis_index("key_head")
        self.team = lax.axis_index("team")
        self.blocks, self.stages = ring.blocks, ring.blocks[0].shape[0]
        self._shares = Shares(inputs.schedule)

    def piece(self, tile: Array) -> Piece:
        return self._shares.piece(self.index, tile)

    def first_row(self, piece: Piece) -> Array:
        """This team's, among the rows of its key head."""
        return piece.tile.first_row + self.team * self.plan.team_rows

    def rows(self, piece: Piece) -> Rows:
        held = self.plan.team_rows
        first = self.plan.schedule.address(piece.tile, self.key_head) + self.team * held
        remaining = piece.tile.end_row - self.first_row(piece)
        return Rows.at(first, remaining, self._inputs.queries.shape[0], held)

    def queries(self, rows: Rows) -> Array:
        ours = self._inputs.queries.at[pl.ds(rows.top, self.plan.team_rows)]
        return plgpu.load(ours, layout=MATRIX, optimized=False)

    def each_tile(self, visit: Callable[[Array, Array], Array]) -> Array:
        """`visit(tile, step)` returns the step after its blocks. Steps run round the ring."""
        first, end = self._shares.first_tile(self.index), self._shares.end_tile(self.index)
        return lax.fori_loop(first, end, visit, jnp.int32(0))

    def each_block(
        self, piece: Piece, step: Array, visit: Callable[[Array, Array, Any], Any], carry: Any
    ) -> tuple[Array, Any]:
        """Calls `visit(first key, stage, carry)`, which must have finished with the stage."""

        def consume(block: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            step, carry = state
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(self._ring.loaded.at[stage])
            carry = visit(block * BLOCK, stage, carry)
            plgpu.barrier_arrive(self._ring.released.at[stage])
            return step + 1, carry

        return lax.fori_loop(*_blocks_of(piece), consume, (step, carry))

    def copy_all(self, pages: int, page_size: int, cache_heads: int) -> None:
        ring, span = self._ring, _span(page_size)
        per_block, per_page = BLOCK // span, page_size // span

        def copy_tile(index: Array, step: Array) -> Array:
            piece = self.piece(index)
            sequence, last_span = piece.tile.sequence, lax.div(piece.tile.keys - 1, span)
            has_own_table = self.plan.schedule.key_heads < cache_heads
            head = lax.rem(sequence, cache_heads) if has_own_table else self.key_head

            def locate(number: Array) -> Array:
                number = jnp.minimum(number, last_span)  # L2 has it, and it is masked
                page = self._inputs.block_table[sequence, lax.div(number, per_page)]
                return (jnp.clip(page, 0, pages - 1) * per_page + lax.rem(number, per_page)) * span

            def copy_block(block: Array, step: Array) -> Array:
                stage = lax.rem(step, self.stages)
                slots = [locate(block * per_block + i) for i in range(per_block)]
                pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(ring.released.at[stage]))
                for cache, blocks in zip(self._inputs.caches, ring.blocks, strict=True):
                    columns = pl.ds(head * blocks.shape[2], blocks.shape[2])
                    for i, slot in enumerate(slots):
                        source = cache.at[pl.ds(slot, span), columns]
                        target = blocks.at[stage, pl.ds(i * span, span)]
                        plgpu.copy_gmem_to_smem(source, target, ring.loaded.at[stage])
                return step + 1

            return lax.fori_loop(*_blocks_of(piece), copy_block, step)

        used = jnp.minimum(self.each_tile(copy_tile), self.stages)
        # Pallas requires that no completed barrier is left unobserved.
        pl.loop(0, used)(lambda stage: plgpu.barrier_wait(ring.released.at[stage]))


def _blocks_of(piece: Piece) -> tuple[Array, Array]:
    return piece.tile.skipped + piece.first_block, piece.tile.skipped + piece.end_block


def _span(page_size: int) -> int:
    """How many keys one copy moves."""
    return math.gcd(page_size, BLOCK)


def stream_keys(
    attend: Callable[..., Array],
    plan: Plan,
    q: Float[Array, "T N D"],
    caches: Sequence[Float[Array, "P S G _"]],
    *operands: Array,
    out_type: Sequence[jax.ShapeDtypeStruct],
    scratch: Any,
    spare_blocks: int = 0,
    name: str,
) -> Sequence[Array]:
    """Runs `attend(worker, tile, step, *operands, *outputs, scratch)` in each team on each tile.

    The last cache's ring ends with `spare_blocks` that are the teams' to use.
    """
    pages, page_size, cache_heads, _ = caches[0].shape

    def buffers(stages: int) -> list[Any]:
        depths = [stages] * (len(caches) - 1) + [stages + spare_blocks]
        return [
            wg.operand_buffer((depth, BLOCK, cache.shape[3]), cache.dtype)
            for depth, cache in zip(depths, caches, strict=True)
        ]

    depths = range(1, _MOST_STAGES + 1)
    stages = max(n for n in depths if wg.fits_shared_memory((buffers(n), scratch), 1))
    copies = len(caches) * BLOCK // _span(page_size)
    ring = _Ring(
        buffers(stages),
        loaded=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        released=plgpu.Barrier(num_arrivals=plan.teams, num_barriers=stages),
    )

    def body(inputs: _Inputs, *refs: Any) -> None:
        worker = Worker(plan, inputs, refs[-1])

        def team() -> None:
            if plan.teams > 1:  # Two warpgroups have all the registers that they can address.
                plgpu.set_max_registers(_TEAM_REGISTERS, action="increase")
            worker.each_tile(lambda tile, step: attend(worker, tile, step, *refs[:-1]))

        def copier() -> None:
            if plan.teams > 1:
                plgpu.set_max_registers(_COPIER_REGISTERS, action="decrease")
            worker.copy_all(pages, page_size, cache_heads)

        lax.cond(worker.team == plan.teams, copier, team)

    flat = [cache.reshape(pages * page_size, -1) for cache in caches]
    return plgpu.kernel(
        body,
        out_type=tuple(out_type),
        scratch_types=[scratch, ring],
        grid=(plan.schedule.workers, plan.schedule.key_heads),
        grid_names=("worker", "key_head"),
        num_threads=plan.teams + 1,
        thread_name="team",
        kernel_name=name,
        compiler_params=wg.compiler_params(approx_math=True),
    )(_Inputs(plan.schedule, plan.block_table, plan.to_rows(q), flat), *operands)

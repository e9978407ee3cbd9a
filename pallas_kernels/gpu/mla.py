"""MLA attention on Hopper, over pages or chosen tokens, for decode and ragged prefill alike.

Each multiprocessor takes 64 rows (heads of queries) through its share of the keys, 64 at a time,
with three warpgroups working on successive blocks:

- The scorer keeps most of the queries in registers. That frees shared memory for a third block of
  latents in flight, and nearly halves what the score product reads from it. It writes the
  probabilities over the block's rope keys, which have the same shape and are no longer needed.
- Two summers each own half of the output's columns. The second also refills the rings.

A block is copied once and serves as both keys and values. With 16 heads three quarters of the rows
are padding, which costs nothing: the products still take less time than the copies.

Int8 latents arrive in a ring of their own. Once a summer has finished with its columns of a block,
it overwrites them with those of the block after next, widened. The scales come with the rope keys,
and the scorer applies them to the scores and the probabilities.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32, Shaped

from pallas_kernels.gpu import attention_schedule, softmax
from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.attention_merge import Rows, merge_pieces, result_types, store_piece
from pallas_kernels.gpu.attention_schedule import BLOCK, Mask, Piece, Schedule, Shares, Tiling
from pallas_kernels.gpu.mla_loaders import (
    CODE_TILE_BYTES,
    Cache,
    Loader,
    PageLoader,
    Part,
    Ring,
    SlotLoader,
)
from pallas_kernels.gpu.warpgroup import MATRIX, PER_ROW, Ref, Scalar, plgpu

LATENT_RANKS = (128, 256, 384, 512)
ROPE_WIDTH = BLOCK
_STAGES, _ROPE_STAGES = 3, 2
_INT8_STAGES = 2  # of codes, and of floats: together they take the room of three of floats
_SCORER_REGISTERS, _SUMMER_REGISTERS = 184, 160
# A thread takes eight adjacent values of every 16th row. They share one swizzled address, where
# MATRIX's dozen would not fit beside the sums.
_RUNS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, BLOCK), (4, 8))), warp_dims=(-4,), lane_dims=(-2, -3), vector_dim=-1
)


class _Inputs(NamedTuple):
    schedule: Schedule
    q_latent: Ref
    q_rope: Ref
    cache: Cache


class _Int8(NamedTuple):
    codes: Ref
    scales: Ref  # per rope stage
    codes_loaded: Ref


class _Shared(NamedTuple):
    latent: Ref
    rope: Ref  # then the probabilities
    queries: Ref  # the last 64 latent columns, for which no registers are left, and the rope
    statistics: Ref  # per rope stage: how much earlier sums shrink, and the denominator so far
    latent_loaded: Ref
    rope_loaded: Ref
    scored: Ref
    summed: Ref
    int8: _Int8 | None


def _rings(cache: Cache, shared: _Shared) -> dict[Part, Ring]:
    if (int8 := shared.int8) is None:
        return {
            "latent": Ring((cache.latent,), (shared.latent,), shared.latent_loaded),
            "rope": Ring((cache.rope,), (shared.rope,), shared.rope_loaded),
        }
    return {
        "latent": Ring((cache.latent,), (int8.codes,), int8.codes_loaded),
        "rope": Ring((cache.rope, cache.scales), (shared.rope, int8.scales), shared.rope_loaded),
    }


class _Worker:
    """One multiprocessor's view of the call."""

    def __init__(self, inputs: _Inputs, shared: _Shared, heads: int, loader: type[Loader]) -> None:
        self.inputs, self.shared, self.heads = inputs, shared, heads
        self.index, self.lane = lax.axis_index("worker"), lax.axis_index("lane")
        self.shares = Shares(inputs.schedule)
        self.first_tile = self.shares.first_tile(self.index)
        self.end_tile = self.shares.end_tile(self.index)
        self.rank = inputs.q_latent.shape[1]
        self.loader = loader(inputs.cache.table, _rings(inputs.cache, shared))

    def piece(self, tile: Scalar) -> Piece:
        return self.shares.piece(self.index, tile)

    def rows(self, piece: Piece) -> Rows:
        first = piece.tile.first_row + self.lane * BLOCK
        return Rows.at(first, piece.tile.end_row - first, self.inputs.q_latent.shape[0])

    def stages(self, step: Array) -> tuple[Array, Array]:
        return lax.rem(step, self.shared.latent.shape[0]), lax.rem(step, _ROPE_STAGES)

    def fill_rings(self, tile: Array) -> None:
        piece = self.piece(tile)
        blocks = [piece.first_block + stage for stage in range(self.shared.latent.shape[0])]
        places = [self.loader.look_up(piece.tile.sequence, block) for block in blocks]
        for stage, (place, block) in enumerate(zip(places, blocks, strict=True)):
            self.loader.fetch("latent", piece, place, block, stage)
            if stage < _ROPE_STAGES:
                self.loader.fetch("rope", piece, place, block, stage)

    def store(self, piece: Piece, value: Array, final: Ref, partial: Ref, *left: Scalar) -> None:
        place = (self.index, self.lane, pl.cdiv(self.heads, BLOCK))
        store_piece(piece, self.rows(piece), place, value, (final, partial), *left)


def _widen(worker: _Worker, piece: Piece, block: Array, stage: Scalar, half: Array) -> None:
    """Turns a summer's columns of a block of codes into floats, and has the codes replaced."""
    shared: Any = worker.shared
    codes, latent = shared.int8.codes.at[stage], shared.latent.at[stage]

    @pl.when(block < piece.end_block)
    def _() -> None:
        plgpu.barrier_wait(shared.int8.codes_loaded.at[stage])

        @pl.loop(0, worker.rank // 2 // BLOCK)
        def _(i: Array) -> None:
            columns = pl.ds(half * (worker.rank // 2) + i * BLOCK, BLOCK)
            latent[:, columns] = plgpu.load(codes.at[:, columns], layout=_RUNS).astype(latent.dtype)

        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.latent_loaded.at[stage])

        @pl.when(half == 1)
        def _() -> None:
            place = worker.loader.look_up(piece.tile.sequence, block + _INT8_STAGES)
            plgpu.barrier_wait(shared.latent_loaded.at[stage])
            worker.loader.fetch("latent", piece, place, block + _INT8_STAGES, stage)


def _times_scales(x: Float32[Array, "rows keys"], scales: Ref) -> Array:
    return x * wg.along_columns(plgpu.load(scales, layout=wg.PER_COLUMN, optimized=False), x.shape)


def _make_finite(values: Ref) -> None:
    """A weight of zero would not remove NaN. The rows that see one have it in their scores."""

    @pl.loop(0, values.shape[1] // BLOCK)
    def _(i: Array) -> None:
        part = values.at[:, pl.ds(i * BLOCK, BLOCK)]
        part[...] = softmax.finite(part[...])


def _score_tile(
    worker: _Worker, index: Array, lse: Ref, piece_lse: Ref, scale: float, causal: bool
) -> None:
    inputs, shared, piece = worker.inputs, worker.shared, worker.piece(index)
    top, page_size, gathers = worker.rows(piece).top, worker.loader.page_size, worker.loader.gathers
    square = (BLOCK, BLOCK)

    in_registers, rest = pl.ds(0, worker.rank - BLOCK), pl.ds(worker.rank - BLOCK, BLOCK)

    def load_queries(queries: Ref, *columns: Any) -> Array:
        return plgpu.load(queries.at[pl.ds(top, BLOCK), *columns], layout=MATRIX, optimized=False)

    q_rest, q_rope = load_queries(inputs.q_latent, rest), load_queries(inputs.q_rope)
    q_latent = load_queries(inputs.q_latent, in_registers)
    shared.queries[0], shared.queries[1] = q_rest, q_rope
    plgpu.commit_smem()
    row = top + softmax.row_numbers()
    visible = piece.tile.keys_at_token_zero + lax.div(row, worker.heads)
    first_sees = piece.tile.keys_at_token_zero + lax.div(piece.tile.first_row, worker.heads)

    def step(block: Array, state: softmax.State) -> softmax.State:
        stage, rope_stage = worker.stages(block - piece.first_block)
        latent, rope = shared.latent.at[stage], shared.rope.at[rope_stage]
        scales = None if shared.int8 is None else shared.int8.scales.at[rope_stage]

        def products(acc: Ref) -> Array:
            plgpu.wgmma(acc, q_latent, latent.at[:, in_registers].transpose((1, 0)))
            plgpu.wgmma(acc, shared.queries.at[0], latent.at[:, rest].transpose((1, 0)))
            if not gathers:
                plgpu.barrier_wait(shared.rope_loaded.at[rope_stage])
            if scales is None:
                add_rope(acc)
            return acc[...]

        def add_rope(acc: Ref) -> None:
            plgpu.wgmma(acc, shared.queries.at[1], rope.transpose((1, 0)))

        plgpu.barrier_wait(shared.latent_loaded.at[stage])
        if gathers:  # In the summer, this fence could wait for the gathers still in flight.
            plgpu.barrier_wait(shared.rope_loaded.at[rope_stage])
            plgpu.commit_smem()
        scores = pl.run_scoped(products, plgpu.ACC(square, jnp.float32))
        if scales is not None:
            scores = pl.run_state(add_rope)(plgpu.ACC.init(_times_scales(scores, scales)))

        column, offset = worker.loader.locate(block)
        position = column * page_size + offset
        valid = jnp.minimum(piece.tile.keys - position, page_size - offset)
        seen = jnp.minimum(visible - position, valid) if causal else valid
        scores = softmax.keep(softmax.in_bits(scores, scale), None, seen, -jnp.inf)
        state, weights, shrink = softmax.update(state, scores)
        if scales is not None:
            weights = softmax.keep(_times_scales(weights, scales), None, seen, 0)
        rope[...] = weights.astype(rope.dtype)
        shared.statistics[rope_stage, 0] = shrink
        shared.statistics[rope_stage, 1] = state.total
        if scales is None and not gathers:
            seen_by_all = jnp.minimum(first_sees - position, valid) if causal else valid
            pl.when(seen_by_all < BLOCK)(lambda: _make_finite(latent))
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.scored.at[rope_stage])
        return state

    state = lax.fori_loop(piece.first_block, piece.end_block, step, softmax.start())
    worker.store(worker.piece(index), softmax.log_sum_exp(state), lse, piece_lse)


def _sum_tile(worker: _Worker, index: Array, out: Ref, piece_out: Ref, half: Array) -> None:
    shared, piece = worker.shared, worker.piece(index)
    shape = (BLOCK, worker.rank // 2)
    left = half * shape[1]

    def step(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        stage, rope_stage = worker.stages(block - piece.first_block)
        places = [
            worker.loader.look_up(piece.tile.sequence, block + n) for n in (_ROPE_STAGES, _STAGES)
        ]
        plgpu.barrier_wait(shared.scored.at[rope_stage])
        shrink, total = (
            plgpu.load(shared.statistics.at[rope_stage, i], layout=PER_ROW, optimized=False)
            for i in range(2)
        )
        weights, values = (
            shared.rope.at[rope_stage],
            shared.latent.at[stage, :, pl.ds(left, shape[1])],
        )
        shrunk = plgpu.ACC.init(carry[0] * wg.along_rows(shrink, shape))
        sums = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))(shrunk)
        plgpu.barrier_arrive(shared.summed.at[rope_stage])

        @pl.when(half == 1)
        def _() -> None:
            plgpu.barrier_wait(shared.summed.at[rope_stage])
            worker.loader.fetch("rope", piece, places[0], block + _ROPE_STAGES, rope_stage)
            if shared.int8 is None:
                worker.loader.fetch("latent", piece, places[1], block + _STAGES, stage)

        if shared.int8 is not None:
            _widen(worker, piece, block + _INT8_STAGES, stage, half)
        return sums, total

    if shared.int8 is not None:
        first_blocks = pl.loop(0, _INT8_STAGES)
        first_blocks(lambda i: _widen(worker, piece, piece.first_block + i, i, half))
    start = wg.filled(shape, 0, MATRIX), wg.filled((BLOCK,), 0, PER_ROW)
    sums, total = lax.fori_loop(piece.first_block, piece.end_block, step, start)
    pl.when((half == 1) & (index + 1 < worker.end_tile))(lambda: worker.fill_rings(index + 1))
    result = softmax.normalize(sums, total)
    # The piece is read again, since the loop has no registers to hold it in.
    worker.store(worker.piece(index), result, out, piece_out, left)


def _attend(*refs: Any, heads: int, scale: float, causal: bool, loader: type[Loader]) -> None:
    inputs, out, lse, piece_out, piece_lse, shared = refs
    worker, role = _Worker(inputs, shared, heads, loader), lax.axis_index("role")
    each_tile = pl.loop(worker.first_tile, worker.end_tile)

    def scorer() -> None:
        plgpu.set_max_registers(_SCORER_REGISTERS, action="increase")
        each_tile(lambda i: _score_tile(worker, i, lse, piece_lse, scale, causal))

    def summer() -> None:
        plgpu.set_max_registers(_SUMMER_REGISTERS, action="decrease")
        has_work = worker.first_tile < worker.end_tile
        pl.when((role == 1) & has_work)(lambda: worker.fill_rings(worker.first_tile))
        each_tile(lambda i: _sum_tile(worker, i, out, piece_out, role))

    lax.cond(role == 2, scorer, summer)


def fits_32_bits(tokens: int, heads: int, sequences: int, pages: int, page_size: int) -> bool:
    """Whether the schedule's counters hold the most work that these shapes allow."""
    tile_rows = pl.cdiv(heads, BLOCK) * BLOCK
    tiles = attention_schedule.most_tiles(tokens, heads, sequences, tile_rows, packed=True)
    counts = (tokens * heads, tokens * (sequences + 1), pages * page_size)
    blocks = pages * pl.cdiv(page_size, BLOCK)
    return attention_schedule.fits_32_bits(max(tiles, tokens), blocks, *counts)


def mla_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Shaped[Array, "P S L"],
    latent_scales: Float32[Array, "P S"] | None,
    rope_cache: Float[Array, "P S R"],
    block_table: Int32[Array, "B pages"],
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"] | None,
    *,
    scale: float,
    causal: bool,
    tiling: Tiling,
) -> tuple[Float[Array, "T N L"], Float32[Array, "T N"]]:
    """The output and the log-sum-exp. All but int8 latents share a 16-bit dtype; 8 divides S."""
    cache = Cache(latent_cache, latent_scales, rope_cache, block_table)
    options: dict[str, Any] = {"scale": scale, "causal": causal, "tiling": tiling}
    return _attention(PageLoader, q_latent, q_rope, cache, kv_lens, q_lens, **options)


def mla_selected_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Shaped[Array, "P S L"],
    latent_scales: Float32[Array, "P S"] | None,
    rope_cache: Float[Array, "P S R"],
    slots: Int32[Array, "T K"],
    lens: Int32[Array, " T"],
    *,
    scale: float,
    tiling: Tiling,
) -> tuple[Float[Array, "T N L"], Float32[Array, "T N"]]:
    """Each query is a sequence of the first `lens` of its slots, which are all in range."""
    by_slot = jax.tree.map(
        lambda x: lax.collapse(x, 0, 2), (latent_cache, latent_scales, rope_cache)
    )
    table = jnp.pad(slots, ((0, 0), (0, -slots.shape[1] % BLOCK))).reshape(len(slots), -1, BLOCK)
    cache = Cache._make((*by_slot, table))
    options: dict[str, Any] = {"scale": scale, "causal": False, "tiling": tiling}
    return _attention(SlotLoader, q_latent, q_rope, cache, lens, None, **options)


def _attention(
    loader: type[Loader],
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    cache: Cache,
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"] | None,
    *,
    scale: float,
    causal: bool,
    tiling: Tiling,
) -> tuple[Float[Array, "T N L"], Float32[Array, "T N"]]:
    (tokens, heads, rank), dtype = q_latent.shape, q_latent.dtype
    page_size, causal = loader.page_size_of(cache.rope), causal and q_lens is not None
    # Lanes take 64 heads each through the same keys at the same time, so L2 serves all but one.
    lanes = pl.cdiv(heads, BLOCK)
    workers = max(tiling.blocks // lanes, 1)
    schedule = attention_schedule.make_schedule(
        jnp.clip(kv_lens, 0, cache.table.shape[1] * page_size),
        q_lens,
        tokens=tokens,
        heads=heads,
        tile_rows=lanes * BLOCK,
        page_size=page_size,
        mask=Mask(causal),
        workers=workers,
        least_share=tiling.least_share,
    )

    rows = tokens * heads
    latent_rows, rope_rows = [
        jnp.pad(q.reshape(rows, -1), ((0, max(BLOCK - rows, 0)), (0, 0)))
        for q in (q_latent, q_rope)
    ]
    stages, arrivals, int8 = _STAGES, 1, None
    if cache.scales is not None:
        stages, arrivals = _INT8_STAGES, 2  # both summers; copies of rope keys and of scales
        int8 = _Int8(
            codes=wg.operand_buffer((stages, BLOCK, rank), jnp.int8, tile_bytes=CODE_TILE_BYTES),
            scales=plgpu.SMEM((_ROPE_STAGES, BLOCK), jnp.float32),
            codes_loaded=plgpu.Barrier(num_barriers=stages),
        )
    shared = _Shared(
        latent=wg.operand_buffer((stages, BLOCK, rank), dtype),
        rope=wg.operand_buffer((_ROPE_STAGES, BLOCK, ROPE_WIDTH), dtype),
        queries=wg.operand_buffer((2, BLOCK, BLOCK), dtype),
        statistics=plgpu.SMEM((_ROPE_STAGES, 2, BLOCK), jnp.float32),
        latent_loaded=plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages),
        rope_loaded=plgpu.Barrier(
            num_arrivals=1 if loader.gathers else arrivals, num_barriers=_ROPE_STAGES
        ),
        scored=plgpu.Barrier(num_barriers=_ROPE_STAGES),
        summed=plgpu.Barrier(num_arrivals=2, num_barriers=_ROPE_STAGES),
        int8=int8,
    )
    results = plgpu.kernel(
        functools.partial(_attend, heads=heads, scale=scale, causal=causal, loader=loader),
        out_type=result_types(schedule, rows, lanes * BLOCK, rank, dtype),
        scratch_types=[shared],
        grid=(workers, lanes),
        grid_names=("worker", "lane"),
        num_threads=3,
        thread_name="role",
        kernel_name="mla_attention",
        compiler_params=wg.compiler_params(approx_math=True),
    )(_Inputs(schedule, latent_rows, rope_rows, cache))
    out, lse = merge_pieces(schedule, *results)
    return out.reshape(q_latent.shape), lse.reshape(tokens, heads)

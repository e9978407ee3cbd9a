"""DeepSeek Sparse Attention's indexer: scores paged keys, and gives each query's best tokens.

A grid step has a tile of queries. Those of one sequence are a run, which reads its keys once and
keeps their scores in VMEM. Rows are ordered by head, so the sum over heads adds whole registers.
A run of one query, as in decode, has only its own heads as rows.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tpu import common, head_layout
from pallas_kernels.tpu.common import LANES, SUBLANES, by_step, count_of, divide, iota, round_up
from pallas_kernels.tpu.page_stream import (
    LONGEST_COPY,
    Keys,
    PageStream,
    Progress,
    Walk,
    kept_in_hbm,
    page_refusal,
    table_refusal,
)
from pallas_kernels.tpu.token_ranks import SQUARE, Ranks

_STEP = SUBLANES * LANES  # keys in a product; one query's scores for them fill a register
_MOST_HEADS, _WIDEST_HEAD, _MOST_CHOSEN = 128, 128, 8192
_RANK_BYTES = 32 * common.MIB


@dataclasses.dataclass(frozen=True)
class Tiles:
    queries: int  # in a grid step, at most
    keys: int = 4096  # in a block

    def __post_init__(self) -> None:
        common.check_multiples(self, queries=1, keys=_STEP)


def default_tiles(q: Array, cores: int) -> Tiles:
    tokens, heads, _ = q.shape
    return Tiles(min(pl.cdiv(tokens, cores), 16 if heads <= 64 else 8))


def refusal(q: Array, k_cache: Array, table: Array, top_k: int) -> str | None:
    (tokens, heads, width), capacity = q.shape, table.shape[1] * k_cache.shape[1]
    if heads > _MOST_HEADS or width > _WIDEST_HEAD or top_k > _MOST_CHOSEN:
        return (
            f"at most {_MOST_HEADS} heads of width {_WIDEST_HEAD} and a top_k of {_MOST_CHOSEN} "
            f"fit VMEM, got {heads}, {width} and {top_k}"
        )
    if 4 * capacity > _RANK_BYTES:
        return f"one query's scores for {capacity} tokens do not fit VMEM"
    reason = page_refusal(k_cache.shape[1]) or head_layout.padding_refusal(k_cache, tokens)
    return reason or table_refusal(table, 0)


class _Runs(NamedTuple):
    """For each query of a tile, where in the tile its run ends, and the keys that the run reads."""

    end: Any
    table_row: Any
    start: Any
    stop: Any


class _Rows(NamedTuple):
    q: Any
    weights: Any  # repeated across the lanes


@functools.partial(jax.jit, static_argnames=("top_k", "max_q_len", "tiles"))
def choose_tokens(
    q: Float[Array, "T J D"],
    weights: Float32[Array, "T J"],
    k_cache: Float[Array, "P S D"],
    block_table: Int32[Array, "B pages"],
    sequences: Int32[Array, " T"],
    starts: Int32[Array, " T"],
    stops: Int32[Array, " T"],
    *,
    top_k: int,
    max_q_len: int,
    tiles: Tiles,
) -> Int32[Array, "T top_k"]:
    """Each query's best positions with start <= position < stop, ascending and then -1.

    `sequences` must ascend, and all three must be in range.
    """
    (tokens, heads, _), (pages, page_size, _) = q.shape, k_cache.shape
    capacity = round_up(block_table.shape[1] * page_size, SQUARE)
    piece = math.gcd(page_size, LONGEST_COPY)
    fitting = _RANK_BYTES // (4 * capacity) // SUBLANES * SUBLANES
    has_runs = max_q_len > 1 and fitting > 0
    tile = min(tiles.queries, tokens)
    if has_runs:
        tile = min(round_up(min(tile, max_q_len), SUBLANES), fitting)

    # A query that sees no more than top_k tokens takes them all, and needs no scores.
    all_seen = starts[:, None] + jnp.arange(top_k, dtype=jnp.int32)
    all_seen = jnp.where(all_seen < stops[:, None], all_seen, -1)
    chooses = stops - starts > top_k
    starts, stops = (by_step(jnp.where(chooses, x, 0), tile) for x in (starts, stops))
    runs = _runs(by_step(sequences * block_table.shape[1], tile), starts, stops, piece, has_runs)
    bounds = _across_lanes(starts), _across_lanes(stops)

    rows = _Rows(by_step(head_layout.pad_lanes(q), tile), _across_lanes(by_step(weights, tile)))
    padding = ((0, 0), (0, 0), (0, -heads % SUBLANES), (0, 0))
    by_query = jax.tree.map(lambda x: jnp.pad(x, padding), rows)
    by_head = jax.tree.map(lambda x: lax.collapse(x.swapaxes(1, 2), 1, 3), rows)
    operands = (bounds, by_query, by_head if has_runs else None)
    k_cache = head_layout.pad_lanes(k_cache)
    result = jax.ShapeDtypeStruct((len(runs.end), tile, round_up(top_k, LANES)), jnp.int32)
    best = pl.pallas_call(
        functools.partial(_kernel, heads=heads, top_k=top_k, piece=piece),
        out_shape=result,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(runs.end),),
            in_specs=[
                jax.tree.map(functools.partial(common.one_step, memory_space=pltpu.SMEM), runs),
                *jax.tree.map(common.one_step, operands),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=common.one_step(result),
            scratch_shapes=[
                pltpu.VMEM((2, tiles.keys, k_cache.shape[2]), k_cache.dtype),
                Progress(pltpu.SemaphoreType.DMA((1, 2))),
                pltpu.VMEM((capacity // LANES * (tile if has_runs else 1), LANES), jnp.int32),
            ],
        ),
        # Pages are clipped here, so each DMA can do without its own check.
        compiler_params=common.compiler_params(parallel=1, serial=0, disable_bounds_checks=True),
        name="choose_tokens",
    )(jnp.clip(block_table, 0, pages - 1).reshape(-1), runs, *operands, kept_in_hbm(k_cache))
    return jnp.where(chooses[:, None], lax.collapse(best, 0, 2)[:tokens, :top_k], all_seen)


def _across_lanes(x: Array) -> Array:
    return jnp.broadcast_to(x[..., None], (*x.shape, LANES))


def _runs(table_rows: Array, starts: Array, stops: Array, piece: int, has_runs: bool) -> _Runs:
    """From arrays `[tiles, queries]`. A query with a stop of 0 is alone, and reads nothing."""
    query = jnp.arange(stops.shape[1], dtype=jnp.int32)
    is_alike = (table_rows[..., None] == table_rows[:, None]) & has_runs
    is_alike &= (stops[..., None] > 0) & (stops[:, None] > 0)
    is_alike |= query[:, None] == query
    runs = _Runs(
        end=jnp.where(is_alike, query + 1, 0).max(axis=2),
        table_row=table_rows,
        start=jnp.where(is_alike, starts[:, None], starts[..., None]).min(axis=2) // piece * piece,
        stop=jnp.where(is_alike, stops[:, None], 0).max(axis=2),
    )
    return _Runs(*(x[:, None] for x in runs))


def _kernel(
    table: Any,
    runs: _Runs,
    bounds: Any,
    by_query: _Rows,
    by_head: _Rows | None,
    cache: Any,
    out: Any,
    buffer: Any,
    progress: Progress,
    rank_rows: Any,
    *,
    heads: int,
    top_k: int,
    piece: int,
) -> None:
    tile, block_keys = out.shape[0], buffer.shape[1]
    stream = PageStream(
        lambda i: table[i],
        lambda page, keys, _: [cache.at[page, keys]],
        lambda half, keys: [buffer.at[half, keys]],
        progress,
        cache.shape[1],
        block_keys,
        piece,
    )

    def keys_of(query: Array) -> Keys:
        keys = Keys(*(ref[0, jnp.minimum(query, tile - 1)] for ref in runs[1:]))
        return keys._replace(stop=jnp.where(query < tile, keys.stop, 0))

    def mark_best(walk: Walk, keys: Keys, rows: _Rows, starts: Array, stops: Array) -> Ranks:
        """Its keys count from the first that the run reads."""
        ranks = Ranks(rank_rows, len(stops), keys.stop - keys.start)
        ranks.clear_end()

        def score_block(position: Array, half: Array) -> None:
            @pl.loop(0, count_of(jnp.minimum(keys.stop - position, block_keys), _STEP))
            def _(step: Array) -> None:
                scores = _scores(rows, buffer[half, common.aligned(step, _STEP)], heads, len(stops))
                index = divide(position - keys.start, _STEP) + step
                ranks.store(index, scores, starts - keys.start, stops - keys.start)

        walk(score_block)
        ranks.mark_best(top_k)
        return ranks

    def take_run(first: Array) -> Array:
        end, keys = runs.end[0, first], keys_of(first)
        walk = stream.open(keys, keys_of(end), first == 0)

        @pl.when((end == first + 1) & (keys.stop > 0))
        def alone() -> None:
            own = pl.ds(first, 1)
            rows = _Rows(*(ref.at[first] for ref in by_query))
            ranks = mark_best(walk, keys, rows, *(ref[own, :] for ref in bounds))
            out[own, :] = keys.start + ranks.marked_keys(0, out.shape[1])

        def together(rows: _Rows) -> None:
            query = iota((tile, LANES), 0)
            is_own = (first <= query) & (query < end)
            ranks = mark_best(walk, keys, rows, *(jnp.where(is_own, ref[...], 0) for ref in bounds))

            @pl.loop(first, end)
            def _(query: Array) -> None:
                out[pl.ds(query, 1), :] = keys.start + ranks.marked_keys(query, out.shape[1])

        if by_head is not None:
            pl.when(end > first + 1)(functools.partial(together, by_head))
        return end

    lax.while_loop(lambda first: first < tile, take_run, jnp.int32(0))


def _scores(
    rows: _Rows, keys: Float[Array, "keys D"], heads: int, queries: int
) -> Float32[Array, "queries keys"]:
    dots = common.float_dot(rows.q[...], keys, transpose_rhs=True)
    # The maximum of a NaN and zero is not NaN everywhere.
    terms = jnp.where(dots < 0, 0, dots) * common.widen(rows.weights[...], len(keys))
    if queries > 1:
        return jnp.sum(terms.reshape(heads, queries, -1), axis=0)
    if len(terms) > heads:  # An infinite key would make NaN of the padding.
        terms = jnp.where(iota(terms.shape, 0) < heads, terms, 0)
    return jnp.sum(terms, axis=0, keepdims=True)

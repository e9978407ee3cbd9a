"""Paged grouped-query attention, for decode and ragged prefill, over tokens or NSA's entries.

A grid step takes one sequence's queries in one tile of tokens through the keys that they see.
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
from jaxtyping import Array, Float, Int32

from pallas_kernels.tpu import attention_core as core
from pallas_kernels.tpu import block_selection, common
from pallas_kernels.tpu.attention_core import Rows, Sight
from pallas_kernels.tpu.block_selection import Selection
from pallas_kernels.tpu.common import LANES, SUBLANES, Visits, divide, iota, round_up
from pallas_kernels.tpu.head_layout import HeadLayout
from pallas_kernels.tpu.page_stream import Keys, kept_in_hbm, table_refusal
from pallas_kernels.tpu.softmax import merge


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Upper limits; `Plan.of` lowers the first three to what the call needs and VMEM holds."""

    keys: int  # in a block
    rows: int = 512  # tokens times the query heads of a key head
    heads: int = SUBLANES  # key heads in a grid step; cores can share them out with no merge
    key_splits: int = 1  # parts of each sequence, for separate cores, merged by log-sum-exp

    def __post_init__(self) -> None:
        common.check_multiples(self, keys=LANES, rows=SUBLANES, heads=1, key_splits=1)
        if SUBLANES % self.heads:
            raise ValueError(f"tile size heads={self.heads} is not 1, 2, 4 or 8")


@dataclasses.dataclass(frozen=True)
class Rule:
    scale: float
    max_q_len: int
    causal: bool = True
    window: int | None = None
    selection: Selection | None = None  # if the keys are compressed entries


def is_decode(q: Array, k_cache: Array, max_q_len: int) -> bool:
    return max_q_len == 1 or max_q_len * q.shape[1] // k_cache.shape[2] <= LANES // 2


def default_tiles(q: Array, k_cache: Array, v_cache: Array, rule: Rule, cores: int) -> Tiles:
    kv_heads, decode = k_cache.shape[2], is_decode(q, k_cache, rule.max_q_len)
    heads = HeadLayout.of(k_cache, min(kv_heads // cores, SUBLANES)).heads
    splits = 1
    if rule.selection is None and (decode or kv_heads < heads * cores):
        heads, splits = SUBLANES, cores
    keys = core.default_block_keys(k_cache, v_cache, heads) if decode else 512
    return Tiles(keys, heads=math.gcd(heads, SUBLANES), key_splits=splits)


def refusal(q: Array, k_cache: Array, v_cache: Array, table: Array, rule: Rule) -> str | None:
    if reason := core.refusal(q, k_cache, v_cache) or (rule.selection and rule.selection.refusal()):
        return reason
    plan = Plan.of(q, k_cache, v_cache, table, rule, default_tiles(q, k_cache, v_cache, rule, 1))
    if plan.nbytes > common.VMEM_BUDGET:
        return f"one token's logits for {table.shape[1] * k_cache.shape[1]} entries do not fit VMEM"
    return table_refusal(table, len(q), plan.rows.tokens)


class Plan(NamedTuple):
    rows: Rows
    layout: HeadLayout
    keys: int
    selection: block_selection.Scratch | None
    nbytes: int

    @classmethod
    def of(
        cls, q: Array, k_cache: Array, v_cache: Array, table: Array, rule: Rule, tiles: Tiles
    ) -> "Plan":
        """Gives up key heads first, since that leaves the matrices as large."""
        shared, capacity = q.shape[1] // k_cache.shape[2], table.shape[1] * k_cache.shape[1]
        per_token = round_up(shared, SUBLANES) if rule.selection else shared
        tokens = max(min(tiles.rows // per_token, rule.max_q_len), 1)
        keys = min(tiles.keys, round_up(capacity, LANES))
        layout = HeadLayout.of(k_cache, tiles.heads)
        # A row has queries and results, both double-buffered, and the state of its softmax.
        row_bytes = 4 * (2 * q.shape[2] + 3 * v_cache.shape[3] + 2 * LANES)
        while True:
            whole = _window_rows(per_token) // per_token
            rows = Rows(tokens // whole * whole or tokens, shared, per_token)
            selection = None
            if rule.selection:
                sizes = (layout.heads, capacity, keys)
                selection = block_selection.Scratch.of(rule.selection, rows, *sizes)
            head_bytes = rows.count * row_bytes + 2 * keys * core.key_bytes(k_cache, v_cache)
            nbytes = layout.heads * head_bytes + (selection.nbytes if selection else 0)
            narrower = HeadLayout.of(k_cache, layout.heads // 2)
            if nbytes <= common.VMEM_BUDGET or (narrower == layout and tokens == 1):
                return cls(rows, layout, keys, selection, nbytes)
            layout, tokens = narrower, tokens // 2 if narrower == layout else tokens


def _window_rows(per_token: int) -> int:
    """The fewest rows that are both whole tokens and whole bfloat16 registers."""
    return math.lcm(per_token, 2 * SUBLANES)


class _Results(NamedTuple):
    out: Any
    lse: Any
    blocks: Any


@functools.partial(jax.jit, static_argnames=("rule", "tiles"))
def paged_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    block_table: Int32[Array, "B pages"],
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"],
    *,
    rule: Rule,
    tiles: Tiles,
) -> tuple[Array, ...]:
    """The output and its log-sum-exp, and with a selection the blocks `[T, G, num_selected]`."""
    tokens, (pages, page_size, kv_heads, width) = len(q), v_cache.shape
    if rule.selection and tiles.key_splits > 1:
        raise ValueError(
            f"blocks are selected among all keys, so not key_splits={tiles.key_splits}"
        )
    rows, layout, keys, selection, _ = Plan.of(q, k_cache, v_cache, block_table, rule, tiles)
    queries, heads = rows.pack(q), layout.heads
    head_splits = kv_heads // heads

    visits, steps = common.plan_visits(q_lens, tokens, rows.tokens)
    capacity = block_table.shape[1] * page_size
    longest = rule.selection.most_tokens(capacity) if rule.selection else capacity
    table = jnp.clip(block_table, 0, pages - 1).reshape(-1)

    def result(dtype: Any, *block: int) -> tuple[Any, pl.BlockSpec]:
        shape = (tiles.key_splits, len(queries), head_splits, *block)
        corner = (0,) * len(block)
        return jax.ShapeDtypeStruct(shape, dtype), pl.BlockSpec(
            (None, None, None, *block), lambda s, h, i, v, *_: (s, v.tile[i], h, *corner)
        )

    out_dtype = jnp.float32 if tiles.key_splits > 1 else q.dtype
    shapes, specs = zip(
        result(out_dtype, heads, rows.count, round_up(width, LANES)),
        result(jnp.float32, rows.count, LANES),
        result(jnp.int32, *selection.shares.shape[:2], LANES) if selection else (None, None),
        strict=True,
    )
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    query_spec = pl.BlockSpec(
        (None, heads, *queries.shape[2:]), lambda _, h, i, v, *__: (v.tile[i], h, 0, 0)
    )
    caches = (k_cache, v_cache)
    views = kept_in_hbm(tuple(map(layout.view, caches)))
    out, lse, blocks = pl.pallas_call(
        functools.partial(_kernel, rule=rule, rows=rows, layout=layout, splits=tiles.key_splits),
        out_shape=[_Results(*shapes)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(tiles.key_splits, head_splits, steps),
            in_specs=[query_spec, (in_hbm, in_hbm)],
            out_specs=[_Results(*specs)],
            scratch_shapes=[core.Scratch.of(layout, caches, keys, (heads, rows.count)), selection],
        ),
        # Pages and lengths are clipped, so each DMA can do without its own check.
        compiler_params=common.compiler_params(parallel=2, serial=1, disable_bounds_checks=True),
        name="nsa_compressed_attention" if selection else "paged_attention",
    )(visits, jnp.clip(kv_lens, 0, longest), table, queries, views)[0]

    out, lse = merge(out[..., :width], lse[..., :heads].swapaxes(3, 4))
    out, lse = (rows.unpack(lax.collapse(x, 1, 3), tokens) for x in (out.astype(q.dtype), lse))
    if rule.selection is None:
        return out, lse
    blocks = lax.collapse(blocks[0, ..., : rows.tokens, : rule.selection.num_selected], 1, 3)
    return out, lse, lax.collapse(blocks.swapaxes(1, 2), 0, 2)[:tokens]


class _Visit(NamedTuple):
    """A sequence's tokens start <= token < end of a tile."""

    start: Array
    end: Array
    origin: Array  # the position in the sequence of the tile's token 0
    kv_len: Array

    def sight(self, token: Array, rule: Rule) -> Sight:
        stop = self.origin + token + 1 if rule.causal else self.kv_len
        if rule.selection:
            return Sight(None, rule.selection.entries_in(stop))
        return Sight(rule.window and jnp.maximum(stop - rule.window, 0), stop)

    def owns(self, token: Array) -> Array:
        return (self.start <= token) & (token < self.end)


def _kernel(
    visits: Visits,
    kv_lens: Any,
    table: Any,
    queries: Any,
    views: Any,
    results: _Results,
    scratch: core.Scratch,
    selection: block_selection.Scratch | None,
    *,
    rule: Rule,
    rows: Rows,
    layout: HeadLayout,
    splits: int,
) -> None:
    split, head_split, step = (pl.program_id(axis) for axis in range(3))
    stream = scratch.stream(layout, views, lambda i: table[i])

    def read_visit(step: Array) -> tuple[_Visit, Keys]:
        sequence, tile_start = visits.group[step], visits.tile[step] * rows.tokens
        start, end = visits.start[step] - tile_start, visits.end[step] - tile_start
        kv_len = kv_lens[sequence]
        visit = _Visit(jnp.maximum(start, 0), jnp.minimum(end, rows.tokens), kv_len - end, kv_len)
        first, stop = visit.sight(visit.start, rule).start, visit.sight(visit.end - 1, rule).stop
        keys = Keys(
            table_row=sequence * (table.shape[0] // kv_lens.shape[0]),
            start=jnp.int32(0) if first is None else divide(first, stream.piece) * stream.piece,
            stop=jnp.where(visit.end > visit.start, stop, 0),
            head=head_split * layout.heads,
        )
        return visit, keys if splits == 1 else keys.part(split, splits, stream.piece)

    visit, keys = read_visit(step)
    walk = stream.open(keys, read_visit(step + 1)[1], step == 0)

    def within_keys(sight: Sight) -> Sight:
        return sight._replace(stop=jnp.minimum(sight.stop, keys.stop))

    def attend(first_row: Any, count: int, *, is_one_token: bool) -> None:
        token = divide(first_row + iota((count, LANES), 0), rows.per_token)
        first, last = (visit.sight(t, rule) for t in (visit.start, visit.end - 1))
        is_alike = is_one_token or not rule.causal
        window = pl.ds(first_row, count)
        softmax = core.attend(
            walk,
            queries.at[:, window],
            scratch,
            layout,
            scale=rule.scale,
            seen_by_all=within_keys(Sight(last.start, first.stop)),
            seen_by_row=None if is_alike else within_keys(visit.sight(token, rule)),
            keep_logits=selection.keep_logits if selection else None,
        )
        is_own = visit.owns(token) if rows.tokens > 1 else None
        core.store(softmax, results.out.at[:, window], results.lse.at[window], is_own=is_own)
        if rule.selection and selection:
            best = block_selection.select(
                rule.selection, rows, selection, softmax, keys.stop, visit.origin
            )
            others = results.blocks[...] if rows.tokens > 1 else -1
            results.blocks[...] = jnp.where(visit.owns(iota(best.shape, 1)), best, others)

    if rows.tokens == 1:
        attend(0, rows.count, is_one_token=True)
        return

    @pl.when(visits.opens_tile(step))
    def _() -> None:
        for ref, value in zip(results, (0, -jnp.inf, -1), strict=True):
            if ref is not None:
                ref[...] = jnp.full(ref.shape, value, ref.dtype)

    # A decoding sequence in a batch with prompts pays for a few rows, not for the tile.
    few, own_tokens = _window_rows(rows.per_token), visit.end - visit.start
    has_short_path = selection is None and rows.count >= 4 * few
    if has_short_path:
        first_row = pl.multiple_of(divide(visit.start * rows.per_token, few) * few, few)
        pl.when(own_tokens == 1)(lambda: attend(first_row, few, is_one_token=True))
    pl.when(own_tokens > int(has_short_path))(lambda: attend(0, rows.count, is_one_token=False))

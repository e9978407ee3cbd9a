"""Sorting tokens by expert: where each row goes, and one pass that quantizes it and puts it there.

Rows are scattered, not gathered, so a token is read and quantized once however many experts take
it. `positions[t, k]` is the sorted row of slot k of token t. Skipped slots sort last, and hold the
complement `~row`, which is negative.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int8, Int32, Shaped

from pallas_kernels.gpu.lanes import (
    FEW_BLOCKS,
    LANES,
    WARPS,
    ThreadMap,
    along_row,
    floor_power_of_two,
    launch,
    load,
    share,
    store,
    tile_for,
    vector_length,
    window,
)
from pallas_kernels.jax_private import _lift_fast_instr, _pointwise
from pallas_kernels.mode import interpreting

MAX_EXPERTS = 2**18  # an expert and a slot share one int32 sort key
_ONE_LAUNCH_SLOTS = 4096  # all pairs are compared up to here; longer inputs go in chunks
_CHUNK = 1024
_KEYS_PER_STEP = 1024
_RANKS_PER_BLOCK = 16

_SMALLEST_AMAX = 2.0**-100
_HELD_PER_THREAD = 160  # values of a row kept in registers; a longer row is read twice
_GROUPED_PER_THREAD = 64  # values that a thread loads before it quantizes any


def plan(
    experts: Int32[Array, "T K"], num_experts: int
) -> tuple[Int32[Array, "T K"], Int32[Array, " E"]]:
    """Each slot's position in the stable order by expert, and the number of rows of each expert."""
    slots = experts.size
    if slots <= _ONE_LAUNCH_SLOTS:
        positions, counts = _rank_chunks(experts.reshape(1, slots), num_experts, num_experts)
        return positions.reshape(experts.shape), counts[0]

    ids = jnp.pad(experts.ravel(), (0, -slots % _CHUNK), constant_values=-1).reshape(-1, _CHUNK)
    ranks, counts = _rank_chunks(ids, num_experts, num_experts + 1)
    # To its rank in its chunk a slot adds other chunks' lower experts and earlier chunks' equals.
    totals = counts.sum(axis=0)
    elsewhere = totals - counts
    offsets = jnp.cumsum(elsewhere, axis=1) - elsewhere + jnp.cumsum(counts, axis=0) - counts
    offsets = jnp.take_along_axis(offsets, jnp.where(ranks < 0, num_experts, ids), axis=1)
    positions = jnp.where(ranks < 0, ranks - offsets, ranks + offsets)
    return positions.ravel()[:slots].reshape(experts.shape), totals[:num_experts]


def _rank_chunks(ids: Array, num_experts: int, num_bins: int) -> tuple[Array, Array]:
    """Positions within each row of `ids`, and that row's histogram. Skipped ids fall in bin E.

    A slot's position is the number of smaller (expert, slot) keys. Counting them needs no atomics
    and no communication between blocks, so one launch does it all.
    """
    chunks, slots = ids.shape
    step = min(_KEYS_PER_STEP, floor_power_of_two(slots))
    slot_tile, bin_tile = (tile_for(n, _RANKS_PER_BLOCK) for n in (slots, num_bins))
    slot_blocks = slots // slot_tile

    def thread_map_for(tile: int) -> ThreadMap:
        return ThreadMap((min(WARPS, tile), 1), (1, min(LANES, step)))

    def read(ref: Any, part: Any, layout: Any) -> tuple[Array, Array]:
        expert = load(ref.at[part], layout)
        slot = part.start + plgpu.broadcasted_iota(jnp.int32, expert.shape, 0, layout=layout)
        return jnp.where((expert >= 0) & (expert < num_experts), expert, num_experts), slot

    def count(ref: Any, matches: Callable[[Array, Array], Array], tile: int) -> Array:
        """For each of `tile` questions, the number of (expert, slot) pairs that match it."""
        thread_map, shape = thread_map_for(tile), (tile, step)

        def count_step(i: Any) -> Array:
            expert, slot = read(ref, window(i, step, slots), thread_map.layout.reduce(0))
            if slots % step:
                expert = jnp.where(slot < i * step, num_experts + 1, expert)  # counted a step ago
            found = matches(
                thread_map.broadcast(expert, shape, 1), thread_map.broadcast(slot, shape, 1)
            )
            return jnp.where(found, 1, 0).sum(axis=1)

        if slots == step:
            return count_step(0)
        none = plgpu.layout_cast(jnp.zeros(tile, jnp.int32), thread_map.layout.reduce(1))
        return lax.fori_loop(0, pl.cdiv(slots, step), lambda i, n: n + count_step(i), none)

    def body(ids_ref: Any, positions_ref: Any, counts_ref: Any) -> None:
        chunk, block = lax.axis_index("chunk"), lax.axis_index("block")
        ref = ids_ref.at[chunk]

        def rank_slots(part: Any) -> None:
            thread_map = thread_map_for(slot_tile)
            expert, slot = read(ref, part, thread_map.layout.reduce(1))
            keys = thread_map.broadcast(expert * slots + slot, (slot_tile, step), 0)
            rank = count(ref, lambda e, s: e * slots + s < keys, slot_tile)
            store(positions_ref.at[chunk, part], jnp.where(expert == num_experts, -1 - rank, rank))

        def count_experts(part: Any) -> None:
            bins = part.start + thread_map_for(bin_tile).iota((bin_tile, step), 0)
            store(counts_ref.at[chunk, part], count(ref, lambda e, _: e == bins, bin_tile))

        lax.cond(
            block < slot_blocks,
            lambda: share(block, slot_tile, slots)(rank_slots),
            lambda: share(block - slot_blocks, bin_tile, num_bins)(count_experts),
        )

    out_type = (
        jax.ShapeDtypeStruct((chunks, slots), jnp.int32),
        jax.ShapeDtypeStruct((chunks, num_bins), jnp.int32),
    )
    kernel = launch(
        "dispatch_plan", body, out_type, chunk=chunks, block=slot_blocks + num_bins // bin_tile
    )
    return kernel(ids)


def _destinations(positions_ref: Any, token: Array) -> list[tuple[Array, Array | None]]:
    """The rows that a token is written to, each with whether its slot is in use."""
    if positions_ref is None:
        return [(token, None)]
    positions = [positions_ref[token, k] for k in range(positions_ref.shape[1])]
    return [(jnp.where(p < 0, -1 - p, p), p >= 0) for p in positions]


def _or_zeros(used: Array | None, x: Array) -> Array:
    if used is None:
        return x
    if x.dtype.itemsize == 1:  # bytes have bitwise operations only
        return x & jnp.where(used, -1, 0).astype(x.dtype)
    return jnp.where(used, x, jnp.zeros((), x.dtype))


def scatter_rows(x: Shaped[Array, "T H"], positions: Int32[Array, "T K"]) -> Shaped[Array, "M H"]:
    """Copies each token to its rows, as `plan` gave them. Skipped slots' rows are zero."""
    tokens, width = x.shape
    thread_map, tile = along_row(width, vector_length(x.dtype, width))
    blocks_per_token = width // tile

    def body(x_ref: Any, positions_ref: Any, rows_ref: Any) -> None:
        block = lax.axis_index("block")
        token = lax.div(block, blocks_per_token)

        @share(lax.rem(block, blocks_per_token), tile, width)
        def copy(columns: Any) -> None:
            values = thread_map.load(x_ref.at[token, columns])
            for row, used in _destinations(positions_ref, token):
                store(rows_ref.at[row, columns], _or_zeros(used, values))

    out_type = jax.ShapeDtypeStruct((positions.size, width), x.dtype)
    kernel = launch("scatter_rows", body, out_type, block=tokens * blocks_per_token)
    return kernel(x, positions)


def quantize_rows(
    x: Float[Array, "T H"],
    positions: Int32[Array, "T K"] | None = None,
    *,
    group_size: int | None = None,
    padded_rows: int | None = None,
) -> tuple[Int8[Array, "M H"], Float[Array, "groups M"]]:
    """Rounds rows to int8, ties to even, with a scale per row or per `group_size` columns.

    With `positions` from `plan`, each token goes to its rows, and skipped slots' rows are zero.
    `padded_rows` makes room for more rows in both results, which are left unwritten.
    """
    tokens, width = x.shape
    rows = padded_rows or (tokens if positions is None else positions.size)
    if group_size is None or group_size >= width:
        body, blocks = _quantize_whole_row, tokens
        shape: tuple[int, ...] = (width,)
    else:
        shape = (pl.cdiv(width, group_size), group_size)
        x = jnp.pad(x, ((0, 0), (0, -width % group_size))).reshape(tokens, *shape)
        groups, (thread_map, span) = shape[0], _group_thread_map(x)
        tiles = _GROUPED_PER_THREAD * thread_map.lanes[1] // group_size
        if tiles > 1 and (tokens > FEW_BLOCKS or groups % span):
            span = max(span, groups // pl.cdiv(groups, span * tiles))
        body, blocks = functools.partial(_quantize_groups, span), tokens * (groups // span)
    out_type = (
        jax.ShapeDtypeStruct((rows, *shape), jnp.int8),
        jax.ShapeDtypeStruct((math.prod(shape[:-1]), rows), jnp.float32),
    )
    kernel = launch("quantize_rows", body, out_type, block=blocks)
    codes, scales = kernel(x, positions)
    return codes.reshape(rows, -1)[:, :width], scales


def _magnitude_bits(x: Array) -> Array:
    """Integers ordered as |x| is, with NaN highest, so a maximum cannot lose it."""
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & np.int32(2**31 - 1)


def _divide(numerator: float, x: Array, layout: Any) -> Array:
    """`numerator / x`, correctly rounded. A plain float32 division may be two units out."""
    if interpreting():
        return lax.optimization_barrier(numerator / x)

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    )
    def quotient(_: Any, x: Any) -> Any:
        top = x.splat(mgpu.c(numerator, x.mlir_dtype), x.shape, x.layout)
        return _pointwise(top, _lift_fast_instr("div.rn.f32"), x)

    return quotient(x)


def _multiplier_and_scale(amax_bits: Array, layout: Any) -> tuple[Array, Array]:
    """Vanishing values get zero codes and scale 0; with NaN or Inf, zero codes and scale NaN."""
    amax = lax.bitcast_convert_type(amax_bits, jnp.float32)
    usable = (amax >= _SMALLEST_AMAX) & (amax < jnp.inf)
    multiplier = _divide(127.0, jnp.where(usable, amax, 1.0), layout)
    scale = jnp.where(usable, _divide(1.0, multiplier, layout), amax - amax)
    return jnp.where(usable, multiplier, 0.0), scale


def _to_codes(x: Array, multiplier: Array) -> Array:
    scaled = lax.round(x.astype(jnp.float32) * multiplier, lax.RoundingMethod.TO_NEAREST_EVEN)
    return scaled.astype(jnp.int32).astype(jnp.int8)


def _quantize_whole_row(x_ref: Any, positions_ref: Any, codes_ref: Any, scales_ref: Any) -> None:
    token, width = lax.axis_index("block"), x_ref.shape[1]
    thread_map, tile = along_row(width, vector_length(x_ref.dtype, width))
    tiles = pl.cdiv(width, tile)
    destinations = _destinations(positions_ref, token)

    def read(i: Any) -> Array:
        return thread_map.load(x_ref.at[token, window(i, tile, width)])

    def write(i: Any, values: Array) -> None:
        codes = _to_codes(values, multiplier)
        for row, used in destinations:
            store(codes_ref.at[row, window(i, tile, width)], _or_zeros(used, codes))

    if tiles * thread_map.vector <= _HELD_PER_THREAD:
        held = [read(i) for i in range(tiles)]
        amax = functools.reduce(jnp.maximum, map(_magnitude_bits, held))
        multiplier, scale = _multiplier_and_scale(amax.max(), plgpu.Layout.WG_SPLAT(()))
        for i, values in enumerate(held):
            write(i, values)
    else:
        amax = lax.fori_loop(
            1,
            tiles,
            lambda i, m: jnp.maximum(m, _magnitude_bits(read(i))),
            _magnitude_bits(read(0)),
        )
        multiplier, scale = _multiplier_and_scale(amax.max(), plgpu.Layout.WG_SPLAT(()))
        pl.loop(0, tiles)(lambda i: write(i, read(i)))
    for row, used in destinations:
        scales_ref[0, row] = _or_zeros(used, scale)


def group_refusal(x: Any, group_size: int) -> str | None:
    """Why `quantize_rows` cannot hold groups of this size in registers, or None."""
    if group_size >= x.shape[1]:
        return None
    vector = vector_length(x.dtype, group_size)
    if group_size // math.gcd(LANES, group_size // vector) > _HELD_PER_THREAD:
        return f"groups of {group_size} do not fit in the registers of the lanes that divide them"
    return None


def _group_thread_map(x: Any) -> tuple[ThreadMap, int]:
    """Neighbouring lanes share a group. Also returns the groups that a warpgroup spans."""
    _, groups, group_size = x.shape
    vector = vector_length(x.dtype, group_size)
    lanes = math.gcd(LANES, group_size // vector)
    tile = min(WARPS * LANES // lanes, floor_power_of_two(groups))
    per_warp = min(tile, LANES // lanes)
    return ThreadMap((tile // per_warp, 1), (per_warp, lanes), vector), tile


def _quantize_groups(
    span: int, x_ref: Any, positions_ref: Any, codes_ref: Any, scales_ref: Any
) -> None:
    """A block takes `span` groups of one token."""
    groups = x_ref.shape[1]
    thread_map, tile = _group_thread_map(x_ref)
    block = lax.axis_index("block")
    token = lax.div(block, groups // span)
    destinations = _destinations(positions_ref, token)

    @share(lax.rem(block, groups // span), span, groups)
    def quantize(mine: Any) -> None:
        starts = [window(i, tile, span).start for i in range(pl.cdiv(span, tile))]
        parts = [pl.ds(mine.start + start, tile) for start in starts]
        held = [thread_map.load(x_ref.at[token, part]) for part in parts]
        for part, values in zip(parts, held, strict=True):
            amax = _magnitude_bits(values).max(axis=1)
            multiplier, scale = _multiplier_and_scale(amax, thread_map.layout.reduce(1))
            codes = _to_codes(values, thread_map.broadcast(multiplier, values.shape, 0))
            for row, used in destinations:
                store(codes_ref.at[row, part], _or_zeros(used, codes))
                store(scales_ref.at[part, pl.ds(row, 1)], thread_map.column(_or_zeros(used, scale)))

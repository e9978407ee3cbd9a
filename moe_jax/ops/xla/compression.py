"""Compression and its gradients, a tile of rows at a time.

A tile's tokens fit in a CPU's cache, so memory is read once however far the windows overlap. On an
accelerator, compression is one fused pass with no loop.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.ops.core.target import Target

_CPU_UNROLL = 8
_ACCELERATOR_UNROLL = 128


def cut_lengths(lens: Int[Array, " B"], limit: int) -> Int[Array, " B"]:
    """What is left of each length when the sequences, in order, share `limit` tokens."""
    # The first sum to pass the limit fits in uint32, and the running maximum remembers it.
    sums = jnp.cumsum(lens.clip(0, limit).astype(jnp.uint32), dtype=jnp.uint32)
    ends = jnp.minimum(lax.cummax(sums), limit).astype(jnp.int32)
    return ends - jnp.pad(ends, (1, 0))[:-1]


def count_windows(lens: Int[Array, " B"], block: int, stride: int) -> Int[Array, " B"]:
    return jnp.where(lens < block, 0, (lens - block) // stride + 1)


def count_before(ends: Int[Array, " B"], size: int, amounts: Any = 1) -> Int[Array, " size"]:
    """For each index below `size`, the sum of the amounts whose end is at or before it."""
    ends = lax.optimization_barrier(ends)  # XLA would take seconds to fold constant ones.
    steps = jnp.zeros_like(ends, shape=size).at[ends].add(amounts, mode="drop")
    return jnp.cumsum(steps, dtype=jnp.int32)


def window_starts(
    seq_lens: Int[Array, " B"], tokens: int, block: int, stride: int
) -> tuple[Int[Array, " tokens//stride"], Int[Array, ""]]:
    """Each result row's first token, and how many rows are used. The others start at `tokens`."""
    lens = cut_lengths(seq_lens, tokens)
    counts = count_windows(lens, block, stride)
    ends, rows = jnp.cumsum(counts, dtype=jnp.int32), jnp.arange(tokens // stride, dtype=jnp.int32)
    starts = rows * stride + count_before(ends, len(rows), lens - counts * stride)
    return jnp.where(rows < ends[-1], starts, tokens), ends[-1]


def nsa_compress(
    x: Float[Array, "T G D"],
    weight: Float[Array, "block G"],
    seq_lens: Int[Array, " B"],
    *,
    stride: int,
    target: Target,
) -> Float[Array, "T//stride G D"]:
    starts, used = window_starts(seq_lens, len(x), len(weight), stride)
    is_cpu = target.platform == "cpu"
    tile = _tile_rows(len(starts), stride * x[0].size, target) if is_cpu else len(starts)

    def compress(first: Array) -> Array:
        tokens = lax.dynamic_slice_in_dim(starts, first, tile)

        def term(j: Array) -> Array:
            return weight[j][:, None] * _take(x, tokens + j, target)

        total = _sum_in_order(len(weight), term, (tile, *x.shape[1:]), target)
        return jnp.where((tokens < len(x))[:, None, None], total, 0)

    if not is_cpu:
        # Fused with what gathers `x` or scatters the entries, the terms would compile slowly.
        x, weight, starts = lax.optimization_barrier((x, weight, starts))
        return lax.optimization_barrier(compress(jnp.int32(0)).astype(x.dtype))
    return _fill(jnp.zeros((len(starts), *x.shape[1:]), x.dtype), used, tile, compress, target)


def nsa_compress_backward(
    operands: Any, results: Any, dy: Array, *, stride: int, target: Target
) -> tuple[Array, Array, None]:
    x, weight, seq_lens = operands
    starts, used = window_starts(seq_lens, len(x), len(weight), stride)
    dx = _input_gradient(x, weight, starts, dy, stride, target)
    return dx, _weight_gradient(x, weight, starts, used, dy, stride, target), None


def _input_gradient(
    x: Array, weight: Array, starts: Array, dy: Array, stride: int, target: Target
) -> Array:
    """Each token gathers from the few windows that hold it, so nothing is scattered."""
    block, latest = len(weight), count_before(starts, len(x)) - 1
    holders = -(-block // stride)
    is_one_fusion = holders <= _unroll(target)
    tile = len(x) if is_one_fusion else _tile_rows(len(x), 2 * x[0].size, target)

    def gather(first: Array) -> Array:
        tokens = first + jnp.arange(tile, dtype=jnp.int32)

        def term(age: Array) -> Array:
            rows = lax.dynamic_slice_in_dim(latest, first, tile) - age
            j = tokens - starts.at[rows].get(mode="clip")
            is_held = ((rows >= 0) & (j < block))[:, None, None]
            return jnp.where(
                is_held, _take(weight, j, target)[:, :, None] * _take(dy, rows, target), 0
            )

        return _sum_in_order(holders, term, (tile, *x.shape[1:]), target)

    if tile == len(x):
        return gather(jnp.int32(0)).astype(x.dtype)
    return _fill(jnp.zeros(x.shape, x.dtype), len(x), tile, gather, target)


def _weight_gradient(
    x: Array, weight: Array, starts: Array, used: Array, dy: Array, stride: int, target: Target
) -> Array:
    tile = _tile_rows(len(starts), stride * x[0].size, target)

    def add_tile(index: Array, total: Array) -> Array:
        rows = index * tile + jnp.arange(tile, dtype=jnp.int32)
        tokens, cotangents = starts.at[rows].get(mode="clip"), _take(dy, rows, target)

        def of_offset(j: Array) -> Array:
            products = (_take(x, tokens + j, target) * cotangents).sum(axis=2)
            return jnp.where((rows < used)[:, None], products, 0).sum(axis=0)

        return total + lax.map(of_offset, jnp.arange(len(weight), dtype=jnp.int32))

    rows = used if target.platform == "cpu" else len(starts)
    return lax.fori_loop(0, -(-rows // tile), add_tile, jnp.zeros(weight.shape, jnp.float32))


def _tile_rows(rows: int, values_per_row: int, target: Target) -> int:
    values = 2**19 if target.platform == "cpu" else 2**23
    return min(max(values // values_per_row, 1), rows)


def _unroll(target: Target) -> int:
    return _CPU_UNROLL if target.platform == "cpu" else _ACCELERATOR_UNROLL


def _take(x: Array, rows: Array, target: Target) -> Array:
    if target.platform == "cpu":
        # The barrier keeps the conversion from being hoisted out of the loops, onto all of `x`.
        x, rows = lax.optimization_barrier((x, rows))
    return jnp.take(x, rows, axis=0, mode="clip").astype(jnp.float32)


def _sum_in_order(
    count: int, term: Callable[[Array], Array], shape: tuple[int, ...], target: Target
) -> Array:
    """The order is fixed, so a row is rounded alike in a call of any size."""
    zeros = jnp.zeros(shape, jnp.float32)
    return lax.fori_loop(0, count, lambda i, total: total + term(i), zeros, unroll=_unroll(target))


def _fill(
    out: Array, rows: Array | int, tile: int, compute: Callable[[Array], Array], target: Target
) -> Array:
    """Sets the tiles that hold the first `rows` rows. The last may overlap the one before it."""
    # As integers, since XLA's CPU back end would widen all of a bfloat16 array to update it.
    bits = jnp.uint16 if target.platform == "cpu" and out.dtype == jnp.bfloat16 else out.dtype

    def set_tile(index: Array, filled: Array) -> Array:
        first = jnp.minimum(index * tile, len(out) - tile)
        values = compute(first).astype(out.dtype).view(bits)
        return lax.dynamic_update_slice_in_dim(filled, values, first, axis=0)

    return lax.fori_loop(0, -(-rows // tile), set_tile, out.view(bits)).view(out.dtype)

"""Weighted sums of overlapping windows of tokens, from global memory straight into registers.

A block walks consecutive windows, a stride of tokens at a time. Each token is loaded once and added
to every window that is open, so the overlap costs arithmetic but no memory traffic. A thread's
columns lie in one head, and it holds that head's weights in registers.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.lanes import FEW_BLOCKS, LANES, THREADS, ThreadMap, launch

MAX_BLOCK = 64  # Each weight takes a register,
MAX_OPEN_WINDOWS = 8  # and each open window up to eight.
_MOST_BYTES_IN_FLIGHT = 256  # A thread loads a whole stride of tokens into registers.

Sums = tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class CompressTiles:
    # Windows per block. Only the first one's overlap is loaded twice. By default, as many up to
    # eight as leave enough blocks to fill the card.
    rows: int | None = None

    def __post_init__(self) -> None:
        if self.rows is not None and self.rows < 1:
            raise ValueError(f"tile settings must be positive: {self}")


def compress(
    x: Float[Array, "T G D"],
    weight: Float32[Array, "block G"],
    starts: Int32[Array, " R"],
    *,
    stride: int,
    tiles: CompressTiles = CompressTiles(),
) -> Float[Array, "R G D"]:
    """Row r sums the window at token `starts[r]`. It is zero if that is T."""
    (tokens, heads, width), block, rows = x.shape, len(weight), len(starts)
    vector = _vector_length(x, stride)
    vectors = heads * width // vector
    threads = min(THREADS, lanes.floor_power_of_two(vectors))
    thread_map = ThreadMap((max(threads // LANES, 1), 1), (min(threads, LANES), 1), vector)
    shape, open_windows = (threads, vector), pl.cdiv(block, stride)
    column_tiles = vectors // threads
    run = tiles.rows or min(pl.cdiv(rows * column_tiles, FEW_BLOCKS), 8)

    def body(x_ref: Any, weight_ref: Any, starts_ref: Any, out_ref: Any) -> None:
        index = lax.axis_index("block")
        first_row = lax.div(index, column_tiles) * run

        @lanes.share(lax.rem(index, column_tiles), threads, vectors)
        def walk(columns: Any) -> None:
            zeros = thread_map.broadcast(jnp.float32(0), shape)
            per_thread = thread_map.layout.reduce(1)
            weights = [lanes.load(weight_ref.at[j, columns], per_thread) for j in range(block)]

            def advance(first: Array, sums: Sums) -> Sums:
                """Opens a window, and adds a stride of tokens to all, the youngest first."""
                totals = [zeros, *sums[:-1]]
                # No branches, so that all the loads are in flight together. A token past the
                # sequence's end reaches only windows that are never stored.
                for j in range(stride):
                    token = thread_map.load(x_ref.at[jnp.minimum(first + j, tokens - 1), columns])
                    for age, factor in enumerate(weights[j::stride]):
                        factor = thread_map.broadcast(factor, shape, 0)
                        totals[age] += factor * token.astype(jnp.float32)
                return tuple(totals)

            def finish_row(row: Array, carry: tuple[Array, Sums]) -> tuple[Array, Sums]:
                previous, sums = carry
                start = starts_ref[row]
                is_used = start < tokens
                strides_done = jnp.where(start - stride == previous, open_windows - 1, 0)
                sums = lax.fori_loop(
                    jnp.where(is_used, strides_done, open_windows),
                    open_windows,
                    lambda i, sums: advance(start + i * stride, sums),
                    sums,
                )
                total = jnp.where(is_used, sums[-1], 0.0)
                lanes.store(out_ref.at[row, columns], total.astype(out_ref.dtype))
                return start, sums

            nothing_open = (jnp.int32(tokens), (zeros,) * open_windows)
            lax.fori_loop(first_row, jnp.minimum(first_row + run, rows), finish_row, nothing_open)

    out_type = jax.ShapeDtypeStruct((rows, vectors, vector), x.dtype)
    kernel = launch("nsa_compress", body, out_type, block=pl.cdiv(rows, run) * column_tiles)
    out = kernel(
        x.reshape(tokens, vectors, vector), jnp.repeat(weight, width // vector, axis=1), starts
    )
    return out.reshape(rows, heads, width)


def _vector_length(x: Array, stride: int) -> int:
    """The longest load with which whole warpgroups cover a token, but no less than a word."""
    vector = lanes.vector_length(x.dtype, x.shape[2])
    while (size := vector * x.dtype.itemsize) > 4 and (
        x.shape[1] * x.shape[2] % (THREADS * vector) or stride * size > _MOST_BYTES_IN_FLIGHT
    ):
        vector //= 2
    return vector

"""The online softmax of the attention kernels, over 64 rows and 64 keys at a time."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.attention_schedule import BLOCK
from pallas_kernels.gpu.warpgroup import MATRIX, PER_ROW, plgpu

SQUARE = (BLOCK, BLOCK)


class State(NamedTuple):
    peak: Float32[Array, " rows"]
    total: Float32[Array, " rows"]


def start() -> State:
    # A finite floor keeps the exponents free of inf - inf while a row has seen no key.
    floor = float(jnp.finfo(jnp.float32).min)
    return State(wg.filled((BLOCK,), floor, PER_ROW), wg.filled((BLOCK,), 0, PER_ROW))


def in_bits(scores: Array, scale: float = 1.0) -> Array:
    """Logits to base 2, which is the exponential that the hardware has."""
    return scores * (scale * math.log2(math.e))


def update(state: State, scores: Float32[Array, "rows keys"]) -> tuple[State, Array, Array]:
    """Also returns the keys' weights, and the factor by which earlier sums shrink."""
    peak = jnp.maximum(state.peak, scores.max(axis=1))
    weights = jnp.exp2(scores - wg.along_rows(peak, SQUARE))
    shrink = jnp.exp2(state.peak - peak)
    return State(peak, state.total * shrink + weights.sum(axis=1)), weights, shrink


def log_sum_exp(state: State) -> Float32[Array, " rows"]:
    return (state.peak + jnp.log2(state.total)) * math.log(2)


def normalize(sums: Float32[Array, "rows n"], total: Float32[Array, " rows"]) -> Array:
    return sums * wg.along_rows(jnp.where(total == 0, 0, 1 / total), sums.shape)


def row_numbers() -> Int32[Array, " rows"]:
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=PER_ROW)


def keep(x: Float32[Array, "rows keys"], first: Array | None, end: Array, fill: float) -> Array:
    """Fills the columns outside `first <= column < end`. A bound is a scalar or one for each row.

    It takes eight columns at a time: the numbers of all 64 would occupy registers that we need.
    """
    strip = (BLOCK, 8)
    column = plgpu.broadcasted_iota(jnp.int32, strip, 1, layout=MATRIX)

    def distance(bound: Array) -> Array:
        return (wg.along_rows(bound, strip) if bound.ndim else bound) - column

    room, wait = distance(end), None if first is None else distance(first)
    strips = [
        jnp.where(room > i if wait is None else (room > i) & (wait <= i), x[:, i : i + 8], fill)
        for i in range(0, BLOCK, 8)
    ]
    return jnp.concatenate(strips, axis=1)


def taint(values: Float[Array, "keys n"]) -> Float32[Array, "keys n"]:
    """NaN where a value is NaN or infinite, and zero elsewhere."""
    return values.astype(jnp.float32) * 0


def finite(values: Float[Array, "keys n"]) -> Float[Array, "keys n"]:
    return jnp.where(taint(values) == 0, values, jnp.zeros((), values.dtype))

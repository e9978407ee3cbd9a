"""Weighted sums of overlapping windows of tokens, in one pass over memory.

Aligned tiles of tokens stream through VMEM as XLA stores them. A tile is widened to float32 behind
the end of the one before it, so a window may start at any token and is still one load for each
slab, a set of 128 of a token's values.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import LANES, SUBLANES, aligned

_ROWS = LANES  # in a tile of the result
_MAX_BLOCK = 128
_MAX_VALUES = 4096  # in a token


@dataclasses.dataclass(frozen=True)
class Tiles:
    tokens: int = 1024

    def __post_init__(self) -> None:
        common.check_multiples(self, tokens=LANES)


def refusal(x: Any, block: int, stride: int) -> str | None:
    tokens, heads, width = x.shape
    if heads * width % LANES or heads * width > _MAX_VALUES:
        return (
            f"heads x width must be a multiple of {LANES} up to {_MAX_VALUES}, "
            f"got {heads} x {width}"
        )
    if block > _MAX_BLOCK:
        return f"the block must be at most {_MAX_BLOCK}, got {block}"
    if 4 * (tokens // stride + 4 * tokens // LANES) > common.SMEM_BUDGET:
        return f"the starts of {tokens // stride} windows do not fit SMEM"
    return None


@dataclasses.dataclass(frozen=True)
class _Layout:
    """An array `[N, G, D]` as a matrix with its bytes in the same order, so that none is copied.

    If 128 divides D, XLA keeps each token's slabs together. Otherwise tokens lie along the lanes.
    """

    heads: int
    width: int

    @property
    def slabs(self) -> int:
        return self.heads * self.width // LANES

    @property
    def is_transposed(self) -> bool:
        return self.width % LANES != 0

    def matrix(self, x: Array) -> Array:
        if self.is_transposed:
            return x.transpose(1, 2, 0).reshape(-1, len(x))
        tiled = x.reshape(len(x), -1, math.gcd(self.heads, SUBLANES), self.width // LANES, LANES)
        return tiled.swapaxes(2, 3).reshape(-1, LANES)

    def array(self, matrix: Array) -> Array:
        if self.is_transposed:
            return matrix.reshape(self.heads, self.width, -1).transpose(2, 0, 1)
        tiled = matrix.reshape(-1, self.width // LANES, math.gcd(self.heads, SUBLANES), LANES)
        return tiled.swapaxes(1, 2).reshape(-1, self.heads, self.width)

    def by_slab(self, x: Array) -> Float[Array, "slabs N 128"]:
        rows = x if self.is_transposed else self.matrix(x)
        return rows.reshape(len(x), self.slabs, LANES).swapaxes(0, 1)

    def shape(self, count: int) -> tuple[int, int]:
        return (self.slabs * LANES, count) if self.is_transposed else (count * self.slabs, LANES)

    def spec(self, count: int, tile_of: Any) -> pl.BlockSpec:
        def index(step: Array, walk: "_Walk") -> tuple[Any, Any]:
            return (0, tile_of(walk, step)) if self.is_transposed else (tile_of(walk, step), 0)

        return pl.BlockSpec(self.shape(count), index)

    def buffer(self, count: int) -> Any:
        return pltpu.VMEM((count * self.slabs, LANES), jnp.float32)

    def rows(self, buffer: Any, slab: int, first: Any, count: int) -> Any:
        """Where a buffer holds one slab of some tokens."""
        if self.is_transposed:
            return pl.ds(slab * (buffer.shape[0] // self.slabs) + first, count)
        return pl.ds(first * self.slabs + slab, count, self.slabs if count > 1 else 1)

    def widen(self, x: Any, piece: Array, buffer: Any, offset: int) -> None:
        """Moves the `piece`th 128 tokens of a tile to a buffer, `offset` tokens further on."""
        first = offset + piece * LANES
        if not self.is_transposed:
            count = LANES * self.slabs
            rows = pl.ds(pl.multiple_of(first * self.slabs, SUBLANES), count)
            buffer[rows, :] = x[aligned(piece, count), :].astype(jnp.float32)
            return
        for slab in range(self.slabs):
            values = x[aligned(slab, LANES), aligned(piece, LANES)].T.astype(jnp.float32)
            buffer[self.rows(buffer, slab, pl.multiple_of(first, SUBLANES), LANES), :] = values

    def narrow(self, buffer: Any, out: Any) -> None:
        if not self.is_transposed:
            out[...] = buffer[...].astype(out.dtype)
            return
        for slab in range(self.slabs):
            sums = buffer[self.rows(buffer, slab, 0, _ROWS), :]
            out[aligned(slab, LANES), :] = sums.T.astype(out.dtype)


class _Walk(NamedTuple):
    """Each grid step moves on either to the next tile of tokens or to the next tile of rows.

    It sums the windows that end in the one and belong in the other.
    """

    starts: Int32[Array, " R"]
    token_tiles: Int32[Array, " steps"]
    row_tiles: Int32[Array, " steps"]
    first_rows: Int32[Array, " tiles+1"]  # of the windows that end in each tile of tokens

    def token_tile(self, step: Array) -> Array:
        return self.token_tiles[step]

    def row_tile(self, step: Array) -> Array:
        return self.row_tiles[step]


def _plan(starts: Array, tokens: int, block: int, tile: int) -> tuple[_Walk, Array]:
    """The walk and its length. It stops at the last tile of tokens that any window needs."""
    tiles, row_tiles = pl.cdiv(tokens, tile), pl.cdiv(len(starts), _ROWS)
    last_tiles = jnp.where(starts < tokens, (starts + block - 1) // tile, tiles)
    indices = jnp.arange(tiles + 1, dtype=jnp.int32)
    # Masked sums, as gathers and scatters are slow on a TPU.
    first_rows = jnp.sum(last_tiles < indices[:, None], axis=1, dtype=jnp.int32)
    final = jnp.where(last_tiles < tiles, last_tiles, 0).max()
    arrivals = indices + jnp.minimum(first_rows // _ROWS, row_tiles - 1)
    # One more than can count, since the pipeline looks a step ahead.
    steps = jnp.arange(tiles + row_tiles, dtype=jnp.int32)
    reached = jnp.sum(arrivals[1:] <= steps[:, None], axis=1, dtype=jnp.int32)
    reached = jnp.minimum(reached, final)
    rows = jnp.minimum(steps - reached, row_tiles - 1)
    return _Walk(starts, reached, rows, first_rows), final + row_tiles


@functools.partial(jax.jit, static_argnames="tiles")
def compress(
    x: Float[Array, "T G D"],
    weight: Float32[Array, "block G"],
    starts: Int32[Array, " R"],
    *,
    tiles: Tiles,
) -> Float[Array, "R G D"]:
    """Row r sums the window at token `starts[r]`, which ascends. It is zero if that is T."""
    (tokens, heads, width), block = x.shape, len(weight)
    layout = _Layout(heads, width)
    fitting = common.VMEM_BUDGET // (heads * width * (4 + 2 * x.dtype.itemsize)) - 3 * LANES
    tile = min(tiles.tokens, fitting // LANES * LANES, common.round_up(tokens, LANES))
    walk, steps = _plan(starts, tokens, block, tile)
    weights = layout.by_slab(jnp.broadcast_to(weight[:, :, None], (block, heads, width)))
    out = pl.pallas_call(
        functools.partial(_kernel, layout=layout, tile=tile),
        out_shape=jax.ShapeDtypeStruct(layout.shape(len(starts)), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(steps,),
            in_specs=[
                layout.spec(tile, _Walk.token_tile),
                pl.BlockSpec(weights.shape, lambda *_: (0, 0, 0)),
            ],
            out_specs=layout.spec(_ROWS, _Walk.row_tile),
            scratch_shapes=[
                layout.buffer(common.round_up(block, SUBLANES) + tile),
                layout.buffer(_ROWS),
            ],
        ),
        compiler_params=common.compiler_params(parallel=0, serial=1),
        name="nsa_compress",
    )(walk, layout.matrix(x), weights)
    return layout.array(out)


def _kernel(
    walk: _Walk, x: Any, weights: Any, out: Any, wide: Any, sums: Any, *, layout: _Layout, tile: int
) -> None:
    step, block = pl.program_id(0), weights.shape[1]
    kept = common.round_up(block, SUBLANES)
    token_tile, top = walk.token_tile(step), walk.row_tile(step) * _ROWS
    has_new_tokens = token_tile != walk.token_tile(jnp.maximum(step - 1, 0))

    @pl.when(has_new_tokens)
    def keep_the_last_tokens() -> None:
        for slab in range(layout.slabs):
            last = wide[layout.rows(wide, slab, tile, kept), :]
            wide[layout.rows(wide, slab, 0, kept), :] = last

    @pl.when(has_new_tokens | (step == 0))
    def widen() -> None:
        pl.loop(0, tile // LANES)(lambda piece: layout.widen(x, piece, wide, kept))

    @pl.when(~has_new_tokens)
    def clear() -> None:
        sums[...] = jnp.zeros(sums.shape, jnp.float32)

    first_row = jnp.maximum(walk.first_rows[token_tile], top)

    @pl.loop(first_row, jnp.minimum(walk.first_rows[token_tile + 1], top + _ROWS))
    def sum_window(row: Array) -> None:
        first = walk.starts[row] - token_tile * tile + kept
        for slab in range(layout.slabs):
            terms = wide[layout.rows(wide, slab, first, block), :] * weights[slab]
            sums[layout.rows(sums, slab, row - top, 1), :] = terms.sum(axis=0, keepdims=True)

    @pl.when((step == pl.num_programs(0) - 1) | (walk.token_tile(step + 1) == token_tile))
    def store() -> None:
        layout.narrow(sums, out)

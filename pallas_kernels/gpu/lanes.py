"""Register layouts and tiles for kernels that work on plain vectors, without tensor cores."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from pallas_kernels.jax_private import TiledLayout

plgpu: Any = mosaic_gpu  # its signatures vary with the version of jax

WARPS, LANES = 4, 32
THREADS = WARPS * LANES
FEW_BLOCKS = 256  # up to here a kernel's time is that of its slowest block
BARRED = np.int32(-(2**31))  # below the `ordered_bits` of -inf: padding, excluded or already taken


def launch(name: str, body: Callable[..., None], out_type: Any, **grid: int) -> Any:
    """The kernel that runs `body` over a grid, whose axes are named by the keywords."""
    # Lane semantics take layouts as written. No kernel here reads what it wrote, so the barriers
    # that Pallas puts around every store would only add latency.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
    )
    axes = {"grid": tuple(grid.values()), "grid_names": tuple(grid)}
    return plgpu.kernel(body, out_type=out_type, compiler_params=params, kernel_name=name, **axes)


def floor_power_of_two(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def vector_length(dtype: Any, *sizes: int) -> int:
    """The most elements, up to 16 bytes, that an aligned access to rows of these sizes moves."""
    return math.gcd(16 // jnp.dtype(dtype).itemsize, *sizes)


def window(index: Any, tile: int, size: int) -> Any:
    """Tile number `index` of an axis. The last one overlaps its neighbour, so nothing is padded.

    That suits work which gives the same result when it is done twice.
    """
    if isinstance(index, int):
        return pl.ds(min(index * tile, size - tile), tile)
    return pl.ds(jnp.minimum(index * tile, size - tile), tile)


def share(block: Any, tile: int, size: int) -> Callable[[Callable[[Any], None]], None]:
    """Runs the decorated function on the windows of one of `size // tile` blocks.

    The last block also takes the overlapping window, so no two blocks write the same element.
    """

    def run(work: Callable[[Any], None]) -> None:
        if size % tile == 0:
            work(pl.ds(block * tile, tile))
        else:
            stop = block + jnp.where(block == size // tile - 1, 2, 1)
            pl.loop(block, stop)(lambda i: work(window(i, tile, size)))

    return run


def tile_for(size: int, largest: int) -> int:
    """A power of two. It divides `size` if the blocks then still all run at once."""
    divisor = math.gcd(size, largest)
    return divisor if size // divisor <= FEW_BLOCKS else largest


@dataclasses.dataclass(frozen=True)
class ThreadMap:
    """How an array lies across a warpgroup: its warps and lanes along each axis.

    Each thread holds runs of `vector` elements of the last axis. Warps and lanes that are left
    over hold copies.
    """

    warps: tuple[int, ...]
    lanes: tuple[int, ...]
    vector: int = 1

    @property
    def layout(self) -> Any:
        return self._layout(collapsed=False)

    def _layout(self, *, collapsed: bool) -> Any:
        """With `collapsed`, the last axis is one element, held by all its lanes and warps."""
        rank = len(self.warps)
        vector = 1 if collapsed else self.vector
        last_lanes, last_warps = (1, 1) if collapsed else (self.lanes[-1], self.warps[-1])
        per_warp = (*self.lanes[:-1], last_lanes * vector)
        tile = tuple(w * n for w, n in zip((*self.warps[:-1], last_warps), per_warp, strict=True))

        def axes(first: int, counts: tuple[int, ...], total: int) -> tuple[Any, ...]:
            split = range(first, first + rank - collapsed)
            copies = [*counts[len(split) :], total // math.prod(counts)]
            return (*split, *(plgpu.Replicated(n) for n in copies if n > 1))

        tiled = TiledLayout(
            plgpu.Tiling((tile, per_warp, (vector,))),
            axes(-2 * rank - 1, self.warps, WARPS),
            axes(-rank - 1, self.lanes, LANES),
            -1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)

    def column(self, x: jax.Array) -> jax.Array:
        """Gives a reduction over the last axis that axis back, with size 1, for a strided store."""
        x = lax.broadcast_in_dim(x, (*x.shape, 1), range(x.ndim))
        return plgpu.layout_cast(x, self._layout(collapsed=True))

    def load(self, ref: Any) -> jax.Array:
        return load(ref, self.layout)

    def iota(self, shape: tuple[int, ...], axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self.layout)

    def broadcast(self, x: jax.Array, shape: tuple[int, ...], *axes: int) -> jax.Array:
        """Repeats `x`, whose own axes become `axes` of the result."""
        return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), self.layout)


def along_row(width: int, vector: int) -> tuple[ThreadMap, int]:
    """Spreads one axis over as many threads as it fills. Also returns the elements they span."""
    threads = min(THREADS, floor_power_of_two(width // vector))
    lanes = min(threads, LANES)
    return ThreadMap((threads // lanes,), (lanes,), vector), threads * vector


def _flip_negatives(bits: jax.Array) -> jax.Array:
    return bits ^ ((bits >> 31) & np.int32(2**31 - 1))


def ordered_bits(x: jax.Array, *, nan: float) -> jax.Array:
    """Integers ordered as the floats are, with both zeros equal and NaN counted as `nan`."""
    x = jnp.where(x == x, jnp.where(x == 0, 0.0, x), nan)
    return _flip_negatives(lax.bitcast_convert_type(x, jnp.int32))


def from_ordered_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(_flip_negatives(bits), jnp.float32)


def bar(bits: jax.Array, where: jax.Array) -> jax.Array:
    # Bits first: Mosaic GPU treats `where(mask, scalar, array)` as unsigned, and so its maximum.
    return jnp.where(~where, bits, BARRED)


def load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, x: jax.Array) -> None:
    """`ref[...] = x`, whatever its size and stride."""
    if x.size == 1:
        while x.ndim:
            x = x.sum(axis=0)
        ref[(0,) * len(ref.shape)] = x
    elif hasattr(plgpu, "store"):  # from jax 0.12, a plain store must fill whole cache lines
        plgpu.store(ref, x, optimized=False)
    else:
        ref[...] = x

"""What every TPU kernel here shares: sizes of the hardware and the walk over ragged groups."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int32

LANES = 128
SUBLANES = 8
INT8_ROWS = 32  # a block of int8 starts on a multiple of this
MIB = 1 << 20
# v5p and 7x have the least VMEM, 64 MiB a core. Blocks get the budget, and the compiler's own
# temporaries the rest of the limit.
VMEM_LIMIT = 56 * MIB
VMEM_BUDGET = 40 * MIB
SMEM_BUDGET = 3 * MIB // 4


def round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def divide(index: Any, divisor: int) -> Any:
    """`index // divisor` for an index that is not negative, without the scalar unit's sign fix."""
    if isinstance(index, int):
        return index // divisor
    if divisor.bit_count() == 1:
        return index >> divisor.bit_length() - 1
    return lax.div(index, jnp.int32(divisor))


def count_of(length: Array, size: int) -> Array:
    """How many pieces of this size cover a length, which may be negative."""
    return divide(jnp.maximum(length, 0) + size - 1, size)


def aligned(index: Any, size: int) -> Any:
    """The `index`th slice of this size, with the hint that lets Mosaic prove its alignment."""
    return pl.ds(
        index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size
    )


def even_block(size: int, limit: int, multiple: int, cores: int = 1) -> int:
    """The block of at most `limit` that covers `size` in the fewest, most equal pieces.

    As far as `multiple` allows, each of the `cores` gets as many pieces.
    """
    limit = max(limit // multiple, 1) * multiple
    pieces = round_up(pl.cdiv(size, limit), cores)
    return min(round_up(pl.cdiv(size, pieces), multiple), size)


def check_multiples(tiles: object, **multiples: int) -> None:
    for name, multiple in multiples.items():
        size = getattr(tiles, name)
        if not isinstance(size, int) or size < 1 or size % multiple:
            raise ValueError(f"tile size {name}={size!r} is not a positive multiple of {multiple}")


def compiler_params(*, parallel: int, serial: int, **more: Any) -> pltpu.CompilerParams:
    """For a grid whose first `parallel` axes may be shared out between a chip's two cores."""
    semantics = (pltpu.PARALLEL,) * parallel + (pltpu.ARBITRARY,) * serial
    return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=VMEM_LIMIT, **more)


def by_step(x: Array, size: int) -> Array:
    """`[steps, size, ...]`, padded with zeros."""
    x = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(-1, size, *x.shape[1:])


def one_step(x: Any, **memory: Any) -> pl.BlockSpec:
    """Gives step i of a grid `x[i]`."""
    return pl.BlockSpec((None, *x.shape[1:]), lambda i, *_: (i,) + (0,) * (x.ndim - 1), **memory)


def float_dot(lhs: Array, rhs: Array, *, transpose_rhs: bool = False) -> Array:
    """A float32 product. By default the MXU would round float32 operands to bfloat16."""
    both_short = lhs.dtype.itemsize <= 2 and rhs.dtype.itemsize <= 2
    dtype = jnp.bfloat16 if both_short else jnp.float32
    return lax.dot_general(
        lhs.astype(dtype),
        rhs.astype(dtype),
        (((1,), (int(transpose_rhs),)), ((), ())),
        precision=lax.Precision.DEFAULT if both_short else lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def widen(lanes: Array, width: int) -> Array:
    """Each row's value, which is repeated across 128 lanes, across `width`."""
    return jnp.concatenate([lanes] * pl.cdiv(width, LANES), axis=1)[:, :width]


class Visits(NamedTuple):
    """Grid steps over rows that are packed by group: one for each tile that a group touches.

    Tiles stay aligned, so Pallas pipelines them, and a step takes only its group's rows.
    """

    tile: Int32[Array, " V"]
    group: Int32[Array, " V"]
    start: Int32[Array, " V"]  # the group's rows are start <= row < end
    end: Int32[Array, " V"]

    def opens_tile(self, step: Array) -> Array:
        return _changes(self.tile, step)

    def opens_group(self, step: Array) -> Array:
        return _changes(self.group, step)

    def rows_in_tile(self, step: Array, tile_rows: int) -> tuple[Array, Array]:
        """Where the group's rows start and end, counted from the tile's first."""
        first = self.tile[step] * tile_rows
        start, end = (jnp.clip(at[step] - first, 0, tile_rows) for at in (self.start, self.end))
        return start, end


def _changes(values: Any, step: Array) -> Array:
    return (step == 0) | (values[step] != values[jnp.maximum(step - 1, 0)])


def plan_visits(
    sizes: Int32[Array, " G"],
    rows: int,
    tile_rows: int,
    *,
    cover: Literal["tiles", "groups"] = "tiles",
) -> tuple[Visits, Int32[Array, ""]]:
    """The visits, and how many of them count. Any sizes give tiles and groups in range.

    Parts of the result that no row reaches get a step with no rows, to be zeroed. `cover` says
    which those are: the tiles past the last group, or the empty groups.
    """
    tiles, groups = pl.cdiv(rows, tile_rows), sizes.shape[0]
    sizes = jnp.clip(sizes, 0, rows)
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes)
    starts = jnp.concatenate([jnp.zeros(1, jnp.int32), ends[:-1]])
    first_tiles = starts // tile_rows
    counts = jnp.where(
        ends > starts, pl.cdiv(ends, tile_rows) - first_tiles, int(cover == "groups")
    )
    stops = jnp.cumsum(counts)
    busy_steps, busy_tiles = stops[-1], pl.cdiv(ends[-1], tile_rows)
    idle_steps = tiles - busy_tiles if cover == "tiles" else 0
    most_steps = min(tiles + groups - 1, rows) if cover == "tiles" else tiles + groups - 1

    # One more than can count, since the pipeline looks a step ahead.
    step = jnp.arange(most_steps + 1, dtype=jnp.int32)
    # Idle steps keep the last group, whose block is then not fetched again.
    last_busy = jnp.minimum(step, busy_steps - 1)[:, None]
    owns = (stops - counts <= last_busy) & (last_busy < stops)

    def of_owner(values: Array) -> Array:  # a masked sum, as gathers are slow on a TPU
        return jnp.sum(jnp.where(owns, values, 0), axis=1, dtype=jnp.int32)

    busy = step < busy_steps
    offset = jnp.where(busy, of_owner(first_tiles - (stops - counts)), busy_tiles - busy_steps)
    visits = Visits(
        tile=jnp.minimum(step + offset, tiles - 1),
        group=of_owner(jnp.arange(groups)),
        start=jnp.where(busy, of_owner(jnp.where(ends > starts, starts, 0)), 0),
        end=jnp.where(busy, of_owner(jnp.where(ends > starts, ends, 0)), 0),
    )
    return jax.tree.map(jnp.int32, (visits, busy_steps + idle_steps))

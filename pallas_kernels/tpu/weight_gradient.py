"""`x.T @ dy` over each expert's rows: the gradient of a grouped product's weights.

The grid walks the rows as the product does, once for each block of the result. The block's float32
sums stay in VMEM until the expert's last row, so each gradient is rounded and written once.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import LANES, Visits


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Upper limits; a call shrinks them to its arrays and to VMEM."""

    rows: int = 512
    window: int = 256  # rows in one product; only those with the expert's rows are run
    # Rows are read again for each block, so a smaller one would wait for memory on a v6e. `x` has
    # to be transposed, and so gets the shorter side.
    inputs: int = 1024
    outputs: int = 2048
    cores: int = 1  # that share the blocks

    def __post_init__(self) -> None:
        common.check_multiples(self, window=LANES, inputs=LANES, outputs=LANES, cores=1)
        common.check_multiples(self, rows=self.window)


def fitted(x: Any, dy: Any, dtype: DTypeLike, tiles: Tiles) -> Tiles:
    """The largest blocks within `tiles` that fit VMEM. They are whole registers."""
    all_rows, inputs, outputs = (common.round_up(n, LANES) for n in (*x.shape, dy.shape[1]))
    window = min(tiles.window, all_rows)
    rows = min(tiles.rows, common.round_up(all_rows, window))
    block_inputs = common.even_block(inputs, tiles.inputs, LANES, tiles.cores)
    # Two buffers of each block, a window in float32, and the sums with the product added to them.
    input_bytes, output_bytes = (2 * rows * a.dtype.itemsize + 4 * window for a in (x, dy))
    output_bytes += block_inputs * (2 * jnp.dtype(dtype).itemsize + 8)
    room = (common.VMEM_BUDGET - block_inputs * input_bytes) // output_bytes
    if room < LANES:
        raise ValueError(f"blocks of {rows} rows and {block_inputs} inputs do not fit VMEM")
    # If there are too few inputs for each core to have a block, the cores divide the outputs.
    cores = tiles.cores if pl.cdiv(inputs, block_inputs) % tiles.cores else 1
    block_outputs = common.even_block(outputs, min(tiles.outputs, room), LANES, cores)
    return Tiles(rows, window, block_inputs, block_outputs, tiles.cores)


@functools.partial(jax.jit, static_argnames=("dtype", "tiles"))
def weight_gradient(
    x: Float[Array, "M I"],
    dy: Float[Array, "M O"],
    group_sizes: Int32[Array, " E"],
    *,
    dtype: DTypeLike,
    tiles: Tiles,
) -> Float[Array, "E I O"]:
    """An empty expert gets zeros. Rows outside every group may hold anything."""
    (rows, inputs), outputs = x.shape, dy.shape[1]
    block = fitted(x, dy, dtype, tiles)
    visits, steps = common.plan_visits(group_sizes, rows, block.rows, cover="groups")
    return pl.pallas_call(
        functools.partial(_kernel, window=block.window),
        out_shape=jax.ShapeDtypeStruct((len(group_sizes), inputs, outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(inputs, block.inputs), pl.cdiv(outputs, block.outputs), steps),
            in_specs=[
                pl.BlockSpec((block.rows, block.inputs), lambda i, _, s, v: (v.tile[s], i)),
                pl.BlockSpec((block.rows, block.outputs), lambda _, j, s, v: (v.tile[s], j)),
            ],
            out_specs=pl.BlockSpec(
                (None, block.inputs, block.outputs), lambda i, j, s, v: (v.group[s], i, j)
            ),
            scratch_shapes=[pltpu.VMEM((block.inputs, block.outputs), jnp.float32)],
        ),
        compiler_params=common.compiler_params(parallel=2, serial=1),
        name="weight_gradient",
    )(visits, x, dy)


def _kernel(visits: Visits, x: Any, dy: Any, out: Any, sums: Any, *, window: int) -> None:
    step = pl.program_id(2)
    start, end = visits.rows_in_tile(step, x.shape[0])

    def own_rows(ref: Any, index: Array) -> Array:
        """Both operands are masked, since zero times another row's NaN is NaN."""
        values = ref[common.aligned(index, window), :].astype(jnp.float32)
        row = index * window + common.iota(values.shape, 0)
        return jnp.where((row >= start) & (row < end), values, 0).astype(ref.dtype)

    @pl.when(visits.opens_group(step))
    def _() -> None:
        sums[...] = jnp.zeros(sums.shape, sums.dtype)

    @pl.loop(common.divide(start, window), common.count_of(end, window))
    def _(index: Array) -> None:
        sums[...] += common.float_dot(own_rows(x, index).T, own_rows(dy, index))

    @pl.when((step == pl.num_programs(2) - 1) | visits.opens_group(step + 1))
    def _() -> None:
        out[...] = sums[...].astype(out.dtype)

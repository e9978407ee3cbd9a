"""The attention output's projection: per-head products, quantization, and a split-K product.

The first kernel keeps the per-head products in VMEM until their scales are known, and emits only
codes. With few tokens the second is bound by reading `w_o`, and so takes it in slabs of whole rows,
which are contiguous in memory; each core sums its own part of the depth.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import INT8_ROWS, LANES, SUBLANES
from pallas_kernels.tpu.product import Operand, accumulate, scale_sums, sum_dtype
from pallas_kernels.tpu.quantizer import Quantizer

SPLIT_K_TOKENS = 64  # with more, a block of sums as wide as `w_o` is too large
_BLOCK_HEADS = 16  # rows in a bfloat16 register
_DEPTH_STEP = 256


@dataclasses.dataclass(frozen=True)
class Tiles:
    tokens: int = 128
    depth: int = 1024  # rows of `w_o` in a slab
    splits: int = 1

    def __post_init__(self) -> None:
        common.check_multiples(self, tokens=INT8_ROWS, depth=LANES, splits=1)


def head_block(tokens: int, w_uv: Any, tiles: Tiles) -> tuple[int, int] | None:
    """Tokens and heads in a block of the first kernel, or None if nothing fits VMEM."""
    heads, latent, width = w_uv.shape
    divides = heads % _BLOCK_HEADS == 0 and _BLOCK_HEADS * width % LANES == 0
    block_heads = _BLOCK_HEADS if divides else heads
    head_bytes = block_heads * common.round_up(latent, LANES) * w_uv.dtype.itemsize
    room = common.VMEM_BUDGET - 2 * head_bytes * common.round_up(width, LANES)
    most = room // (4 * head_bytes + 12 * heads * width)
    if most < INT8_ROWS:
        return None
    padded = common.round_up(tokens, SUBLANES if tokens < INT8_ROWS else INT8_ROWS)
    return common.even_block(padded, min(tiles.tokens, most), INT8_ROWS), block_heads


@functools.partial(jax.jit, static_argnames=("quantizer", "tiles"))
def project_heads(
    attention: Float[Array, "T N L"],
    w_uv: Float[Array, "N L V"],
    *,
    quantizer: Quantizer | None,
    tiles: Tiles,
) -> Operand:
    """[T, N * V], rounded to the dtype of `attention` and then perhaps quantized."""
    (tokens, heads, latent), width = attention.shape, w_uv.shape[2]
    block = head_block(tokens, w_uv, tiles)
    if block is None:
        raise ValueError(f"w_uv of shape {w_uv.shape} does not fit VMEM")
    block_tokens, block_heads = block
    depth, block_depth = heads * width, block_heads * width
    # An output block must hold whole groups, so it may have to stay for every block of heads.
    whole_rows = quantizer and block_depth % (quantizer.group or depth) != 0
    span = heads // block_heads if whole_rows else 1
    out_depth = span * block_depth
    groups = quantizer.groups(out_depth) if quantizer else 1
    shapes = Operand(jax.ShapeDtypeStruct((tokens, depth), attention.dtype))
    if quantizer:
        shapes = quantizer.results((tokens, depth), (depth // out_depth, tokens, groups))
    out = pl.pallas_call(
        functools.partial(_heads_kernel, quantizer=quantizer),
        out_shape=shapes,
        grid=(pl.cdiv(tokens, block_tokens), depth // out_depth, span),
        in_specs=[
            pl.BlockSpec((block_tokens, block_heads, latent), lambda i, j, h: (i, j * span + h, 0)),
            pl.BlockSpec((block_heads, latent, width), lambda _, j, h: (j * span + h, 0, 0)),
        ],
        out_specs=shapes.like(
            pl.BlockSpec((block_tokens, out_depth), lambda i, j, _: (i, j)),
            pl.BlockSpec((None, block_tokens, groups), lambda i, j, _: (j, i, 0)),
        ),
        scratch_shapes=[
            pltpu.VMEM((block_tokens, out_depth), attention.dtype) if quantizer else None
        ],
        compiler_params=common.compiler_params(parallel=2, serial=1),
        name="project_heads",
    )(attention, w_uv)
    if out.scales is None:
        return out
    return out.like(out.values, out.scales.swapaxes(0, 1).reshape(tokens, -1))


def _heads_kernel(
    attention: Any, w_uv: Any, out: Operand, unquantized: Any, *, quantizer: Quantizer | None
) -> None:
    step, (heads, _, width) = pl.program_id(2), w_uv.shape
    rows = out.values if unquantized is None else unquantized
    by_head, weights = attention[...].swapaxes(0, 1), w_uv[...]
    block = jnp.concatenate([common.float_dot(by_head[h], weights[h]) for h in range(heads)], 1)
    size = heads * width
    rows[:, common.aligned(0 if size == rows.shape[1] else step, size)] = block.astype(rows.dtype)
    if quantizer is None:
        return

    slab = min(rows.shape[0], INT8_ROWS)

    def quantize_slab(i: Array) -> None:
        tokens = common.aligned(i, slab)
        codes, out.scales[tokens, :] = quantizer(rows[tokens, :].astype(jnp.float32))
        out.values[tokens, :] = codes.astype(jnp.int8)

    is_last = step == pl.num_programs(2) - 1
    pl.when(is_last)(lambda: pl.loop(0, rows.shape[0] // slab)(quantize_slab))


def slab_depth(x: Operand, w: Operand, tiles: Tiles) -> int | None:
    """Rows of `w` in a slab, or None if the split-K kernel does not suit these sizes."""
    tokens, depth = x.values.shape
    slab = common.round_up(tiles.depth, SUBLANES * w.group if w.group else LANES)
    suits = tokens <= SPLIT_K_TOKENS and depth % (slab * tiles.splits) == 0
    return slab if suits and not w.transposed and slab % (x.group or slab) == 0 else None


@functools.partial(jax.jit, static_argnames=("columns", "dtype", "tiles"))
def split_k_matmul(
    x: Operand, w: Operand, *, columns: int, dtype: DTypeLike, tiles: Tiles
) -> Float[Array, "T columns"]:
    """`x @ w` for few tokens. Integer parts of the sum are added exactly, and scaled once."""
    (tokens, depth), stored_columns = x.values.shape, w.values.shape[1]
    slab = slab_depth(x, w, tiles)
    if slab is None:
        raise ValueError(f"{tokens} tokens of depth {depth} cannot be split as {tiles}")
    slabs = depth // slab // tiles.splits
    rows, stored_rows = common.round_up(tokens, SUBLANES), slab // 2 if w.nibbles else slab
    dequantized = 0 if w.multiplied_as is None else 8 * _DEPTH_STEP
    column_bytes = w.column_bytes() * slab // depth + 20 * rows + dequantized
    block_columns = common.even_block(stored_columns, common.VMEM_BUDGET // column_bytes, LANES)

    def weight_spec(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((size, block_columns), lambda s, j, k: (s * slabs + k, j))

    # Scales of whole rows and columns wait for the sum over all the splits.
    lhs, rhs = (a.like(a.values, None) if a.is_scaled_last else a for a in (x, w))
    rhs_specs = rhs.like(weight_spec(stored_rows), weight_spec(slab // (w.group or slab)))
    parts = pl.pallas_call(
        _split_k_kernel,
        out_shape=jax.ShapeDtypeStruct((tiles.splits, tokens, stored_columns), sum_dtype(x, w)),
        grid=(tiles.splits, pl.cdiv(stored_columns, block_columns), slabs),
        in_specs=[
            lhs.like(
                pl.BlockSpec((rows, slab), lambda s, _, k: (0, s * slabs + k)),
                pl.BlockSpec((rows, pl.cdiv(depth, x.group or depth)), lambda *_: (0, 0)),
            ),
            rhs_specs,
        ],
        out_specs=pl.BlockSpec((None, rows, block_columns), lambda s, j, _: (s, 0, j)),
        scratch_shapes=[rhs.scale_buffer(rhs_specs)],
        compiler_params=common.compiler_params(parallel=2, serial=1),
        name="split_k_matmul",
    )(lhs, rhs)
    return scale_sums(parts.sum(axis=0), x, w)[:, :columns].astype(dtype)


def _split_k_kernel(x: Operand, w: Operand, sums: Any, scale_buffer: Any) -> None:
    step = pl.program_id(2)

    @pl.when(step == 0)
    def _() -> None:
        sums[...] = jnp.zeros(sums.shape, sums.dtype)

    slab = pl.program_id(0) * pl.num_programs(2) + step
    w = w.with_scales_in(scale_buffer)
    sums[...] += accumulate(x, w, _DEPTH_STEP, x_start=slab * x.values.shape[1])

"""Quantizes tokens and copies them into expert order, in one pass over memory.

XLA writes the quantized tokens out and reads each back once for every expert it goes to. Here
they stay in VMEM: the first grid steps quantize tiles of tokens, the rest emit tiles of rows.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import INT8_ROWS, LANES, SUBLANES
from pallas_kernels.tpu.product import Operand, fits_lanes
from pallas_kernels.tpu.quantizer import Quantizer

# Only rows of 32-bit words can be addressed singly, so a word holds a code from each quarter.
_QUARTERS = 4


@dataclasses.dataclass(frozen=True)
class Tiles:
    tokens: int = 32
    rows: int = 128

    def __post_init__(self) -> None:
        common.check_multiples(self, tokens=INT8_ROWS, rows=INT8_ROWS)


def refusal(tokens: int, hidden: int, rows: int, quantizer: Quantizer) -> str | None:
    if hidden % LANES:
        return f"the hidden size must be a multiple of {LANES}, got {hidden}"
    if not fits_lanes(quantizer.group):
        return f"group_size must be 16, 32, 64 or a multiple of 128, got {quantizer.group}"
    token_bytes = 4 * (_words(hidden) + common.round_up(quantizer.groups(hidden), LANES))
    blocks = 3 * Tiles.rows + 17 * Tiles.tokens  # counted in tokens of that size
    if (tokens + blocks) * token_bytes > common.VMEM_BUDGET:
        return f"{tokens} tokens of {hidden} values do not fit VMEM"
    if 4 * rows > common.SMEM_BUDGET:
        return f"the indices of {rows} rows do not fit SMEM"
    return None


@functools.partial(jax.jit, static_argnames=("quantizer", "tiles"))
def quantize_and_gather(
    x: Float[Array, "T H"], row_tokens: Int32[Array, " M"], *, quantizer: Quantizer, tiles: Tiles
) -> Operand:
    """`x[row_tokens]`, quantized. A negative token gives a row of zeros."""
    (tokens, hidden), (rows,) = x.shape, row_tokens.shape
    groups = quantizer.groups(hidden)
    block_tokens = min(tiles.tokens, common.round_up(tokens, SUBLANES))
    block_rows = min(tiles.rows, common.round_up(rows, INT8_ROWS))
    token_steps, row_steps = pl.cdiv(tokens, block_tokens), pl.cdiv(rows, block_rows)
    blank = token_steps * block_tokens
    row_tokens = jnp.where(row_tokens < 0, blank, jnp.minimum(row_tokens, tokens - 1))
    row_tokens = jnp.pad(row_tokens, (0, row_steps * block_rows - rows))

    def row_spec(a: jax.ShapeDtypeStruct) -> pl.BlockSpec:
        shape = (block_rows, a.shape[1])
        return pl.BlockSpec(shape, lambda i, _: (jnp.maximum(i - token_steps, 0), 0))

    out = quantizer.results((rows, hidden), (rows, groups))
    x_spec = pl.BlockSpec((block_tokens, hidden), lambda i, _: (jnp.minimum(i, token_steps - 1), 0))
    return pl.pallas_call(
        functools.partial(_kernel, token_steps=token_steps),
        out_shape=out,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(token_steps + row_steps,),
            in_specs=[x_spec],
            out_specs=jax.tree.map(row_spec, out),
            scratch_shapes=[
                pltpu.VMEM((blank + SUBLANES, _words(hidden)), jnp.int32),
                pltpu.VMEM((blank + SUBLANES, groups), jnp.float32),
                pltpu.VMEM((block_rows, _words(hidden)), jnp.int32),
            ],
        ),
        compiler_params=common.compiler_params(parallel=0, serial=1),
        name="dispatch",
    )(row_tokens, x)


def _words(hidden: int) -> int:
    return common.round_up(pl.cdiv(hidden, _QUARTERS), LANES)


def _kernel(
    row_tokens: Any,
    x: Any,
    out: Operand,
    token_words: Any,
    token_scales: Any,
    row_words: Any,
    *,
    token_steps: int,
) -> None:
    step = pl.program_id(0)
    (block_tokens, hidden), (block_rows, width) = x.shape, row_words.shape
    quarters = [(at, min(width, hidden - at)) for at in range(0, hidden, width)]

    @pl.when(step == 0)
    def _() -> None:
        for ref in (token_words, token_scales):
            ref[token_steps * block_tokens :, :] = jnp.zeros((SUBLANES, ref.shape[1]), ref.dtype)

    @pl.when(step < token_steps)
    def _() -> None:
        codes, scales = Quantizer(out.group)(x[...].astype(jnp.float32))
        words = jnp.zeros((block_tokens, width), jnp.int32)
        for byte, (at, size) in enumerate(quarters):
            part = (codes[:, at : at + size] & 0xFF) << (8 * byte)
            words |= part if size == width else jnp.pad(part, ((0, 0), (0, width - size)))
        tile = common.aligned(step, block_tokens)
        token_words[tile, :] = words
        token_scales[tile, :] = scales

    @pl.when(step >= token_steps)
    def _() -> None:
        first_row = (step - token_steps) * block_rows

        def copy_row(row: Array) -> None:
            token = pl.ds(row_tokens[first_row + row], 1)
            row_words[pl.ds(row, 1), :] = token_words[token, :]
            out.scales[pl.ds(row, 1), :] = token_scales[token, :]

        @pl.loop(0, block_rows // SUBLANES)
        def _(i: Array) -> None:
            pl.loop(0, SUBLANES, unroll=True)(lambda j: copy_row(i * SUBLANES + j))

        words = row_words[...]
        for byte, (at, size) in enumerate(quarters):
            codes = (words[:, :size] << (24 - 8 * byte)) >> 24
            out.values[:, at : at + size] = codes.astype(jnp.int8)

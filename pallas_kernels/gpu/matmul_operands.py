"""The operands of the grouped matmul: their layout in memory, and their way to the tensor cores.

Integer weights are stored as panels of 64 output channels by 128 bytes of the input axis, a
channel tile's panels one after another, so that a block streams one contiguous range. An int4
panel covers 256 inputs: byte j holds input j in its low nibble and input j + 128 in its high one.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Shaped

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.registers import split_nibbles
from pallas_kernels.gpu.warpgroup import BYTE_MATRIX, Ref, Scalar, plgpu

CHANNELS = 64  # per panel and per warpgroup
PANEL_BYTES = 128
GROUP_SIZES = (32, 64, 128, 256, 512, 1024)
LEAST_REGISTER_DEPTH = 64  # ptxas miscompiles an 8-bit register operand of depth 32


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "scales"],
    meta_fields=["group_size"],
)
@dataclasses.dataclass(frozen=True)
class Activations:
    values: Shaped[Array, "M I"]  # 16-bit floats, or int8 with scales
    scales: Float32[Array, "groups M"] | None = None
    group_size: int | None = None


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "scales"],
    meta_fields=["bits", "group_size"],
)
@dataclasses.dataclass(frozen=True)
class StoredWeights:
    """16-bit floats [E, I, O] as they are, or panels [E * O / 64, panels * 64, 128] with scales."""

    values: Shaped[Array, "_ _ _"]
    scales: Float32[Array, "E groups O"] | None = None
    bits: int = 16
    group_size: int | None = None

    @property
    def experts(self) -> int:
        return (self.values if self.scales is None else self.scales).shape[0]

    @property
    def channels(self) -> int:
        return (self.values if self.scales is None else self.scales).shape[2]

    @property
    def panel_inputs(self) -> int:
        return PANEL_BYTES * 8 // self.bits

    def ring(self, stages: int, warpgroups: int, depth: int) -> Any:
        if self.bits == 16:
            return wg.operand_buffer((stages, depth, warpgroups * CHANNELS), self.values.dtype)
        panel_rows = depth // self.panel_inputs * CHANNELS
        return wg.operand_buffer((stages, warpgroups, panel_rows, PANEL_BYTES), jnp.int8)

    def window(self, expert: Scalar, tile: Scalar, step: Scalar, slot: Ref) -> Ref:
        """In a kernel: what fills one slot of the ring, from channel tile `tile` on."""
        values: Ref = self.values
        if self.bits == 16:
            depth, width = slot.shape
            return values.at[expert, pl.ds(step * depth, depth), pl.ds(tile * CHANNELS, width)]
        warpgroups, panel_rows, _ = slot.shape
        tiles = pl.ds(expert * (self.channels // CHANNELS) + tile, warpgroups)
        return values.at[tiles, pl.ds(step * panel_rows, panel_rows)]

    def operands(self, slot: Ref, warpgroup: Scalar, run: int) -> Iterator[tuple[Any, int, int]]:
        """In a kernel: left operands that each cover at most `run` inputs of a slot.

        With each come the first input that it multiplies and the first that it covers.
        """
        if self.bits == 16:
            yield slot.at[:, pl.ds(warpgroup * CHANNELS, CHANNELS)].transpose((1, 0)), 0, 0
            return
        for i in range(slot.shape[1] // CHANNELS):
            panel, start = slot.at[warpgroup, pl.ds(i * CHANNELS, CHANNELS)], i * self.panel_inputs
            if self.bits == 8 and run >= PANEL_BYTES:
                yield panel, start, start
                continue
            codes = plgpu.load(panel, layout=BYTE_MATRIX)
            for j, part in enumerate(split_nibbles(codes) if self.bits == 4 else [codes]):
                yield from _runs(part, start + j * PANEL_BYTES, min(run, PANEL_BYTES))


def _runs(codes: Array, start: int, run: int) -> Iterator[tuple[Array, int, int]]:
    for offset in range(0, codes.shape[1], run):
        part, before = codes[:, offset : offset + run], offset % LEAST_REGISTER_DEPTH
        if run < LEAST_REGISTER_DEPTH:
            zeros = plgpu.layout_cast(jnp.zeros_like(part), BYTE_MATRIX)
            part = jnp.concatenate([zeros, part] if before else [part, zeros], axis=1)
        yield part, start + offset - before, start + offset

"""The operands of the grouped matmul: their layout in memory, and their way to the tensor cores.

Quantized weights are stored as panels of 64 output channels by 128 bytes of the input axis, a
channel tile's panels one after another, so that a block streams one contiguous range. An int4
panel covers 256 inputs: byte j holds input j in its low nibble and input j + 128 in its high one.

In a kernel, `ring` is the weights' shared memory, and `window` what fills one slot of it, from
channel tile `tile` on. `operands` gives a warpgroup's left operands in a slot, each with the first
input that it multiplies.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Shaped

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.registers import nibbles_as_floats, split_nibbles
from pallas_kernels.gpu.warpgroup import BYTE_MATRIX, MATRIX, PER_ROW, Ref, Scalar, plgpu

CHANNELS = 64  # per panel and per warpgroup
PANEL_BYTES = 128
GROUP_SIZES = (32, 64, 128, 256, 512, 1024)
FLOAT_DEPTH = 64  # of one product of 16-bit operands


def _static(**default: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **default)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activations:
    values: Shaped[Array, "M I"]  # 16-bit floats, or int8 with scales
    scales: Float32[Array, "groups M"] | None = None
    group_size: int | None = _static(default=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatWeights:
    """16-bit floats as they are. If `transposed`, the sum is along their last axis."""

    values: Float[Array, "E _ _"]
    transposed: bool = _static(default=False)

    bits, group_size, panel_inputs = 16, None, FLOAT_DEPTH

    @property
    def experts(self) -> int:
        return self.values.shape[0]

    @property
    def channels(self) -> int:
        return self.values.shape[1 if self.transposed else 2]

    def _stored(self, inputs: Any, channels: Any) -> tuple[Any, Any]:
        return (channels, inputs) if self.transposed else (inputs, channels)

    def ring(self, stages: int, warpgroups: int, depth: int) -> Any:
        shape = (stages, *self._stored(depth, warpgroups * CHANNELS))
        return wg.operand_buffer(shape, self.values.dtype)

    def window(self, expert: Scalar, tile: Scalar, step: Scalar, slot: Ref) -> Ref:
        values: Ref = self.values
        depth, width = self._stored(*slot.shape)
        inputs, channels = pl.ds(step * depth, depth), pl.ds(tile * CHANNELS, width)
        return values.at[expert, *self._stored(inputs, channels)]

    def operands(self, slot: Ref, warpgroup: Scalar) -> Iterator[tuple[Any, int]]:
        own = slot.at[self._stored(slice(None), pl.ds(warpgroup * CHANNELS, CHANNELS))]
        yield own if self.transposed else own.transpose((1, 0)), 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Panels:
    """Integer codes, which multiply int8 activations exactly, 128 inputs at a time."""

    values: Shaped[Array, "channel_tiles panel_rows 128"]
    scales: Float[Array, "E groups O"]
    bits: int = _static()
    group_size: int | None = _static()

    @property
    def experts(self) -> int:
        return self.scales.shape[0]

    @property
    def channels(self) -> int:
        return self.scales.shape[2]

    @property
    def panel_inputs(self) -> int:
        return PANEL_BYTES * 8 // self.bits

    def ring(self, stages: int, warpgroups: int, depth: int) -> Any:
        panel_rows = depth // self.panel_inputs * CHANNELS
        return wg.operand_buffer((stages, warpgroups, panel_rows, PANEL_BYTES), self.values.dtype)

    def window(self, expert: Scalar, tile: Scalar, step: Scalar, slot: Ref) -> Ref:
        values: Ref = self.values
        warpgroups, panel_rows, _ = slot.shape
        tiles = pl.ds(expert * (self.channels // CHANNELS) + tile, warpgroups)
        return values.at[tiles, pl.ds(step * panel_rows, panel_rows)]

    def scale_ring(self, slots: int, width: int, depth: int) -> Any:
        groups = pl.cdiv(depth, self.group_size or depth)
        return plgpu.SMEM((slots, groups, width), self.scales.dtype)

    def scale_window(self, expert: Scalar, channel: Scalar, first: Scalar, slot: Ref) -> Ref:
        """The scales from this channel and this input on."""
        scales: Ref = self.scales
        return scale_window(scales.at[expert], self.group_size, first, channel, slot)

    def _panels(self, slot: Ref, warpgroup: Scalar) -> Iterator[tuple[Ref, int]]:
        for i in range(slot.shape[1] // CHANNELS):
            yield slot.at[warpgroup, pl.ds(i * CHANNELS, CHANNELS)], i * self.panel_inputs

    def operands(self, slot: Ref, warpgroup: Scalar) -> Iterator[tuple[Any, int]]:
        for panel, start in self._panels(slot, warpgroup):
            if self.bits == 8:
                yield panel, start
            else:
                low, high = split_nibbles(plgpu.load(panel, layout=BYTE_MATRIX))
                yield from ((low, start), (high, start + PANEL_BYTES))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WidenedPanels(Panels):
    """Integer or fp8 codes, which are scaled and rounded to bfloat16 in registers."""

    def widened(
        self, slot: Ref, scales: Ref, warpgroup: Scalar, tile: Scalar
    ) -> Iterator[tuple[Array, int]]:
        """In place of `operands`. Each is computed only when it is asked for."""
        own = scales.at[:, pl.ds(warpgroup * CHANNELS, CHANNELS)]
        for panel, start in self._panels(slot, warpgroup):
            codes = plgpu.load(panel, layout=MATRIX, optimized=False)
            for first in range(0, self.panel_inputs, FLOAT_DEPTH):
                nibble, byte = divmod(first, PANEL_BYTES)
                part = codes[:, byte : byte + FLOAT_DEPTH]
                yield self._values(part, nibble, own, start + first), start + first

    def _values(self, codes: Array, nibble: Scalar, scales: Ref, first: Scalar) -> Array:
        """`first` counts the inputs that `scales` covers before these. A value is rounded once."""
        floats = nibbles_as_floats(codes, nibble) if self.bits == 4 else codes
        if floats.dtype == jnp.int8:  # It converts fastest to bfloat16, which holds it exactly.
            floats = floats.astype(jnp.bfloat16)
        run, parts = min(self.group_size or FLOAT_DEPTH, FLOAT_DEPTH), []
        for offset in range(0, FLOAT_DEPTH, run):
            group = _group(first + offset, self.group_size)
            scale = plgpu.load(scales.at[group], layout=PER_ROW, optimized=False)
            part = floats[:, offset : offset + run].astype(scale.dtype)
            parts.append((part * wg.along_rows(scale, part.shape)).astype(jnp.bfloat16))
        return jnp.concatenate(parts, axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransposedPanels(WidenedPanels):
    """The sum is along the stored channels, one panel a step. Each of two warpgroups takes half.

    `widened` gives its operand as it is stored, so it must be transposed in shared memory.
    """

    outputs: int = _static()  # the stored inputs that are wanted

    @property
    def channels(self) -> int:
        return self.outputs

    @property
    def panel_inputs(self) -> int:
        return CHANNELS

    def ring(self, stages: int, warpgroups: int, depth: int) -> Any:
        if (warpgroups, depth) != (2, CHANNELS):
            raise ValueError("transposed quantized weights need 2 warpgroups and 1 panel")
        return wg.operand_buffer((stages, 1, CHANNELS, PANEL_BYTES), self.values.dtype, CHANNELS)

    def window(self, expert: Scalar, tile: Scalar, step: Scalar, slot: Ref) -> Ref:
        values: Ref = self.values
        stored_tile = expert * (self.scales.shape[2] // CHANNELS) + step
        panel = lax.div(tile * CHANNELS, super().panel_inputs)
        return values.at[pl.ds(stored_tile, 1), pl.ds(panel * CHANNELS, CHANNELS)]

    def scale_ring(self, slots: int, width: int, depth: int) -> Any:
        return super().scale_ring(slots, depth, width)

    def scale_window(self, expert: Scalar, channel: Scalar, first: Scalar, slot: Ref) -> Ref:
        return super().scale_window(expert, first, channel, slot)

    def widened(
        self, slot: Ref, scales: Ref, warpgroup: Scalar, tile: Scalar
    ) -> Iterator[tuple[Array, int]]:
        first = warpgroup * CHANNELS
        codes = plgpu.load(slot.at[0, :, pl.ds(first, CHANNELS)], layout=MATRIX, optimized=False)
        yield self._values(codes, lax.div(tile, 2) & 1, scales, first), 0


StoredWeights = FloatWeights | Panels


def scale_window(scales: Ref, group_size: int | None, first: Any, left: Any, slot: Ref) -> Ref:
    """What fills `slot` with scales `[groups, width]`, from input `first` and column `left` on."""
    groups, width = slot.shape
    columns = pl.ds(pl.multiple_of(left, 8), width)
    return scales.at[pl.ds(_group(first, group_size), groups), columns]


def _group(first: Scalar, group_size: int | None) -> Scalar:
    return first >> (group_size.bit_length() - 1) if group_size else 0

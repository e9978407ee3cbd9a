"""The grouped matmul's tile settings, and the shared memory that follows from them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.matmul_operands import (
    CHANNELS,
    LEAST_REGISTER_DEPTH,
    PANEL_BYTES,
    Activations,
    StoredWeights,
)
from pallas_kernels.gpu.warpgroup import Ref, plgpu

_MOST_STAGES = 8


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int = 16  # 8, 16, or a multiple of 32 up to 256
    panels: int = 2  # depth of a step, in runs of 128 bytes of one channel
    warpgroups: int = 2  # that multiply
    residents: int = 1  # blocks that share a multiprocessor
    splits: int = 1  # of the input axis
    multiprocessors: int = dataclasses.field(default_factory=wg.multiprocessors)

    def __post_init__(self) -> None:
        if min(dataclasses.astuple(self)) < 1 or self.warpgroups > 4:
            raise ValueError(f"tile settings must be positive, with at most 4 warpgroups: {self}")
        if self.panels.bit_count() != 1:  # or a step could straddle a group of scales
            raise ValueError(f"panels must be a power of two, got {self.panels}")


class _Scales(NamedTuple):
    tokens: Ref
    channels: Sequence[Ref]


class Shared(NamedTuple):
    x: Ref
    weights: Sequence[Ref]
    scales: _Scales | None  # per stage if grouped, else per warpgroup
    scales_loaded: Ref
    loaded: Ref
    consumed: Ref


@dataclasses.dataclass(frozen=True)
class Plan:
    """What follows from the shapes and the tiling."""

    tiling: Tiling
    depth: int  # inputs per step
    steps: int  # per item
    run: int | None  # inputs over which grouped scales are constant
    zero_unused_rows: bool


def shared_memory(x: Activations, weights: Sequence[StoredWeights], plan: Plan) -> Shared:
    """As many stages as fit."""
    tiling, w = plan.tiling, weights[0]
    # A split's integer sums are stored unscaled, so that they add up exactly.
    scaled = x.scales is not None and (plan.run is not None or tiling.splits == 1)
    tile_bytes = max(plan.run or PANEL_BYTES, LEAST_REGISTER_DEPTH)

    def scale_buffer(slots: int, group_size: int | None, width: int) -> Any:
        return plgpu.SMEM((slots, pl.cdiv(plan.depth, group_size or plan.depth), width), "float32")

    for stages in range(_MOST_STAGES, 1, -1):
        slots, width = (stages, tiling.warpgroups) if plan.run else (tiling.warpgroups, 1)
        buffers = (
            wg.operand_buffer((stages, tiling.rows, plan.depth), x.values.dtype, tile_bytes),
            [w.ring(stages, tiling.warpgroups, plan.depth) for w in weights],
            _Scales(
                scale_buffer(slots, x.group_size, max(tiling.rows, 32)),  # copies are 128 bytes
                [scale_buffer(slots, w.group_size, width * CHANNELS) for w in weights],
            )
            if scaled
            else None,
        )
        if wg.fits_shared_memory(buffers, tiling.residents):
            copies = 1 + len(weights)
            return Shared(
                *buffers,
                plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.warpgroups),
                plgpu.Barrier(num_arrivals=copies * (2 if plan.run else 1), num_barriers=stages),
                plgpu.Barrier(num_arrivals=tiling.warpgroups, num_barriers=stages),
            )
    raise ValueError(f"two steps of {tiling} with {w.bits}-bit weights exceed shared memory")

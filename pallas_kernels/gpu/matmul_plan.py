"""The grouped matmul's tile settings, and the shared memory that follows from them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.matmul_operands import (
    CHANNELS,
    Activations,
    Panels,
    StoredWeights,
    TransposedPanels,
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


class Shared(NamedTuple):
    x: Ref
    weights: Sequence[Ref]
    token_scales: Ref  # Scales have a slot per stage if they are streamed, else per warpgroup.
    channel_scales: Sequence[Ref]
    turned: Ref  # two transposed operands for each warpgroup
    scales_loaded: Ref
    loaded: Ref
    consumed: Ref


@dataclasses.dataclass(frozen=True)
class Plan:
    """What follows from the shapes and the tiling."""

    tiling: Tiling
    depth: int  # inputs per step
    steps: int  # per item
    streams_scales: bool  # through the ring, as they cannot wait for the epilogue
    zero_unused_rows: bool


def shared_memory(x: Activations, weights: Sequence[StoredWeights], plan: Plan) -> Shared:
    """As many stages as fit."""
    tiling, w = plan.tiling, weights[0]
    # A split's integer sums are stored unscaled, so that they add up exactly.
    applies_scales = plan.streams_scales or tiling.splits == 1
    scaled = [w for w in weights if applies_scales and isinstance(w, Panels)]
    has_token_scales = applies_scales and x.scales is not None
    groups = pl.cdiv(plan.depth, x.group_size or plan.depth)
    turned = wg.operand_buffer((tiling.warpgroups, 2, CHANNELS, CHANNELS), x.values.dtype)
    scale_copies = has_token_scales + len(scaled)
    copies = 1 + len(weights) + plan.streams_scales * scale_copies

    for stages in range(_MOST_STAGES, 1, -1):
        slots, tiles = (
            (stages, tiling.warpgroups) if plan.streams_scales else (tiling.warpgroups, 1)
        )
        tokens = plgpu.SMEM((slots, groups, max(tiling.rows, 32)), "float32")  # 128 bytes a copy
        buffers = (
            wg.operand_buffer((stages, tiling.rows, plan.depth), x.values.dtype),
            [w.ring(stages, tiling.warpgroups, plan.depth) for w in weights],
            tokens if has_token_scales else None,
            [w.scale_ring(slots, tiles * CHANNELS, plan.depth) for w in scaled],
            turned if isinstance(w, TransposedPanels) else None,
        )
        if wg.fits_shared_memory(buffers, tiling.residents):
            return Shared(
                *buffers,
                plgpu.Barrier(num_arrivals=max(scale_copies, 1), num_barriers=tiling.warpgroups),
                plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
                plgpu.Barrier(num_arrivals=tiling.warpgroups, num_barriers=stages),
            )
    raise ValueError(f"two steps of {tiling} with {w.bits}-bit weights exceed shared memory")

"""Runs the TPU kernels on a CPU, in Pallas's simulation of the chip's memories and DMAs."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import dispatch
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

_races_seen: list[bool] = []


def interpret_mode(cores: int = 1) -> AbstractContextManager[None]:
    """Kernels traced in this context are interpreted when they run, which may be after it ends.

    Fresh memory holds NaN, a DMA lands only when it is awaited, and an access out of bounds raises.
    With two `cores`, parallel grid axes are shared out as on v5p. Call `finish` afterwards.
    """
    _remember_races()
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=cores)
    return pltpu.force_tpu_interpret_mode(params)


def finish() -> None:
    """Raises if any kernel had a race, and forgets a failure that would break later kernels."""
    try:
        jax.effects_barrier()
        if any(_races_seen):
            raise RuntimeError("the TPU interpreter found a race, and printed the two accesses")
    finally:
        _races_seen.clear()
        pltpu.reset_tpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()


@functools.cache
def _remember_races() -> None:
    """Before jax 0.12 a race is only printed, and the next kernel replaces the record of it."""
    module: Any = interpret_pallas_call
    clear_memory = module._clear_shared_memory

    def end_of_kernel() -> None:
        if module.races.races_found:
            _races_seen.append(True)
        clear_memory()

    module._clear_shared_memory = end_of_kernel

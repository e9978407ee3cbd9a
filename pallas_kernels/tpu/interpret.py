"""Runs the TPU kernels on a CPU, in Pallas's simulation of the chip's memories and DMAs."""

from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import jax_private
from pallas_kernels.jax_private import _clean_up_shared_memory, runtime_tokens
from pallas_kernels.mode import interpreted

jax_private.require("races")
_races_seen: list[bool] = []


def interpret_mode(cores: int = 1) -> AbstractContextManager[None]:
    """Kernels lowered in this context are interpreted when they run, which may be after it ends.

    Fresh memory holds NaN, a DMA lands only when it is awaited, and an access out of bounds raises.
    With two `cores`, parallel grid axes are shared out as on v5p. Call `finish` afterwards.
    """
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=cores)
    mode = pltpu.force_tpu_interpret_mode(params)
    return interpreted(mode, _clean_up_shared_memory=_end_of_kernel)


def finish() -> None:
    """Raises if any kernel had a race, and forgets a failure that would break later kernels."""
    try:
        jax.effects_barrier()
        if _races_seen:
            raise RuntimeError("the TPU interpreter found a race, and printed the two accesses")
    finally:
        _races_seen.clear()
        pltpu.reset_tpu_interpret_mode_state()
        runtime_tokens.clear()


def _end_of_kernel(*arguments: Any) -> Any:
    """Before jax 0.12 a race is only printed, and the next kernel replaces the record of it."""
    if jax_private.races.races_found:
        _races_seen.append(True)
    return _clean_up_shared_memory(*arguments)

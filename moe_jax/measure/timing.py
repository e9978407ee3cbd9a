"""Times a compiled call on the default device, with nothing of its operands left in the cache."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

K = TypeVar("K")

_FEWEST_RUNS, _MOST_RUNS = 3, 15
_ENOUGH_SECONDS = 0.15
_FLUSH_BYTES = 256 * 2**20  # five times an H100's L2
_TPU_QUEUE = 10  # calls issued together, so that the chip does not wait for the host


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median run. On a GPU, `launches` has the name and seconds of each of its kernels."""

    seconds: float
    launches: tuple[tuple[str, float], ...] = ()


@functools.cache
def _compiled_flush() -> tuple[Callable[..., Any], Callable[..., Any]]:
    # Reading evicts without leaving dirty lines, whose write-back the next kernel would pay for.
    make = jax.jit(lambda: jnp.arange(_FLUSH_BYTES // 4)).lower().compile()
    return make, jax.jit(jnp.max).lower(make.out_info).compile()


def prepare() -> None:
    """Compiles what `Timer` needs, ahead of the time when the device must be quiet."""
    _compiled_flush()


class Timer:
    def __init__(self) -> None:
        make, read = _compiled_flush()
        self._flush = functools.partial(read, make())
        platform = jax.default_backend()
        self._time_once = {"gpu": _kernel_time, "tpu": _queued_time}.get(platform, _wall_time)

    def __call__(self, run: Callable[[], Any]) -> Timing:
        jax.block_until_ready(run())
        runs: list[Timing] = []
        deadline = time.perf_counter() + _ENOUGH_SECONDS
        while len(runs) < (_MOST_RUNS if time.perf_counter() < deadline else _FEWEST_RUNS):
            runs.append(self.once(run))
        median = statistics.median_low(run.seconds for run in runs)
        return next(run for run in runs if run.seconds == median)

    def once(self, run: Callable[[], Any]) -> Timing:
        self._flush().block_until_ready()
        return self._time_once(run)

    def in_turns(self, runs: Mapping[K, Callable[[], Any]], rounds: int) -> dict[K, list[float]]:
        """The seconds of each run in each round. Taking turns, all meet the same drift."""
        taken = [
            {name: self.once(run).seconds for name, run in runs.items()} for _ in range(rounds)
        ]
        return {name: [seconds[name] for seconds in taken] for name in runs}


def _wall_time(run: Callable[[], Any]) -> Timing:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return Timing(time.perf_counter() - start)


def _queued_time(run: Callable[[], Any]) -> Timing:
    def run_queue() -> Any:
        for _ in range(_TPU_QUEUE - 1):
            run()
        return run()

    return Timing(_wall_time(run_queue).seconds / _TPU_QUEUE)


def _kernel_time(run: Callable[[], Any]) -> Timing:
    """The sum of the kernels' durations by CUPTI, without the gaps between them."""
    # Mosaic GPU's own `measure` warms the cache just before it records, so go one level down.
    from jax.experimental.mosaic.gpu import profiler

    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext  # type: ignore[union-attr, unused-ignore]
    cupti._cupti_init()
    try:
        jax.block_until_ready(run())
    finally:
        launches = tuple((name, ms / 1e3) for name, ms in cupti._cupti_get_timings(False))
    if not launches:
        raise RuntimeError("CUPTI recorded no kernel; is another profiler attached?")
    return Timing(sum(seconds for _, seconds in launches), launches)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, by a kernel that streams a large array."""
    x = jnp.arange(2**25 if jax.default_backend() == "cpu" else 2**28)
    if jax.default_backend() == "cpu":
        # In place, or the time would be that of the page faults of a fresh result.
        invert, held = jax.jit(jnp.invert, donate_argnums=0), [x]

        def copy() -> Any:
            held.append(invert(held.pop()))
            return held[0]
    else:
        copy = functools.partial(jax.jit(jnp.invert), x)
    return 2 * x.nbytes / Timer()(copy).seconds

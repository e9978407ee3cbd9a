"""Times a compiled call by the clock, starting with none of its operands in the cache."""

import dataclasses
import functools
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import psutil

K = TypeVar("K")
Run = Callable[[], Any]

_FEWEST_RUNS, _MOST_RUNS = 3, 15
_ENOUGH_SECONDS = 0.15
_FLUSH_BYTES = 256 * 2**20  # five times an H100's L2
_QUEUE = 10
_LONG_SECONDS = 0.01  # beside which starting a call and waiting for its end cost nothing
_MOST_CALLS = 8


@dataclasses.dataclass(frozen=True)
class Summary:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Summary":
        return cls(statistics.median(values), min(values), max(values))


def seconds_of(run: Run) -> float:
    """Of one call, until its result is ready, with the caches as they are."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def peak_memory(run: Run) -> int:
    """The most resident bytes during a call, Python, JAX and compiling included."""
    process, seen, done = psutil.Process(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    run()
    done.set()
    return max(seen)


@functools.cache
def _compiled_flush() -> tuple[Callable[..., Any], Callable[..., Any]]:
    # Reading evicts without leaving dirty lines, whose write-back the next kernel would pay for.
    make = jax.jit(lambda: jnp.arange(_FLUSH_BYTES // 4)).lower().compile()
    return make, jax.jit(jnp.max).lower(make.out_info).compile()


def prepare() -> None:
    """Compiles what `Timer` needs, ahead of the time when the device must be quiet."""
    _compiled_flush()


class Timer:
    """On an accelerator, short calls are issued in a queue, as a loop of steps issues them."""

    def __init__(self) -> None:
        make, read = _compiled_flush()
        self._flush = functools.partial(read, make())

    def __call__(self, run: Run) -> float:
        """The median seconds, after a run to warm up."""
        jax.block_until_ready(run())
        runs: list[float] = []
        deadline = time.perf_counter() + _ENOUGH_SECONDS
        while len(runs) < (_MOST_RUNS if time.perf_counter() < deadline else _FEWEST_RUNS):
            runs.append(self.once(run))
        return statistics.median(runs)

    def once(self, run: Run) -> float:
        seconds = self._queued(run, 1)
        is_enough = seconds > _LONG_SECONDS or not _on_accelerator()
        return seconds if is_enough else self._queued(run, _QUEUE)

    def in_turns(self, runs: Mapping[K, Run], rounds: int) -> dict[K, Summary]:
        """The seconds of each run, which must be warm. Taking turns, all meet the same drift."""
        taken = [{name: self.once(run) for name, run in runs.items()} for _ in range(rounds)]
        return {name: Summary.of([seconds[name] for seconds in taken]) for name in runs}

    def _queued(self, run: Run, count: int) -> float:
        def queue() -> Any:
            for _ in range(count - 1):
                run()
            return run()

        self._flush().block_until_ready()
        return seconds_of(queue) / count


def calls_per_program(bytes_each: int) -> int:
    """How many calls to time as one program. Alone, a small op would time Python's dispatch."""
    return min(-(-_FLUSH_BYTES // bytes_each), _MOST_CALLS) if _on_accelerator() else 1


def in_a_row(call: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Makes the call for each tuple of operands, one after another like a model's layers.

    All operands are arguments and all results are returned, so XLA can merge or drop no call.
    """

    def program(first: Any, *others: Any) -> list[Any]:
        results = [call(*first)]
        for operands in others:
            operands, results[-1] = jax.lax.optimization_barrier((operands, results[-1]))
            results.append(call(*operands))
        return results

    return program


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, by a kernel that streams a large array."""
    x = jnp.arange(2**28 if _on_accelerator() else 2**25)
    # In place, or a CPU's time would be that of the page faults of a fresh result.
    invert, held, size = jax.jit(jnp.invert, donate_argnums=0), [x], x.nbytes

    def copy() -> Any:
        held.append(invert(held.pop()))
        return held[0]

    return 2 * size / Timer()(copy)


def _on_accelerator() -> bool:
    return jax.default_backend() != "cpu"

"""Runs each trial in a child process, so that a variant which hangs or crashes costs only itself.

Children compile side by side, then take the device one at a time while the rest sleep. After a
fault a new child tries the remaining variants, since a faulty kernel leaves a process's device
unusable. The parent never opens the device, which on a TPU only one process can hold.
"""

import collections
import dataclasses
import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Protocol

import jax

from moe_jax.measure import timing
from moe_jax.measure.results import WHOLE, Result, are_final, one_line

NO_ANSWER = "no answer"  # begins the reason of a variant that hung

_EXIT_SECONDS = 10


class Trial(Protocol):
    """A workload's variants, with XLA's first. The methods are called in this order."""

    planned: list[Result]

    def prepare(self) -> None:
        """Compiles what the variants share."""

    def compile(self, variant: Result) -> None: ...

    def start(self) -> None:
        """Makes the operands. From here on the trial has the device to itself."""

    def run(self, variant: Result) -> Result: ...


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    kind: str
    jax_version: str
    copy_bandwidth: float | None  # bytes read and written per second


class _PastDeadline(Exception):
    """Time is up, through no fault of a child's."""


class _Child:
    """A process that runs `work(connection, *args)`. Its faults become ChildProcessError."""

    def __init__(self, work: Callable[..., None], *args: Any, deadline: float = math.inf) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, theirs, *args), daemon=True)
        self._process.start()
        self._deadline, self.started = deadline, time.monotonic()
        theirs.close()

    def receive(self, timeout: float, since: float | None = None) -> Any:
        limit = (since or time.monotonic()) + timeout
        if not self.connection.poll(max(min(limit, self._deadline) - time.monotonic(), 0)):
            if limit > self._deadline:
                raise _PastDeadline
            raise ChildProcessError(f"{NO_ANSWER} in {timeout:g} s")
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            raise ChildProcessError(f"the process died, status {self._process.exitcode}") from None
        if isinstance(message, ChildProcessError):
            raise message
        return message

    def stop(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self.connection.close()


def _serve(work: Callable[..., None], connection: Connection, *args: Any) -> None:
    # Many children share a GPU. The allocator stays the usual one, as it is part of the time.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        work(connection, *args)
    except Exception as error:
        connection.send(ChildProcessError(one_line(error)))
    except KeyboardInterrupt:
        pass  # the parent has it too


def describe_device(*, measure: bool, timeout: float) -> Device:
    child = _Child(_describe, measure)
    try:
        device = child.receive(timeout)
    except ChildProcessError as error:
        child.stop()
        raise ChildProcessError(f"could not use JAX's default device: {error}") from None
    try:
        return dataclasses.replace(device, copy_bandwidth=child.receive(timeout))
    except ChildProcessError:
        return device  # The bandwidth only fills a column of the table.
    finally:
        child.stop()


def _describe(connection: Connection, measure: bool) -> None:
    device = jax.devices()[0]
    connection.send(Device(device.platform, device.device_kind, jax.__version__, None))
    connection.send(timing.copy_bandwidth() if measure else None)


def run(
    trials: Mapping[str, Callable[[], Trial]], device: Device, *, jobs: int, timeout: float
) -> Iterator[list[Result]]:
    """Each workload's final results, in order, so that none comes before its op's edge workloads.

    Args:
        trials: for each workload, what builds its trial in a child.
        jobs: how many compile at once.
        timeout: the seconds that a child has to compile. A variant has a tenth of that to run.
    """
    jobs = 1 if device.platform == "tpu" else jobs
    unfinished, unreported = dict(trials), collections.deque(trials)
    known: dict[str, list[Result]] = {}
    while wave := dict(itertools.islice(unfinished.items(), jobs)):
        for results in attempt(wave, known, timeout=timeout, run_timeout=timeout / 10):
            known[results[0].workload] = results
            if are_final(results):
                unfinished.pop(results[0].workload, None)
            while unreported and unreported[0] not in unfinished:
                yield known[unreported.popleft()]


def attempt(
    trials: Mapping[str, Callable[[], Trial]],
    earlier: Mapping[str, Sequence[Result]],
    *,
    timeout: float,
    run_timeout: float,
    deadline: float = math.inf,
) -> Iterator[list[Result]]:
    """Gives each trial one child, and yields all its results whenever one of them changes.

    Variants that were not reached, after a fault or by the `deadline` on `time.monotonic`, stay
    pending. A later call that gets these results as `earlier` goes on with them.
    """
    attempts = [_Attempt(n, build, earlier.get(n, ()), deadline) for n, build in trials.items()]
    try:
        for each in attempts:
            yield from each.compile(timeout)
        for each in attempts:
            yield from each.run(run_timeout)
    except _PastDeadline:
        return
    finally:
        for each in attempts:
            each.stop()


def _try(connection: Connection, build: Callable[[], Trial], earlier: Sequence[Result]) -> None:
    """The child's side of `_Attempt`."""
    trial = build()
    # XLA runs again if it passed, since the others are compared with it.
    kept = {r.variant: r for r in earlier if (r.implementation, r.status) != ("xla", "ok")}
    results = [kept.get(variant.variant, variant) for variant in trial.planned]
    connection.send(results)
    trial.prepare()
    connection.send(None)
    for index in _pending(results):
        try:
            trial.compile(results[index])
        except Exception as error:
            results[index] = results[index].failed(f"while compiling: {one_line(error)}")
        connection.send(results[index])
    connection.recv()  # its turn on the device
    trial.start()
    connection.send(None)
    for index in _pending(results):
        connection.send(trial.run(results[index]))


def _pending(results: Sequence[Result]) -> list[int]:
    return [index for index, result in enumerate(results) if result.status == "pending"]


class _Attempt:
    """One child's go at a workload. A fault ends it, and fails whichever variants were at work."""

    def __init__(
        self, name: str, build: Callable[[], Trial], earlier: Sequence[Result], deadline: float
    ) -> None:
        whole = Result(workload=name, op=name.partition("/")[0], implementation=WHOLE)
        self._results = list(earlier) or [whole]
        self._child = _Child(_try, build, earlier, deadline=deadline)
        self._is_ready = False

    def compile(self, timeout: float) -> Iterator[list[Result]]:
        at_work, started = _pending(self._results), self._child.started
        try:
            self._results = self._child.receive(timeout, started)
            at_work = _pending(self._results)
            self._child.receive(timeout, started)
            for index in _pending(self._results):
                at_work = [index]
                self._results[index] = self._child.receive(timeout, started)
                yield list(self._results)
            self._is_ready = True
        except ChildProcessError as error:
            self._fail(at_work, f"while compiling: {error}")
            yield list(self._results)

    def run(self, timeout: float) -> Iterator[list[Result]]:
        at_work = _pending(self._results)
        if self._is_ready and at_work:
            try:
                self._child.connection.send(None)
                self._child.receive(timeout)
                for index in _pending(self._results):
                    at_work = [index]
                    self._results[index] = self._child.receive(timeout)
                    yield list(self._results)
            except OSError as error:
                self._fail(at_work, str(error))
                yield list(self._results)
        self.stop()

    def stop(self) -> None:
        self._child.stop()

    def _fail(self, indices: Sequence[int], reason: str) -> None:
        self.stop()
        for index in indices:
            self._results[index] = self._results[index].failed(reason)

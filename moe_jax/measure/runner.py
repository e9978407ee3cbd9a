"""Runs each workload in a child process, so that a kernel which hangs or crashes costs only that.

Children compile side by side, then take the device one at a time while the rest sleep. The parent
never opens the device, which on a TPU only one process can hold.
"""

import dataclasses
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import jax

from moe_jax.measure import timing
from moe_jax.measure.cases import Case
from moe_jax.measure.trial import Result, Trial, one_line

_EXIT_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    kind: str
    jax_version: str
    copy_bandwidth: float | None  # bytes read and written per second


class _Child:
    """A process that runs `work(connection, *args)`. Its faults become ChildProcessError."""

    def __init__(self, work: Callable[..., None], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, theirs, *args), daemon=True)
        self._process.start()
        theirs.close()

    def receive(self, timeout: float) -> Any:
        if not self.connection.poll(timeout):
            raise ChildProcessError(f"no answer in {timeout:g} s")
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
    # Many children share a GPU, so each must give memory back as soon as it is done with it.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    try:
        work(connection, *args)
    except Exception as error:
        connection.send(ChildProcessError(one_line(error)))
    except KeyboardInterrupt:
        pass  # the parent has it too


def _describe(connection: Connection, measure: bool) -> None:
    device = jax.devices()[0]
    bandwidth = timing.copy_bandwidth() if measure else None
    connection.send(Device(device.platform, device.device_kind, jax.__version__, bandwidth))


def _try_workload(connection: Connection, name: str, case: Case, tune: bool) -> None:
    trial = Trial(name, case, tune=tune)
    connection.send(trial.planned)
    connection.recv()  # its turn on the device
    for result in trial.results():
        connection.send(result)


def describe_device(*, measure: bool, timeout: float) -> Device:
    child = _Child(_describe, measure)
    try:
        return child.receive(timeout)
    except ChildProcessError as error:
        raise ChildProcessError(f"could not use JAX's default device: {error}") from None
    finally:
        child.stop()


def run(
    workloads: Mapping[str, Case], device: Device, *, tune: bool, jobs: int, timeout: float
) -> Iterator[list[Result]]:
    """Each workload's results, in order, as soon as they are known. `jobs` compile at once."""
    jobs = 1 if device.platform == "tpu" else jobs
    names = list(workloads)
    for first in range(0, len(names), jobs):
        wave = names[first : first + jobs]
        children = [_Child(_try_workload, n, workloads[n], tune) for n in wave]
        try:
            plans = [_wait_until_compiled(child, timeout) for child in children]
            for name, child, plan in zip(wave, children, plans, strict=True):
                if isinstance(plan, str):
                    op = workloads[name].op
                    yield [Result(workload=name, op=op, implementation="-", reason=plan)]
                else:
                    yield _collect(child, plan, timeout / 10)
        finally:
            for child in children:
                child.stop()


def _wait_until_compiled(child: _Child, timeout: float) -> list[Result] | str:
    try:
        return child.receive(timeout)
    except ChildProcessError as error:
        child.stop()
        return f"while compiling: {error}"


def _collect(child: _Child, planned: list[Result], timeout: float) -> list[Result]:
    results: list[Result] = []
    try:
        child.connection.send(None)
        for _ in planned:
            results.append(child.receive(timeout))
    except OSError as error:
        culprit, *rest = planned[len(results) :]
        results += [culprit.failed(str(error)), *(r.failed("not reached") for r in rest)]
    finally:
        child.stop()
    return results

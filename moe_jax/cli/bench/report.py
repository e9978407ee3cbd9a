"""What a benchmark found, as a table and as JSON."""

import contextlib
import dataclasses
import json
import math
import platform
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from moe_jax.cli.bench import limits
from moe_jax.native import library

FORMAT_VERSION = 1
OURS, PLAIN = "moe-jax", "plain JAX"


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    device: str
    processor: str
    threads: int | None  # This and the next are None unless the CPU kernels run.
    instruction_set: str | None
    jax_version: str


@dataclasses.dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


@dataclasses.dataclass(frozen=True)
class Row:
    """One workload. docs/commands.md explains the fields."""

    workload: str
    implementation: str
    bytes: int
    operations: int
    errors: dict[str, float | None] = dataclasses.field(default_factory=dict)
    failure: str | None = None
    seconds: dict[str, Spread] = dataclasses.field(default_factory=dict)
    limits: dict[str, Spread] = dataclasses.field(default_factory=dict)
    limit: str | None = None
    share: float | None = None
    speedup: float | None = None

    def checked(self, errors: Mapping[str, float], tolerance: float) -> "Row":
        """Takes moe-jax's error against the reference, then the others' against moe-jax."""
        faults = (
            f"{name} is {error:.1e} from {'the reference' if name == OURS else OURS}, "
            f"over {tolerance:.0e}"
            for name, error in errors.items()
            if error > tolerance
        )
        finite = {name: error if math.isfinite(error) else None for name, error in errors.items()}
        return dataclasses.replace(self, errors=finite, failure=next(faults, None))


def describe_machine() -> Machine:
    device, threads, instruction_set = jax.devices()[0], None, None
    if limits.is_native():
        threads = limits.native_threads()
        instruction_set = library.requested_instruction_set() or library.instruction_sets()[0]
    return Machine(
        device.platform, device.device_kind, _processor(), threads, instruction_set, jax.__version__
    )


def title(machine: Machine) -> str:
    name = machine.processor if machine.platform == "cpu" else machine.device
    kernels = f", {machine.threads} threads, {machine.instruction_set}" if machine.threads else ""
    return f"{name}{kernels}, jax {machine.jax_version}"


def as_json(machine: Machine, rows: Sequence[Any], **more: Any) -> str:
    document = {"version": FORMAT_VERSION, "machine": machine, **more, "rows": rows}
    return json.dumps(document, default=dataclasses.asdict, indent=1)


class Table:
    """Its columns are fixed, so that rows can be printed as they come."""

    def __init__(self, workloads: Iterable[str]) -> None:
        self._width = max(map(len, ["workload", *workloads]))

    def header(self) -> str:
        return self._line("workload", "ms", "spread", "rate", "limit", "share", "plain ms", "ratio")

    def row(self, row: Row) -> str:
        if row.limit is None:
            return f"{row.workload:<{self._width}}  WRONG: {row.failure}"
        ours = row.seconds[OURS]
        work, unit = (row.bytes, "GB/s") if row.limit == "read" else (row.operations, "GOP/s")
        return self._line(
            row.workload,
            f"{ours.median * 1e3:,.3f}",
            f"{(ours.high - ours.low) / ours.median:.0%}",
            f"{work / ours.median / 1e9:,.1f} {unit}",
            f"{row.limits[row.limit].median / 1e9:,.1f} {row.limit}",
            f"{row.share:.0%}",
            f"{row.seconds[PLAIN].median * 1e3:,.3f}",
            f"{row.speedup:.2f}x",
        )

    def _line(self, name: str, *cells: str) -> str:
        widths = (9, 6, 13, 13, 5, 9, 7)
        return " ".join([name.ljust(self._width), *map(str.rjust, cells, widths)])


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()

"""What a benchmark found, and on which machine. These records are its JSON."""

import contextlib
import dataclasses
import json
import math
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from moe_jax.measure.bench import limits
from moe_jax.measure.timing import Summary
from moe_jax.native import library, probes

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
class Row:
    """One workload. docs/performance.md explains the fields."""

    workload: str
    implementation: str
    bytes: int
    operations: int
    errors: dict[str, float | None] = dataclasses.field(default_factory=dict)
    failure: str | None = None
    seconds: dict[str, Summary] = dataclasses.field(default_factory=dict)
    limits: dict[str, Summary] = dataclasses.field(default_factory=dict)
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
        threads = int(probes.multiply(0, int8=False)[1])
        instruction_set = library.use_instruction_set(library.requested_instruction_set())
    return Machine(
        device.platform, device.device_kind, _processor(), threads, instruction_set, jax.__version__
    )


def as_json(machine: Machine, rows: Sequence[Any], **more: Any) -> str:
    document = {"version": FORMAT_VERSION, "machine": machine, **more, "rows": rows}
    return json.dumps(document, default=dataclasses.asdict, indent=1)


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()

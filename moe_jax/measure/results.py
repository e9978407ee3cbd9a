"""What became of one variant of a workload: an implementation, with its tiles and its weights."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, Literal

WHOLE = "-"  # the implementation, if a workload failed before its variants were known


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    workload: str
    op: str
    implementation: Any  # its name, or WHOLE
    regime: str | None = None  # None if no kernel takes the call
    form: str = "*"
    edge: bool = False
    weight_type: str | None = None  # of quantized weights
    unpacked: bool = False  # they are plain, where the kernel's would be packed
    tiles: dict[str, int] = dataclasses.field(default_factory=dict)
    status: Literal["pending", "ok", "failed", "skipped"] = "pending"
    reason: str = ""
    error: float | None = None
    seconds: float | None = None
    bytes: int = 0  # each operand that is used read once, and the result written once
    operations: int = 0

    @property
    def variant(self) -> Hashable:
        return self.implementation, self.unpacked, tuple(sorted(self.tiles.items()))

    def failed(self, reason: str) -> "Result":
        return dataclasses.replace(self, status="failed", reason=reason)


def are_final(results: Iterable[Result]) -> bool:
    return all(result.status != "pending" for result in results)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"

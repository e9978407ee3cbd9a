"""Picks the winners among results, and lays results out as lines of a table."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import moe_jax as mj
from moe_jax.measure.runner import Device
from moe_jax.measure.trial import Result


def winners(results: Iterable[Result], device_kind: str) -> list[mj.tuning.Entry]:
    """For each op and regime, the variant with the lowest geometric mean time.

    It must have passed on every workload of the regime.
    """
    regimes = collections.defaultdict(list)
    for result in results:
        if result.regime is not None:
            regimes[result.op, result.regime].append(result)
    entries = []
    for (op, regime), rivals in regimes.items():
        workloads = {result.workload for result in rivals}
        times: dict[tuple[str, Any], dict[str, float | None]] = collections.defaultdict(dict)
        for r in rivals:
            if r.status == "ok":
                times[r.implementation, tuple(r.tiles.items())][r.workload] = r.seconds
        scores = {
            variant: math.prod(filter(None, seconds.values()))
            for variant, seconds in times.items()
            if seconds.keys() == workloads and any(seconds.values())
        }
        if scores:
            implementation, tiles = min(scores, key=scores.__getitem__)
            entries.append(mj.tuning.Entry(device_kind, op, regime, implementation, dict(tiles)))
    return entries


def title(device: Device) -> str:
    bandwidth = device.copy_bandwidth
    copies = f", copies at {bandwidth / 1e9:,.0f} GB/s" if bandwidth else ""
    return f"{device.kind}, jax {device.jax_version}{copies}"


def format_tiles(tiles: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in tiles.items())


class Table:
    """Its columns are fixed, so that rows can be printed as they come."""

    def __init__(self, workloads: Iterable[str], copy_bandwidth: float | None) -> None:
        self._width = max(map(len, workloads))
        self._copy_bandwidth = copy_bandwidth

    def header(self) -> str:
        speeds = ["us", "GB/s", "of copy", "TOP/s", "vs xla"]
        return self._line("workload", "runs as", "result", ["error", *speeds], "")

    def rows(self, results: Sequence[Result]) -> str:
        """The results of one workload."""
        xla = next((r.seconds for r in results if r.implementation == "xla"), None)
        return "\n".join(self._row(result, xla) for result in results)

    def _row(self, r: Result, xla_seconds: float | None) -> str:
        figures = ["" if r.error is None else f"{r.error:.1e}", *[""] * 5]
        if r.seconds and self._copy_bandwidth:
            figures[1:] = [
                f"{r.seconds * 1e6:,.1f}",
                f"{r.bytes / r.seconds / 1e9:,.1f}",
                f"{r.bytes / r.seconds / self._copy_bandwidth:.0%}",
                f"{r.operations / r.seconds / 1e12:.4g}" if r.operations > 0 else "",
                f"{xla_seconds / r.seconds:.2f}x" if xla_seconds else "",
            ]
        note = "  ".join(filter(None, [format_tiles(r.tiles), r.reason]))
        status = r.status.upper() if r.status == "failed" else r.status
        return self._line(r.workload, r.implementation, status, figures, note)

    def _line(self, name: str, runs_as: str, status: str, figures: list[str], note: str) -> str:
        shown = figures if self._copy_bandwidth else figures[:1]
        columns = "".join(f"{figure:>11}" for figure in shown)
        return f"{name:<{self._width}}  {runs_as:<8} {status:<7}{columns}  {note}".rstrip()

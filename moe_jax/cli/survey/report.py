"""Lays results out as lines of a table."""

from collections.abc import Iterable, Mapping, Sequence

from moe_jax.measure.results import Result
from moe_jax.measure.runner import Device


def title(device: Device) -> str:
    bandwidth = device.copy_bandwidth
    copies = f", copies at {bandwidth / 1e9:,.0f} GB/s" if bandwidth else ""
    return f"{device.kind}, jax {device.jax_version}{copies}"


def format_tiles(tiles: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in tiles.items())


class Table:
    """Its columns are fixed, so that rows can be printed as they come."""

    def __init__(
        self, workloads: Iterable[str], copy_bandwidth: float | None, *, timed: bool
    ) -> None:
        self._width = max(map(len, workloads))
        self._copy_bandwidth, self._timed = copy_bandwidth, timed

    def header(self) -> str:
        speeds = ["us", "GB/s", "of copy", "TOP/s", "vs xla"]
        return self._line("workload", "runs as", "result", ["error", *speeds], "")

    def rows(self, results: Sequence[Result]) -> str:
        """The results of one workload."""
        xla = next((r.seconds for r in results if r.implementation == "xla"), None)
        return "\n".join(self._row(result, xla) for result in results)

    def _row(self, r: Result, xla_seconds: float | None) -> str:
        figures = ["" if r.error is None else f"{r.error:.1e}", *[""] * 5]
        if r.seconds:
            rate = r.bytes / r.seconds
            figures[1:] = [
                f"{r.seconds * 1e6:,.1f}",
                f"{rate / 1e9:,.1f}" if rate else "",
                f"{rate / self._copy_bandwidth:.0%}" if rate and self._copy_bandwidth else "",
                f"{r.operations / r.seconds / 1e12:.4g}" if r.operations > 0 else "",
                f"{xla_seconds / r.seconds:.2f}x" if xla_seconds else "",
            ]
        note = "  ".join(filter(None, ["unpacked" * r.unpacked, format_tiles(r.tiles), r.reason]))
        status = r.status.upper() if r.status == "failed" else r.status
        return self._line(r.workload, r.implementation, status, figures, note)

    def _line(self, name: str, runs_as: str, status: str, figures: list[str], note: str) -> str:
        shown = figures if self._timed else figures[:1]
        columns = "".join(f"{figure:>11}" for figure in shown)
        return f"{name:<{self._width}}  {runs_as:<8} {status:<7}{columns}  {note}".rstrip()

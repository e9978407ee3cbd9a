"""What `check` and `tune` share: their options and their table."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from moe_jax.cli.arguments import add_patterns, positive
from moe_jax.measure import runner
from moe_jax.measure.results import Result
from moe_jax.measure.runner import Device
from moe_jax.native import limits

_MOST_DEFAULT_JOBS = 16  # each job holds a CUDA context of about 0.5 GB


def add_running_arguments(parser: argparse.ArgumentParser) -> None:
    add_patterns(parser)
    parser.add_argument(
        "--jobs",
        type=positive,
        default=min(limits.cpu_count(), _MOST_DEFAULT_JOBS),
        help="workloads that compile at once (default: %(default)s); one at a time runs",
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=300,
        metavar="SECONDS",
        help="the longest a workload may take to compile (default: %(default)s)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_running_arguments(parser)
    parser.add_argument(
        "--dtype", choices=["float16", "float32"], help="in place of the workloads' bfloat16"
    )
    parser.add_argument(
        "--page-size", type=positive, metavar="N", help="in place of the workloads' page sizes"
    )
    parser.add_argument(
        "--group-size", type=positive, metavar="N", help="in place of the workloads' group sizes"
    )
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="append each result to FILE as a line of JSON"
    )


def run(
    args: argparse.Namespace,
    *,
    tune: bool,
    on_progress: Callable[[Device, list[Result]], None] = lambda *_: None,
) -> list[Result]:
    """Prints the table. `on_progress` gets the results so far, after each workload."""
    from moe_jax.measure import workloads  # It brings in Flax, for which --help should not wait.

    if args.save:
        args.save.touch()  # a bad path should fail before the work, not after
    device = runner.describe_device(measure=tune, timeout=args.timeout)
    form = {"dtype": args.dtype, "page_size": args.page_size, "group_size": args.group_size}
    trials = workloads.trials(device.platform, args.patterns, tune=tune, **form)
    table = Table(trials, device.copy_bandwidth, timed=tune)
    print(title(device), table.header(), sep="\n", flush=True)
    results: list[Result] = []
    for new in runner.run(trials, device, jobs=args.jobs, timeout=args.timeout):
        results += new
        print(table.rows(new), flush=True)
        if args.save:
            with args.save.open("a") as file:
                for result in new:
                    print(json.dumps(vars(device) | dataclasses.asdict(result)), file=file)
        on_progress(device, results)
    return results


def conclude(results: list[Result]) -> int:
    """Prints the counts, and returns the exit status."""
    statuses = [result.status for result in results]
    print(*(f"{statuses.count(s)} {s}" for s in ("ok", "failed", "skipped")), sep=", ")
    return int("failed" in statuses)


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

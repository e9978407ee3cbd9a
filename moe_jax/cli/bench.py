"""Time the ops against this machine's limits and against plain jitted JAX.

Each result is checked before it is timed. The exit status is 1 if one is wrong.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from moe_jax.cli.arguments import add_patterns, add_rounds
from moe_jax.measure.bench.contest import Bench
from moe_jax.measure.bench.results import OURS, PLAIN, Machine, Row, as_json, describe_machine
from moe_jax.measure.timing import Timer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_patterns(parser)
    parser.add_argument("--list", action="store_true", help="name the workloads and run nothing")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_rounds(parser, 9)


def run(args: argparse.Namespace) -> int:
    from moe_jax.measure import workloads  # It brings in Flax, for which --help should not wait.

    chosen = workloads.matching(workloads.BENCH, args.patterns)
    if args.list:
        print(json.dumps(list(chosen)) if args.json else "\n".join(chosen))
        return 0
    machine, bench, rows = describe_machine(), Bench(), []
    table, stream = Table(chosen), sys.stderr if args.json else sys.stdout
    print(title(machine), table.header(), sep="\n", file=stream, flush=True)
    for name, case in chosen.items():
        rows.append(bench.measure(name, case, args.rounds))
        print(table.row(rows[-1]), file=stream, flush=True)
    if args.json:
        print(as_json(machine, rows))
    return int(any(row.failure for row in rows))


def run_script(
    description: str,
    available: Mapping[str, Any],
    measure: Callable[[Any, Timer, int], dict[str, Any]],
    outcome: str,
    rounds: int,
    **about: str,
) -> int:
    """The main of a benchmark that prints JSON as `bench --json` does, with rows of its own.

    Each row that has no "failure" is also shown on standard error, in the format `outcome`.
    """
    from moe_jax.measure.workloads import matching

    parser = argparse.ArgumentParser(description=description, epilog=", ".join(available))
    add_patterns(parser)
    add_rounds(parser, rounds)
    args = parser.parse_args()
    try:
        chosen = matching(available, args.patterns)
    except ValueError as error:
        parser.error(str(error))
    timer, rows = Timer(), []
    for name, workload in chosen.items():
        row = {"workload": name, "failure": None, **measure(workload, timer, args.rounds)}
        print(f"{name:<32}{row['failure'] or outcome.format(**row)}", file=sys.stderr, flush=True)
        rows.append(row)
    print(as_json(describe_machine(), rows, **about))
    return int(any(row["failure"] for row in rows))


def title(machine: Machine) -> str:
    name = machine.processor if machine.platform == "cpu" else machine.device
    kernels = f", {machine.threads} threads, {machine.instruction_set}" if machine.threads else ""
    return f"{name}{kernels}, jax {machine.jax_version}"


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

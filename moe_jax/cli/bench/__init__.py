"""Time the ops against this machine's limits and against plain jitted JAX.

Each result is checked before it is timed. The exit status is 1 if one is wrong.
"""

import argparse
import json
import sys

from moe_jax.cli.bench import report, workloads
from moe_jax.cli.bench.contest import Bench
from moe_jax.cli.survey.command import positive
from moe_jax.measure.workloads import matching


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="WORKLOAD",
        help="only workloads whose name contains one of these, such as route or 'moe*int8'",
    )
    parser.add_argument("--list", action="store_true", help="name the workloads and run nothing")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--rounds", type=positive, default=9, help="timed turns for each (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    chosen = matching(workloads.WORKLOADS, args.patterns)
    if args.list:
        print(json.dumps(list(chosen)) if args.json else "\n".join(chosen))
        return 0
    bench, rows = Bench(), []
    table, stream = report.Table(chosen), sys.stderr if args.json else sys.stdout
    print(report.title(bench.machine), table.header(), sep="\n", file=stream, flush=True)
    for name, case in chosen.items():
        rows.append(bench.measure(name, case, args.rounds))
        print(table.row(rows[-1]), file=stream, flush=True)
    if args.json:
        print(report.as_json(bench.machine, rows))
    return int(any(row.failure for row in rows))

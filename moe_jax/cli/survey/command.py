"""The options and the main loop of the commands that survey a device."""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

from moe_jax.cli.survey import report
from moe_jax.measure import runner, workloads
from moe_jax.measure.runner import Device
from moe_jax.measure.trial import Result

_MOST_DEFAULT_JOBS = 16  # each job holds a CUDA context of about 0.5 GB


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="only workloads whose name contains one of these, such as mla or 'v3*int8'",
    )
    parser.add_argument(
        "--jobs",
        type=positive,
        default=min(os.cpu_count() or 1, _MOST_DEFAULT_JOBS),
        help="workloads that compile at once (default: %(default)s); one at a time runs",
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=300,
        metavar="SECONDS",
        help="the longest a workload may take to compile (default: %(default)s); "
        "each variant then has a tenth of that to run",
    )
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="append each result to FILE as a line of JSON"
    )


def survey(
    args: argparse.Namespace,
    *,
    tune: bool,
    on_progress: Callable[[Device, list[Result], set[str]], None] = lambda *_: None,
) -> tuple[Device, list[Result]]:
    """Prints the table. `on_progress` gets the results so far, and the ops still to come."""
    if args.save:
        args.save.touch()  # a bad path should fail before the work, not after
    device = runner.describe_device(measure=tune, timeout=args.timeout)
    chosen = workloads.select(device.platform, args.patterns)
    table = report.Table(chosen, device.copy_bandwidth)
    print(report.title(device), table.header(), sep="\n", flush=True)
    results: list[Result] = []
    finished = runner.run(chosen, device, tune=tune, jobs=args.jobs, timeout=args.timeout)
    for done, new in enumerate(finished, 1):
        results += new
        print(table.rows(new), flush=True)
        if args.save:
            with args.save.open("a") as file:
                for result in new:
                    print(json.dumps(vars(device) | dataclasses.asdict(result)), file=file)
        on_progress(device, results, {case.op for case in list(chosen.values())[done:]})
    return device, results


def conclude(results: list[Result]) -> int:
    """Prints the counts, and returns the exit status."""
    statuses = [result.status for result in results]
    print(*(f"{statuses.count(s)} {s}" for s in ("ok", "failed", "skipped")), sep=", ")
    return int("failed" in statuses)

"""The options and the main loop of the commands that survey a device."""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path

from moe_jax.cli.survey import report
from moe_jax.measure import runner, workloads
from moe_jax.measure.results import Result
from moe_jax.measure.runner import Device
from moe_jax.measure.trial import OpTrial
from moe_jax.native import limits

_MOST_DEFAULT_JOBS = 16  # each job holds a CUDA context of about 0.5 GB


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def add_running_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="only workloads whose name contains one of these, such as mla or 'v3*int8'",
    )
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


def survey(
    args: argparse.Namespace,
    *,
    tune: bool,
    on_progress: Callable[[Device, list[Result]], None] = lambda *_: None,
) -> tuple[Device, list[Result]]:
    """Prints the table. `on_progress` gets the results so far, after each workload."""
    if args.save:
        args.save.touch()  # a bad path should fail before the work, not after
    device = runner.describe_device(measure=tune, timeout=args.timeout)
    chosen = workloads.select(device.platform, args.patterns)
    if tune:  # Nothing is unlocked that has not met the awkward sizes.
        chosen = workloads.with_edges(device.platform, chosen)
    form = {"dtype": args.dtype, "page_size": args.page_size, "group_size": args.group_size}
    trials = {
        name: functools.partial(OpTrial, name, workloads.in_another_form(case, **form), tune=tune)
        for name, case in chosen.items()
    }
    table = report.Table(chosen, device.copy_bandwidth, timed=tune)
    print(report.title(device), table.header(), sep="\n", flush=True)
    results: list[Result] = []
    for new in runner.run(trials, device, jobs=args.jobs, timeout=args.timeout):
        results += new
        print(table.rows(new), flush=True)
        if args.save:
            with args.save.open("a") as file:
                for result in new:
                    print(json.dumps(vars(device) | dataclasses.asdict(result)), file=file)
        on_progress(device, results)
    return device, results


def conclude(results: list[Result]) -> int:
    """Prints the counts, and returns the exit status."""
    statuses = [result.status for result in results]
    print(*(f"{statuses.count(s)} {s}" for s in ("ok", "failed", "skipped")), sep=", ")
    return int("failed" in statuses)

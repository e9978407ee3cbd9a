"""Time each kernel's tilings and the XLA version, and store the winners.

Only what has passed the check against the reference is timed. Winners go to your tuning table as
each op finishes. The exit status is 1 if anything fails.
"""

import argparse

from moe_jax import tuning
from moe_jax.cli.survey import command, report
from moe_jax.measure.runner import Device
from moe_jax.measure.trial import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _, results = tune(args)
    return command.conclude(results)


def tune(args: argparse.Namespace) -> tuple[Device, list[Result]]:
    tuning.table()  # a damaged table should fail before the work, not after

    def store(device: Device, results: list[Result], unfinished: set[str]) -> None:
        if entries := report.winners((r for r in results if r.op not in unfinished), device.kind):
            tuning.store(entries)

    device, results = command.survey(args, tune=True, on_progress=store)
    entries = report.winners(results, device.kind)
    print(f"\nStored in {tuning.path()}:" if entries else "\nNo kernel ran, so nothing is stored.")
    for e in entries:
        print(f"  {e.op}, {e.regime}: {e.implementation} {report.format_tiles(e.tiles)}".rstrip())
    return device, results

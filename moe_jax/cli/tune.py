"""Time each kernel's tilings and the XLA version, and store the winners.

Only what has passed the check against the reference is timed. Winners go to your tuning table as
each workload finishes. The exit status is 1 if anything fails.
"""

import argparse

from moe_jax import tuning
from moe_jax.cli import survey
from moe_jax.measure.results import Result
from moe_jax.measure.runner import Device
from moe_jax.measure.winners import winners

add_arguments = survey.add_arguments


def run(args: argparse.Namespace) -> int:
    tuning.store([])  # A damaged or unwritable table should fail before the work, not after.
    before = tuning.snapshot()
    entries: list[tuning.Entry] = []

    def store(device: Device, results: list[Result]) -> None:
        entries[:] = winners(results, device.kind, before.in_force(device.kind))
        tuning.store(entries)

    results = survey.run(args, tune=True, on_progress=store)
    print(f"\nStored in {tuning.path()}:" if entries else "\nNo kernel ran, so nothing is stored.")
    for e in entries:
        calls = f"{e.op}, {e.regime}" + (f" ({e.form})" if e.form != "*" else "")
        print(f"  {calls}: {e.implementation} {survey.format_tiles(e.tiles)}".rstrip())
    return survey.conclude(results)

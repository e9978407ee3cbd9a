"""Checks, tunes and benchmarks every Hopper kernel, then compares the best with the targets.

    PYTHONPATH=. python benchmarks/h100.py --out results [PATTERN ...]

The folder gets results.jsonl, a line per measurement as it is made, and tuning.json, the winners.
Your own tuning table is left alone.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from moe_jax.cli import tune
from moe_jax.cli.survey import command, report
from moe_jax.measure.runner import Device
from moe_jax.measure.trial import Result

# Each gives the most seconds that meet the target, from the work and the copy bandwidth.
TARGETS: dict[str, tuple[str, Callable[[Result, float], float]]] = {
    "mla_attention/lite-128x4096": ("0.24 ms", lambda r, copy: 0.24e-3),
    "mla_attention/v3-128x4096": ("500 TFLOP/s", lambda r, copy: r.operations / 500e12),
    "grouped_matmul/v3-32x4-int8": ("85% of copy", lambda r, copy: r.bytes / (0.85 * copy)),
    "grouped_matmul/v3-8x4096-int8": ("1,000 TOP/s", lambda r, copy: r.operations / 1000e12),
    "post_projection/v3-32-int8": ("75% of copy", lambda r, copy: r.bytes / (0.75 * copy)),
}


def summarize(device: Device, results: list[Result]) -> None:
    """One row for each workload: its fastest kernel."""
    names = dict.fromkeys(result.workload for result in results)
    table = report.Table(names, device.copy_bandwidth)
    print("", report.title(device), table.header(), sep="\n")
    verdicts = []
    for name in names:
        own = [r for r in results if r.workload == name]
        kernels = [r for r in own if r.implementation != "xla"]
        best = min(kernels, key=lambda r: r.seconds or float("inf"))
        print(table.rows([*own, best]).rpartition("\n")[2])
        if name in TARGETS and best.seconds and device.copy_bandwidth:
            target, limit = TARGETS[name]
            share = limit(best, device.copy_bandwidth) / best.seconds
            verdict = "met" if share >= 1 else "missed"
            verdicts.append(f"{name}: {target} {verdict}, at {share:.0%} of that speed")
    print("", *verdicts, sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="FOLDER")
    tune.add_arguments(parser)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    args.save = args.save or args.out / "results.jsonl"
    os.environ["MOE_JAX_TUNING"] = str(args.out / "tuning.json")
    start = time.perf_counter()
    device, results = tune.tune(args)
    summarize(device, results)
    print(f"{time.perf_counter() - start:.0f} s in all")
    return command.conclude(results)


if __name__ == "__main__":
    sys.exit(main())

"""Checks, tunes and times the Hopper kernels, most valuable work first, until a deadline.

    PYTHONPATH=. python benchmarks/h100.py --out results [--resume STATE]

The folder gets state.json, which holds every result so far, and tuning.json, the shipped table with
the winners added. Both are rewritten after each result. Your own tuning table is left alone.
The exit status is 1 if anything has failed, else 3 if work remains.
See docs/internals/pallas-kernels.md.
"""

import argparse
import dataclasses
import fnmatch
import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from moe_jax.cli import survey
from moe_jax.cli.arguments import positive
from moe_jax.measure import runner, workloads
from moe_jax.measure.cases import Case
from moe_jax.measure.model_trial import ModelStep, ModelTrial
from moe_jax.measure.results import Result, are_final
from moe_jax.measure.runner import Device, Trial
from moe_jax.measure.trial import OpTrial
from moe_jax.measure.winners import winners
from moe_jax.ops.core import tuning
from moe_jax.ops.core.target import Target

STATE_VERSION = 1
TURN_SECONDS = 420  # after which a stage gives way to the later ones
WORK_REMAINS = 3


class Limits(NamedTuple):
    least: float  # No wave starts with fewer seconds left, as its compilation would be lost.
    run: float  # A variant that runs for longer has hung.


OP_LIMITS, MODEL_LIMITS = Limits(least=60, run=20), Limits(least=300, run=60)

Workloads = Mapping[str, Case | ModelStep]

# A workload belongs to the first pattern that matches it, and runs in the patterns' order.
STAGES = {
    "correctness": ["moe_ffn/edge*int4g32", "grouped*/edge*int4g32", "*/edge*page16", "*/edge*"],
    "MLA decode and the expert products": [
        *("mla*x4096", "moe_ffn/*int8g32", "moe_ffn/*int4g32", "moe_ffn/*bf16", "mla*x4096-int8"),
        # Dense int8 weights are packed once the experts' are, so they need their kernels too.
        *("matmul/*int8g32", "post*int8g32", "moe_ffn/*fp8", "matmul/*fp8", "post*fp8"),
        *("mla_attention/*x*", "mla*ragged*", "grouped_matmul/v3*-int8", "moe_ffn/*"),
    ],
    "whole models": ["model/*"],
    "the other kernels": [
        *("mla*", "choose_tokens/*", "route/*", "paged*granite*", "matmul/*", "post*", "*"),
    ],
}

# Each gives the most seconds that meet the target, from the work and the copy bandwidth.
TARGETS: dict[str, tuple[str, Callable[[Result, float], float]]] = {
    "mla_attention/lite-128x4096": ("0.24 ms", lambda r, copy: 0.24e-3),
    "mla_attention/v3-128x4096": ("500 TFLOP/s", lambda r, copy: r.operations / 500e12),
    "grouped_matmul/v3-32x4-int8": ("85% of copy", lambda r, copy: r.bytes / (0.85 * copy)),
    "grouped_matmul/v3-8x4096-int8": ("1,000 TOP/s", lambda r, copy: r.operations / 1000e12),
    "post_projection/v3-32-int8": ("75% of copy", lambda r, copy: r.bytes / (0.75 * copy)),
}


def catalogue(rehearse: bool) -> Workloads:
    if not rehearse:
        # The Hopper kernels refuse the router's float32.
        kept = (n for n in workloads.ACCELERATOR if "/router" not in n)
        return {name: workloads.ACCELERATOR[name] for name in kept} | workloads.MODELS
    return {
        **workloads.matching(workloads.ACCELERATOR, ["ffn/edge-13-int4g32", "edge-decode-page16"]),
        **workloads.matching(workloads.ACCELERATOR, ["gradient/edge-1180", "backward/edge*bf16"]),
        **workloads.matching(workloads.CPU, ["ffn/small-1-", "lite-ragged-int8", "route"]),
        "model/tiny-int4-decode": ModelStep("tiny", "int4", "decode", 2, 70),
        "model/tiny-int8-prefill": ModelStep("tiny", "int8", "prefill", 1, 32),
        "model/tiny-bf16-train": ModelStep("tiny", None, "train", 2, 16),
    }


def in_stages(names: Iterable[str]) -> dict[str, list[str]]:
    left, stages = list(names), {}
    for stage, patterns in STAGES.items():
        stages[stage] = list(dict.fromkeys(n for p in patterns for n in fnmatch.filter(left, p)))
        left = [name for name in left if name not in stages[stage]]
    return stages


def _op_of(name: str) -> str:
    return name.partition("/")[0]


@dataclasses.dataclass
class State:
    """What has been done on one kind of device, with one version of jax."""

    device_kind: str
    jax_version: str
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # spent in each stage
    results: dict[str, list[Result]] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "State":
        try:
            content = json.loads(file.read_bytes())
            if (version := content.pop("version")) != STATE_VERSION:
                raise ValueError(f"its version is {version!r}, not {STATE_VERSION}")
            results = {n: [Result(**r) for r in own] for n, own in content.pop("results").items()}
            return cls(**content, results=results)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{file} is not a state of this benchmark: {error!r}") from error

    def write(self, file: Path) -> None:
        tuning.write_whole(file, json.dumps({"version": STATE_VERSION} | dataclasses.asdict(self)))

    def is_done(self, name: str) -> bool:
        return name in self.results and are_final(self.results[name])

    @property
    def all_results(self) -> list[Result]:
        return [result for own in self.results.values() for result in own]


class Benchmark:
    def __init__(self, cases: Workloads, device: Device, state: State, out: Path) -> None:
        self._cases, self._device, self._state, self._out = cases, device, state, out
        self._stages = in_stages(cases)
        self._stage_of = {n: stage for stage, names in self._stages.items() for n in names}
        self._table = survey.Table(cases, device.copy_bandwidth, timed=True)
        os.environ["MOE_JAX_TUNING"] = str(out / "tuning.json")
        tuning.path().unlink(missing_ok=True)
        self._shipped = tuning.snapshot()

    def run(self, chosen: Iterable[str], deadline: float, jobs: int, timeout: float) -> None:
        state, chosen = self._state, set(chosen)
        self._save()
        print(self._table.header())
        seconds_left = math.inf  # The first wave starts however short the deadline is.
        while seconds_left > 0 and (queue := self._queue(chosen, seconds_left)):
            stage = self._stage_of[queue[0]]
            wave = {n: self._trial(n) for n in queue[:jobs] if self._stage_of[n] == stage}
            origin = time.monotonic() - state.seconds.get(stage, 0)
            run_timeout = self._limits(queue[0]).run
            for results in runner.attempt(
                wave, state.results, timeout=timeout, run_timeout=run_timeout, deadline=deadline
            ):
                state.results[results[0].workload] = results
                self._save()
                if are_final(results):
                    print(self._table.rows(results), flush=True)
            state.seconds[stage] = time.monotonic() - origin
            self._save()
            seconds_left = deadline - time.monotonic()

    def _queue(self, chosen: set[str], seconds_left: float) -> list[str]:
        """In the stages' order, but after the stages with fewer turns. Ops that hang come last."""
        hanging = self._hanging_ops()

        def rank(name: str) -> tuple[bool, float]:
            spent = self._state.seconds.get(self._stage_of[name], 0)
            return _op_of(name) in hanging, spent // TURN_SECONDS

        work = (name for name in self._stage_of if name in chosen and not self._state.is_done(name))
        return sorted((name for name in work if self._limits(name).least <= seconds_left), key=rank)

    def _limits(self, name: str) -> Limits:
        return MODEL_LIMITS if isinstance(self._cases[name], ModelStep) else OP_LIMITS

    def _hanging_ops(self) -> set[str]:
        return {r.op for r in self._state.all_results if r.reason.startswith(runner.NO_ANSWER)}

    def _trial(self, name: str) -> Callable[[], Trial]:
        case = self._cases[name]
        if isinstance(case, Case):
            return functools.partial(OpTrial, name, case, tune=True)
        tuned = [entry for entry in self._winners() if entry.implementation != "xla"]
        faulty = [
            tuning.Entry("*", r.op, r.regime, "xla", form="*" if r.edge else r.form)
            for r in self._state.all_results
            if r.regime and r.status == "failed" and r.implementation != "xla" and not r.tiles
        ]
        hanging = [tuning.Entry("*", op, "*", "xla") for op in self._hanging_ops()]
        return functools.partial(ModelTrial, name, case, faulty + tuned + hanging)

    def _unfinished(self, stage: str) -> list[str]:
        return [name for name in self._stages[stage] if not self._state.is_done(name)]

    def _winners(self) -> list[tuning.Entry]:
        unchecked = set(map(_op_of, self._unfinished("correctness")))
        results = (result for result in self._state.all_results if result.op not in unchecked)
        return winners(results, self._device.kind, self._shipped.in_force(self._device.kind))

    def _save(self) -> None:
        self._state.write(self._out / "state.json")
        tuning.path().unlink(missing_ok=True)
        tuning.store([*self._shipped.entries, *self._winners()])

    def summarize(self) -> int:
        """Prints what matters most last, and returns the exit status."""
        state, copy = self._state, self._device.copy_bandwidth
        failures = {r.workload: r for r in state.all_results[::-1] if r.status == "failed"}
        print("", survey.title(self._device), sep="\n")
        for name, first in failures.items():
            print(f"FAILED {name}, {first.implementation}: {first.reason}")
        for name, results in state.results.items():
            timed = [r for r in results if r.seconds]
            if isinstance(step := self._cases.get(name), ModelStep) and timed:
                speeds = (f"{r.implementation} {step.tokens / r.seconds:,.0f}" for r in timed)
                print(f"{name}: tokens/s with {', '.join(speeds)}")
            kernels = [r for r in timed if r.implementation != "xla"]
            if name in TARGETS and kernels and copy:
                target, limit = TARGETS[name]
                share = max(limit(r, copy) / r.seconds for r in kernels)
                print(f"{name}: {share:.0%} of the speed that {target} needs")
        for stage, names in self._stages.items():
            done = len(names) - len(self._unfinished(stage))
            print(f"{stage}: {done} of {len(names)} done in {state.seconds.get(stage, 0):.0f} s")
        unlocked = sum(entry.implementation != "xla" for entry in self._winners())
        print(f"{tuning.path()} has {unlocked} new entries that take a kernel")
        return 1 if failures else WORK_REMAINS * any(map(self._unfinished, self._stages))


def resumed(files: Iterable[Path | None], device: Device) -> State:
    """From the first of these files that exists."""
    file = next((file for file in files if file and file.exists()), None)
    if file is None:
        print("There is no state to resume, so this starts afresh.")
        return State(device.kind, device.jax_version)
    state = State.read(file)
    if (state.device_kind, state.jax_version) != (device.kind, device.jax_version):
        raise ValueError(
            f"{file} is for {state.device_kind} with jax {state.jax_version}, "
            f"and this is {device.kind} with jax {device.jax_version}"
        )
    return state


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    survey.add_running_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument(
        "--resume", type=Path, metavar="STATE", help="a state.json, for when the folder has none"
    )
    parser.add_argument(
        "--deadline",
        type=positive,
        default=510,
        metavar="SECONDS",
        help="when to stop (default: %(default)s)",
    )
    parser.add_argument(
        "--redo", action="store_true", help="forget the results of the chosen workloads first"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run every stage on small sizes, on any device"
    )
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    deadline = time.monotonic() + args.deadline
    cases = catalogue(args.rehearse)
    chosen = workloads.matching(cases, args.patterns)
    if (args.out / "tuning.json").exists() and not (args.out / "state.json").exists():
        raise ValueError(f"{args.out} has a tuning.json that would be lost; name another --out")
    device = runner.describe_device(measure=True, timeout=min(args.timeout, args.deadline / 2))
    if not args.rehearse and Target.of_kind(device.kind).backend != "hopper":
        raise ValueError(f"JAX's default device is {device.kind}, not a Hopper GPU; try --rehearse")
    state = resumed([args.out / "state.json", args.resume], device)
    if args.redo:
        state.results = {name: own for name, own in state.results.items() if name not in chosen}
    benchmark = Benchmark(cases, device, state, args.out)
    benchmark.run(chosen, deadline, args.jobs, args.timeout)
    return benchmark.summarize()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

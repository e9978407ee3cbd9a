"""The speed of whole models in `mj.Engine`, taking turns with llama.cpp and ik_llama.cpp.

int8 stands against Q8_0, and int4 against Q4_0 experts with the rest in Q8_0. All sides quantize
the same checkpoint and read the same tokens. docs/performance.md has the method.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import peer_models
import races
from llama_peers import EXPERT_TYPES, IK, LLAMA, THREADS, Build, Context, Model
from peer_settings import Setting, candidates

import moe_jax as mj
from moe_jax.cli.arguments import positive
from moe_jax.measure.bench.limits import Probe, make_probes
from moe_jax.measure.bench.results import OURS
from moe_jax.measure.timing import Timer
from moe_jax.models import Decoder
from moe_jax.models.memory import SMALLEST_CACHE_TOKENS, cache_bytes

PHASES = ("prefill", "decode", "long-decode", "batch-decode")
PAGE_SIZE = 64
BATCH_PROMPT = 32
# A faulty conversion leaves almost none. Different rounding leaves about 0.8 or more.
LEAST_SAME_TOKENS = 0.5

Row = dict[str, Any]


def has_phase(model: str, phase: str) -> bool:
    return phase != ("long-decode" if model == peer_models.GRANITE else "batch-decode")


class Comparison(contextlib.ExitStack):
    """One model in one kind of weights, loaded on every side."""

    def __init__(self, name: str, weights: str, builds: dict[str, Build], args: argparse.Namespace):
        super().__init__()
        self.name, self.builds, self.args = name, builds, args
        self.checkpoint = peer_models.checkpoint(name, args.folder)
        self.gguf = next(iter(builds.values())).gguf(name, self.checkpoint, weights)
        self.model: Decoder = mj.load(self.checkpoint, quantize=weights)
        self._loaded: dict[str, Model] = {}

    def prefill(self) -> Row:
        length, rounds = self.args.prompt, self.args.rounds
        text = peer_models.tokens(self.name, self.checkpoint, length + rounds)
        prompts = [text[start : start + length] for start in range(rounds + 1)]
        return {"tokens_per_second": races.prefill(*self._sides("prefill", 1, length + 1), prompts)}

    def decode(self, phase: str, read: Probe) -> Row:
        args, steps = self.args, self.args.generate
        count, length = (args.batch, BATCH_PROMPT) if phase == "batch-decode" else (1, args.prompt)
        copies = -(-args.context // length) if phase == "long-decode" else 1
        text = peer_models.tokens(self.name, self.checkpoint, count * length)
        prompts = [text[start : start + length] for start in range(0, len(text), length)]
        generated = (args.decode_rounds + 2) * (steps + 1)
        sides = self._sides(phase, count, copies * length + generated)
        rates, same = races.Decoding(*sides, prompts, copies, steps).race(args.decode_rounds, read)
        # A copied cache does not hold what the engine's does.
        if copies == 1 and min(same.values()) < LEAST_SAME_TOKENS:
            raise SystemExit(f"the sides disagree: their shares of our tokens are {same}")
        bandwidth = statistics.median(rates.pop(races.READ))
        row = {"tokens_per_second": rates, "same_tokens": same, "read_bytes_per_second": bandwidth}
        if count == 1:
            cache = cache_bytes(self.model, copies * length + generated // 2)
            row["bytes_per_step"] = size = peer_models.step_bytes(self.model) + cache
            row["share_of_bandwidth"] = statistics.median(rates[OURS]) * size / bandwidth
        return row

    def _sides(self, phase: str, sequences: int, length: int) -> tuple[mj.Engine, races.Peers]:
        pages = max(sequences * -(-length // PAGE_SIZE), SMALLEST_CACHE_TOKENS // PAGE_SIZE)
        batch = {"max_batch": sequences} if sequences > 1 else {}
        engine = mj.Engine(self.model, page_size=PAGE_SIZE, num_pages=pages, **batch)
        sequences += phase == "long-decode"  # Copies of a cache arrive as a second sequence.
        return engine, {
            setting.name: Context(
                self._load(setting), setting.context, pages * PAGE_SIZE, sequences
            )
            for setting in candidates(self.name, phase)
            if setting.peer in self.builds
        }

    def _load(self, setting: Setting) -> Model:
        if (key := f"{setting.peer} {setting.model}") not in self._loaded:
            loading = self.builds[setting.peer].load(self.gguf, setting.model)
            self._loaded[key] = self.enter_context(loading)
        return self._loaded[key]


def with_ratio(row: Row) -> Row:
    """Adds the fastest of the settings that ran in every round, and our speed as a multiple."""
    rates = row["tokens_per_second"]
    medians = {n: statistics.median(r) for n, r in rates.items() if len(r) == len(rates[OURS])}
    ours = medians.pop(OURS)
    fastest = max(medians, key=lambda name: medians[name])
    return row | {"fastest": fastest, "ratio": ours / medians[fastest]}


def print_row(row: Row) -> None:
    print("{model}, {weights}, {phase}: {ratio:.2f} times {fastest}".format(**row))
    for name, rates in row["tokens_per_second"].items():
        spread = f"({min(rates):.1f} to {max(rates):.1f} in {len(rates)})"
        line = f"  {name:44} {statistics.median(rates):7.1f} tokens/s {spread:24}"
        if name in row.get("same_tokens", ()):
            line += f" {row['same_tokens'][name]:.0%} of tokens the same"
        elif "share_of_bandwidth" in row:
            line += f" {row['bytes_per_step'] / 1e6:.0f} MB a step, {row['share_of_bandwidth']:.0%}"
            line += f" of {row['read_bytes_per_second'] / 1e9:.1f} GB/s"
        print(line.rstrip(), flush=True)


def compare(builds: dict[str, Build], args: argparse.Namespace) -> Iterator[Row]:
    read = make_probes(Timer())["read"]
    for name in args.models:
        phases = [phase for phase in args.phases if has_phase(name, phase)]
        for weights in args.weights if phases else ():
            with Comparison(name, weights, builds, args) as sides:
                for phase in phases:
                    row = sides.prefill() if phase == "prefill" else sides.decode(phase, read)
                    yield with_ratio({"model": name, "weights": weights, "phase": phase} | row)
            del sides  # Before the next model loads.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--llama", type=Path, metavar="BUILD", help="llama.cpp's CMake build folder")
    option("--ik", type=Path, metavar="BUILD", help="ik_llama.cpp's")
    option("--models", nargs="+", choices=peer_models.MODELS, default=peer_models.MODELS)
    option("--weights", nargs="+", choices=list(EXPERT_TYPES), default=list(EXPERT_TYPES))
    phases = "Granite has batch-decode, and the others long-decode"
    option("--phases", nargs="+", choices=PHASES, default=PHASES, help=phases)
    option("--prompt", type=positive, default=512, help="tokens to prefill")
    option("--generate", type=positive, default=12, help="steps to decode in a turn")
    option("--context", type=positive, default=8192, help="tokens cached in long-decode")
    option("--batch", type=positive, default=16, help="requests in batch-decode")
    option("--rounds", type=positive, default=5, help="of prefill")
    option("--decode-rounds", type=positive, default=9)
    option("--folder", type=Path, default=peer_models.DEFAULT_FOLDER, help="keeps converted files")
    option("--json", type=Path, metavar="FILE", help="write every round's rate here")
    args = parser.parse_args()
    if not (folders := {p: f for p, f in ((LLAMA, args.llama), (IK, args.ik)) if f}):
        parser.error("give --llama, --ik or both")
    if not any(has_phase(model, phase) for model in args.models for phase in args.phases):
        parser.error(phases)

    builds = {peer: Build(peer, build, args.folder) for peer, build in folders.items()}
    sizes = {name: getattr(args, name) for name in ("prompt", "generate", "context", "batch")}
    results: Row = {"jax": jax.__version__, "threads": THREADS, **sizes, "rows": []}
    for row in compare(builds, args):
        print_row(row)
        results["rows"].append(row)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

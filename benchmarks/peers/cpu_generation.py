"""Prefill and decode speed of whole models, taking turns with llama.cpp on the same weights.

int8 stands against Q8_0, and int4 against Q4_0 experts with the rest in Q8_0. The long context is
the prompt's cache repeated, on both sides, because prefilling it would take minutes.
docs/performance.md says what the peer's environment needs.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peer_models
from llama_cpp_client import EXPERT_TYPES, SETTINGS, Call, llama_cpp
from moe_jax_session import Session, model_sizes
from peer_measures import timed_turn

import moe_jax as mj
from moe_jax.cli.arguments import positive
from moe_jax.measure.bench.results import OURS
from moe_jax.models import Decoder

PHASES = ("prefill", "decode", "long-decode")
# Both sides' threads spin for some milliseconds after their last work, and then sleep.
PAUSE_SECONDS = 0.1
# Of the two sides' logits. Their different rounding alone leaves about 0.98 or more.
LEAST_CORRELATION = 0.9

Row = dict[str, Any]
Turn = Callable[[int, list[list[int]]], tuple[float, np.ndarray]]


def agreement(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """Compares logits, a row for each step. NaN counts as disagreement."""
    correlation = np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(ours, theirs, strict=True)])
    if not correlation >= LEAST_CORRELATION:
        raise SystemExit(f"the two sides disagree: their logits correlate by {correlation:.3f}")
    same = np.mean(ours.argmax(-1) == theirs.argmax(-1))
    return {"logit_correlation": float(correlation), "same_top_token": float(same)}


def race(contenders: dict[str, Turn], start: int, steps: list[list[int]], rounds: int) -> Row:
    """After a warm-up, the contenders take `rounds` turns each at feeding `steps`."""
    for name, turn in contenders.items():
        # We compile each shape. llama.cpp has its weights in memory, and one token readies it.
        turn(start, [steps[0] if name == OURS else steps[0][:1]])
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    logits = {}
    for _ in range(rounds):
        for name, turn in contenders.items():
            time.sleep(PAUSE_SECONDS)
            rate, logits[name] = turn(start, steps)
            rates[name].append(rate)
        agreements = {name: agreement(logits[OURS], logits[name]) for name in SETTINGS}
    return {"context": start, "tokens_per_second": rates, "agreement": agreements}


def races(
    model: Decoder, peer: Call, ids: list[int], phases: list[str], args: argparse.Namespace
) -> Iterator[tuple[str, Row]]:
    prompt, continuation = ids[: args.prompt], [[token] for token in ids[args.prompt :]]
    ours = Session(model, len(ids))
    theirs = {name: peer("open", len(ids), settings) for name, settings in SETTINGS.items()}

    def contenders() -> dict[str, Turn]:
        turns = {name: functools.partial(peer, "turn", index) for name, index in theirs.items()}
        return {OURS: functools.partial(timed_turn, ours), **turns}

    # Decoding needs this too, to fill the caches.
    prefill = race(contenders(), 0, [prompt], args.rounds if "prefill" in phases else 1)
    if "prefill" in phases:
        yield "prefill", prefill
    if "decode" in phases:
        yield "decode", race(contenders(), len(prompt), continuation, args.decode_rounds)
    if "long-decode" in phases:
        copies = -(-args.context // len(prompt))
        repeat = (len(prompt), copies, copies * len(prompt) + len(continuation))
        ours = ours.repeated(*repeat)
        theirs = {n: peer("open_repeated", i, *repeat, SETTINGS[n]) for n, i in theirs.items()}
        yield "long-decode", race(contenders(), args.context, continuation, args.decode_rounds)


def summarized(row: Row) -> Row:
    """Adds the ratio to the fastest llama.cpp and, in decode, the rate of reading weights."""
    medians = {name: statistics.median(rates) for name, rates in row["tokens_per_second"].items()}
    row = row | {"ratio": medians[OURS] / max(medians[name] for name in SETTINGS)}
    if row["phase"] != "prefill":
        row["gigabytes_per_second"] = {
            name: rate * row["sizes"][name]["bytes_per_step"] / 1e9
            for name, rate in medians.items()
        }
    return row


def print_sizes(side: str, sizes: dict[str, float]) -> None:
    print(
        f"  {side}: {sizes['bits_per_weight']:.2f} bits per weight, "
        f"{sizes['bits_per_expert_weight']:.2f} in routed experts; "
        f"a decode step reads {sizes['bytes_per_step'] / 1e6:.0f} MB of weights"
    )


def print_row(row: Row) -> None:
    print(f"  {row['phase']}: {row['ratio']:.2f} times the fastest llama.cpp")
    for name, rates in row["tokens_per_second"].items():
        spread = f"({min(rates):.1f} to {max(rates):.1f})"
        line = f"    {name:42} {statistics.median(rates):6.1f} tokens/s {spread:16}"
        if "gigabytes_per_second" in row:
            line += f" {row['gigabytes_per_second'][name]:4.1f} GB/s"
        if name != OURS:
            line += f"  logits correlate by {row['agreement'][name]['logit_correlation']:.4f}"
        print(line.rstrip(), flush=True)


def compare(name: str, weights: str, phases: list[str], args: argparse.Namespace) -> Iterator[Row]:
    checkpoint = peer_models.checkpoint(name, args.folder)
    ids = peer_models.tokens(name, checkpoint, args.prompt + args.generate)
    with llama_cpp(args.peer_python, checkpoint, args.folder / name, weights) as peer:
        model = mj.load(checkpoint, quantize=weights)
        sizes = {OURS: model_sizes(model)} | dict.fromkeys(SETTINGS, peer("sizes"))
        about = {"model": name, "weights": weights, "sizes": sizes, "peer": peer("build")}
        print(f"{name}, {weights} against {EXPERT_TYPES[weights]} experts")
        for side in (OURS, "llama.cpp"):
            print_sizes(side, sizes[side])
        for phase, result in races(model, peer, ids, phases, args):
            yield summarized(about | {"phase": phase} | result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("peer_python", type=Path, help="a Python that has llama-cpp-python")
    option("--models", nargs="+", choices=peer_models.MODELS, default=peer_models.MODELS)
    option("--weights", nargs="+", choices=list(EXPERT_TYPES), default=list(EXPERT_TYPES))
    option("--phases", nargs="+", choices=PHASES, default=PHASES, help="long-decode is V2-Lite's")
    option("--prompt", type=positive, default=512, help="tokens to prefill")
    option("--generate", type=positive, default=8, help="tokens to decode in a turn")
    option("--context", type=positive, default=8192, help="tokens cached in long-decode")
    option("--rounds", type=positive, default=3, help="of prefill")
    option("--decode-rounds", type=positive, default=7)
    option("--folder", type=Path, default=peer_models.DEFAULT_FOLDER, help="keeps converted files")
    option("--json", type=Path, metavar="FILE", help="write every round's rate here")
    args = parser.parse_args()
    if not args.peer_python.is_file():
        parser.error(f"there is no Python at {args.peer_python}")

    rows = []
    for name in args.models:
        phases = [p for p in args.phases if p != "long-decode" or name == peer_models.V2_LITE]
        for weights in args.weights if phases else ():
            for row in compare(name, weights, phases, args):
                print_row(row)
                rows.append(row)
                if args.json:
                    lengths = {"prompt": args.prompt, "generate": args.generate}
                    results = {"jax": jax.__version__, **lengths, "rows": rows}
                    args.json.write_text(json.dumps(results, indent=1) + "\n")
    if not rows:
        parser.error(f"only {peer_models.V2_LITE} has the phase long-decode")
    print(f"jax {jax.__version__}; {rows[0]['peer']}")


if __name__ == "__main__":
    main()

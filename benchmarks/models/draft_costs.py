"""What guessing and verifying cost with speculate="mtp", beside what the engine assumes.

The weights are random, so the numbers of guesses and of drafted tokens are forced.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import moe_jax as mj
from moe_jax.serving import speculation
from moe_jax.serving.draft_costs import Experts, guess_cost, step_cost
from moe_jax.serving.inputs import FEWEST_TOKENS, next_power_of_two
from moe_jax.serving.mtp_drafter import MTPDrafter

CASES = [(0, 0), (1, 0), (1, 1), (2, 2), (3, 3), (4, 4)]  # Guesses made, and verified.


@contextlib.contextmanager
def forced(guesses: int, drafts: int) -> Iterator[None]:
    """A lone request guesses and verifies so many tokens in each step, whether or not that pays."""
    with (
        mock.patch.object(MTPDrafter, "_best_depth", lambda *_: guesses),
        mock.patch.object(
            speculation, "draft_lengths", lambda c, *_: ({0: drafts} if c else {}, 1)
        ),
    ):
        yield


def step_seconds(engine: mj.Engine, guesses: int, drafts: int) -> list[float]:
    """The first step still verifies what the case before it guessed."""
    seconds = []
    with forced(guesses, drafts):
        for _ in range(5):
            started = time.perf_counter()
            engine.step()
            seconds.append(time.perf_counter() - started)
    return seconds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="deepseek-v2-lite", help="a config")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    model = mj.load(
        args.model, random_weights=True, quantize="int8", num_layers=args.layers, mtp=True
    )
    plain, engine = (mj.Engine(model, max_batch=1, speculate=s) for s in (None, "mtp"))
    for each in (plain, engine):
        each.add([1], max_tokens=2000, temperature=1.0, stop_at_eos=False, seed=0)
    base: list[float] = []
    seconds: dict[tuple[int, int], list[float]] = {case: [] for case in CASES}
    for _ in range(args.rounds):
        base += step_seconds(plain, 0, 0)
        for case in CASES:
            seconds[case] += step_seconds(engine, *case)
    unit, experts = statistics.median(base), Experts.weighed(model)
    print(f"a plain step takes {1e3 * unit:.2f} ms; in such steps:")
    for (guesses, drafts), own in seconds.items():
        slots = max(next_power_of_two(1 + drafts), FEWEST_TOKENS) if drafts else 1
        assumed = step_cost(1 + drafts, slots, experts) + guesses * guess_cost(model)
        measured = statistics.median(own) / unit
        print(f"{guesses} guessed, {drafts} verified: {measured:.2f}, assumed {assumed:.2f}")


if __name__ == "__main__":
    main()

"""The engine's throughput, its memory on a long prompt, and what a step costs beside the model."""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import psutil

import moe_jax as mj
from moe_jax.measure.timing import peak_memory, seconds_of
from moe_jax.models.memory import cache_bytes, weight_bytes
from moe_jax.serving.inputs import Shape
from moe_jax.serving.options import checked_options
from moe_jax.serving.request import Request, RequestGroup
from moe_jax.serving.sampling import sample, settings_of
from moe_jax.serving.scheduler import Scheduler

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Real text, because random tokens would spread over the experts unlike any real prompt.
TEXT = Path(__file__).parents[2] / "LICENSE"
PAGE_SIZE = 64


def throughput(args: argparse.Namespace) -> None:
    """One request and 16 at once take turns. No two prompts share a page."""
    model = mj.load(args.model, quantize=None if args.model != GRANITE else "int8")
    engine = mj.Engine(model, max_batch=16, num_pages=64)
    text, length = engine.encode(TEXT.read_text(encoding="utf-8")), 32

    def step(count: int) -> None:
        assert len(engine.step()) == count

    def run(first: int, count: int, max_tokens: int) -> tuple[float, float]:
        starts = range(first, first + count * length, length)
        for start in starts:
            engine.add(text[start : start + length], max_tokens=max_tokens, stop_at_eos=False)
        times = [seconds_of(functools.partial(step, count)) for _ in range(max_tokens)]
        assert not engine.unfinished
        return count * (max_tokens - 1) / sum(times[1:]), count * max_tokens / sum(times)

    rates: dict[int, list[tuple[float, float]]] = {1: [], 16: []}
    for count in rates:
        run(0, count, 2)
    for first in range(1, 1 + args.rounds):
        for count, found in rates.items():
            found.append(run(first, count, args.tokens))
    for column, name in enumerate(["decoding", "with the prompts' time"]):
        one, many = ([rate[column] for rate in found] for found in rates.values())
        ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(one, many, strict=True))
        one_rate, many_rate = statistics.median(one), statistics.median(many)
        print(f"{name}: {one_rate:.1f} tokens/s alone, {many_rate:.1f} for 16; ratios {ratios}")


def long_prompt(args: argparse.Namespace) -> None:
    """The peak of resident memory, compiling included, beyond the weights and the cache."""
    model = mj.load("deepseek-v2-lite", num_layers=4, quantize="int8", random_weights=True)
    jax.block_until_ready(jax.tree.leaves(model))
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=args.length).tolist()
    num_pages, process = args.length // PAGE_SIZE + 1, psutil.Process()
    loaded = process.memory_info().rss
    peak = peak_memory(
        lambda: mj.Engine(model, num_pages=num_pages).generate([prompt], max_tokens=4)
    )
    cache, weights = cache_bytes(model, num_pages * PAGE_SIZE), weight_bytes(model)
    print(f"weights {weights / 1e6:.0f} MB, cache {cache / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB")
    print(f"beyond weights and cache: {(peak - weights - cache) / 1e6:.0f} MB, of which")
    print(f"{(loaded - weights) / 1e6:.0f} MB were in use before the engine was made")


def overheads(_: argparse.Namespace) -> None:
    """Sampling at Granite's vocabulary, and the host's scheduling and packing of a decode step."""
    key, rng = np.zeros(2, np.uint32), np.random.default_rng(0)
    choices = {"greedy": dict(checked_options({"max_tokens": 1000}))}
    choices["temperature"] = choices["greedy"] | {"temperature": 1}
    choices["top-p"] = choices["temperature"] | {"top_p": 0.9}
    choices["both"] = choices["top-p"] | {"top_k": 50}
    jitted = jax.jit(sample)
    for rows in (1, 16):
        logits = jax.device_put(4 * rng.standard_normal((rows, 49155), np.float32))
        for name, choice in choices.items():
            settings = np.tile(settings_of(choice, key), (rows, 1))

            def draw(logits: jax.Array = logits, settings: np.ndarray = settings) -> None:
                positions = rng.integers(10**6, size=len(logits), dtype=np.int32)
                jitted(logits, settings, positions).block_until_ready()

            print(f"sampling {rows} rows, {name}: {1e3 * seconds(draw):.2f} ms")

    for length in (64, 128_000):
        scheduler, shape = (
            Scheduler(16 * 2048, PAGE_SIZE, 16, mj.EngineStats()),
            Shape(16, 16, 16, True, 2048),
        )
        for number in range(16):
            group = RequestGroup(number, [number] * length, choices["greedy"], vocab_size=49155)
            scheduler.add(Request(group, 0, key))
        for chunk in scheduler.next_step(16 * length):
            scheduler.commit(chunk, [0])

        def step(scheduler: Scheduler = scheduler, shape: Shape = shape) -> None:
            shape.pack(chunks := scheduler.next_step(16))
            for chunk in chunks:
                scheduler.commit(chunk, [0])

        print(f"host work for 16 sequences of {length} tokens: {1e6 * seconds(step):.0f} us")


def seconds(call: Callable[[], None]) -> float:
    return statistics.median(seconds_of(call) for _ in range(41))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in (throughput, long_prompt, overheads):
        command = commands.add_parser(run.__name__.replace("_", "-"), help=run.__doc__)
        command.set_defaults(run=run)
        if run is throughput:
            command.add_argument("--model", default=GRANITE, help="or a saved quantized folder")
            command.add_argument("--tokens", type=int, default=64)
            command.add_argument("--rounds", type=int, default=3)
        elif run is long_prompt:
            command.add_argument("--length", type=int, default=16384)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()

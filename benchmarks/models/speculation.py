"""How much sooner an answer comes with speculate="ngram", where it copies and where it does not."""

import argparse
import colorsys
import inspect
import statistics
import time
from pathlib import Path
from typing import Any

import moe_jax as mj

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LICENSE = Path(__file__).parents[2] / "LICENSE"


def tasks() -> dict[str, str]:
    code = "\n".join(map(inspect.getsource, [colorsys.rgb_to_hls, colorsys.hls_to_rgb]))
    reply = f"Reply with all of it.\n\n```python\n{code}```"
    text = LICENSE.read_text(encoding="utf-8")
    grants = " ".join(text[text.index("2. Grant of") : text.index("4. Redistribution")].split())
    return {
        "code edit": f"Replace the constant ONE_THIRD with 1/3 in this code. {reply}",
        "code rewrite": f"Add type hints to this code. {reply}",
        "quotation": f"{grants}\n\nQuote the section on the patent license, word for word.",
        "free prose": "Write a short story about a beekeeper who finds a letter in a hive.",
    }


def race(
    engines: list[mj.Engine], prompt: list[int], **options: Any
) -> tuple[list[list[int]], list[float]]:
    """Each engine's tokens, and its seconds after the first. Whichever is behind steps next."""
    tokens: list[list[int]] = [[] for _ in engines]
    seconds = [0.0 for _ in engines]
    for engine in engines:
        engine.add(prompt, **options)
    while busy := [index for index, engine in enumerate(engines) if engine.unfinished]:
        index = min(busy, key=lambda index: len(tokens[index]))
        started = time.perf_counter()
        updates = engines[index].step()
        if tokens[index]:
            seconds[index] += time.perf_counter() - started
        tokens[index] += [update.token for update in updates if update.token is not None]
    return tokens, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="or a saved quantized folder")
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = mj.load(args.model, quantize="int8" if args.model == GRANITE else None)
    engines = [mj.Engine(model, max_batch=1, num_pages=32, speculate=s) for s in (None, "ngram")]
    for engine in engines:
        engine.warm_up()
    for name, question in tasks().items():
        prompt, before = engines[0].encode_chat(question), engines[1].stats()
        rates = []
        for _ in range(args.rounds):
            (plain, drafted), seconds = race(engines, prompt, max_tokens=args.tokens)
            if plain != drafted:
                raise SystemExit(f"{name}: the tokens differ")
            rates.append([(len(plain) - 1) / each for each in seconds])
        after = engines[1].stats()
        guessed = (after.drafted_tokens - before.drafted_tokens) // args.rounds
        right = (after.accepted_tokens - before.accepted_tokens) // args.rounds
        without, with_ = map(statistics.median, zip(*rates, strict=True))
        ratios = ", ".join(f"{b / a:.2f}" for a, b in rates)
        print(f"{name}: {without:.1f} tokens/s without, {with_:.1f} with; ratios {ratios}")
        print(f"  {len(plain)} equal tokens; {right} of {guessed} drafted were accepted")


if __name__ == "__main__":
    main()

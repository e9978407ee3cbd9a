"""Tokens per second for streaming clients on loopback, against `Engine` called directly.

The two take turns on the same prompts, with the same settings. Meanwhile /health is polled.
"""

import argparse
import gc
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import rig

import moe_jax as mj
from moe_jax.cli.arguments import add_rounds, positive
from moe_jax.cli.model_options import DEFAULT_MODEL
from moe_jax.serving.compilation_cache import keep_compiled_programs

TOPICS = ["rivers", "bread", "chess", "volcanoes", "sleep", "bridges", "jazz", "bees"]
PAGES_PER_CLIENT = 32
HEALTH_PAUSE_SECONDS = 0.1


def directly(engine: mj.Engine, questions: list[str], tokens: int) -> list[str | None]:
    prompts = list(map(engine.encode_chat, questions))
    seeds = list(range(len(prompts)))
    options = {"max_tokens": tokens, "temperature": 0.7, "stop_at_eos": False, "seed": seeds}
    return [completion.text for completion in engine.generate(prompts, **options)]


def over_http(
    client: httpx.Client, questions: list[str], tokens: int, health_seconds: list[float]
) -> list[str | None]:
    def ask(seed: int, question: str) -> str:
        body = {"messages": [{"role": "user", "content": question}], "stream": True, "seed": seed}
        body |= {"max_tokens": tokens, "temperature": 0.7, "stop_at_eos": False}
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            chunks = rig.events(response.raise_for_status())
            return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    with ThreadPoolExecutor(len(questions)) as threads:
        answers = [threads.submit(ask, *numbered) for numbered in enumerate(questions)]
        while wait(answers, HEALTH_PAUSE_SECONDS).not_done:
            health_seconds.append(client.get("/health").raise_for_status().elapsed.total_seconds())
    return [answer.result() for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clients", type=positive, default=16)
    parser.add_argument("--tokens", type=positive, default=64, help="in each answer")
    add_rounds(parser, 3)
    args = parser.parse_args()

    pages = PAGES_PER_CLIENT * args.clients
    flags = ["--model", args.model, "--max-batch", args.clients, "--cache-tokens", 64 * pages]
    flags += ["--speculate", "ngram"]
    with (
        rig.moe_jax_serve(*flags) as server,
        httpx.Client(base_url=server.url, timeout=600) as http,
    ):
        keep_compiled_programs()  # The server has just compiled the same ones.
        model = mj.load(args.model, quantize="int8")
        engine = mj.Engine(model, max_batch=args.clients, num_pages=pages, speculate="ngram")
        engine.warm_up()
        gc.freeze()  # Or this process's own collections would count as the server's delay.
        health: list[float] = []
        ways = {
            "Engine": lambda questions, tokens: directly(engine, questions, tokens),
            "server": lambda questions, tokens: over_http(http, questions, tokens, health),
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        equal = 0
        for turn in range(-1, args.rounds):  # The first only fills both caches alike.
            questions = [
                f"Write essay {turn + 1}.{client}, about {TOPICS[client % len(TOPICS)]}."
                for client in range(args.clients)
            ]
            texts = []
            for name in sorted(ways, reverse=bool(turn % 2)):
                started = time.perf_counter()
                texts.append(ways[name](questions, 2 if turn < 0 else args.tokens))
                rates[name].append(args.clients * args.tokens / (time.perf_counter() - started))
            equal += sum(a == b for a, b in zip(*texts, strict=True)) if turn >= 0 else 0

    direct, served = (found[1:] for found in rates.values())
    ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(direct, served, strict=True))
    print(f"Engine {statistics.median(direct):.1f} tokens/s, prompts' time included")
    print(f"server {statistics.median(served):.1f} tokens/s; ratios {ratios}")
    print(f"{equal} of {args.rounds * args.clients} answers are the same both ways")
    if health:
        middle, longest = 1e3 * statistics.median(health), 1e3 * max(health)
        print(f"/health, {len(health)} times: median {middle:.1f} ms, longest {longest:.1f} ms")


if __name__ == "__main__":
    main()

"""Prefill and decode speed of Granite in int8, taking turns with llama.cpp's Q8_0.

docs/cpu.md says how to build the peer's environment.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
from tokenizers import Tokenizer

import moe_jax as mj

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HERE = Path(__file__).parent
# Real text, because random tokens would spread over the experts unlike any real prompt.
TEXT = HERE.parent / "LICENSE"
PAGE_SIZE = 64

Run = Callable[[list[int], list[int]], dict[str, Any]]


def ours(folder: Path, length: int) -> Run:
    model = mj.load(folder, quantize="int8")
    pages = -(-length // PAGE_SIZE)
    table = np.arange(pages, dtype=np.int32)[None]
    cache = model.init_cache(pages, PAGE_SIZE)
    weights, structure = jax.tree.flatten(model)  # Once, rather than at every step.

    @functools.partial(jax.jit, donate_argnums=1)
    def step(weights: Any, cache: Any, tokens: Any, table: Any, kv_lens: Any) -> Any:
        q_lens = None if len(tokens) == 1 else np.int32([len(tokens)])
        return structure.unflatten(weights).step(tokens, cache, table, kv_lens, q_lens=q_lens)

    def feed(ids: list[int], total: int) -> int:
        nonlocal cache
        logits, cache = step(weights, cache, np.int32(ids), table, np.int32([total]))
        return int(np.asarray(logits).argmax())

    def run(prompt: list[int], continuation: list[int]) -> dict[str, Any]:
        start = time.perf_counter()
        predictions = [feed(prompt, len(prompt))]
        middle = time.perf_counter()
        predictions += [feed([token], n) for n, token in enumerate(continuation, len(prompt) + 1)]
        return {
            "prefill": len(prompt) / (middle - start),
            "decode": len(continuation) / (time.perf_counter() - middle),
            "predictions": predictions,
        }

    return run


def peers(python: Path, folder: Path, gguf: Path, length: int) -> dict[str, Run]:
    gguf.parent.mkdir(parents=True, exist_ok=True)
    command = [python, HERE / "llama_cpp_peer.py", folder, gguf, str(length)]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def reply() -> Any:
        return json.loads(peer.stdout.readline() or sys.exit("the llama.cpp peer failed"))

    def run(flash: bool, prompt: list[int], continuation: list[int]) -> dict[str, Any]:
        request = {"flash_attention": flash, "prompt": prompt, "continuation": continuation}
        print(json.dumps(request), file=peer.stdin, flush=True)
        return reply()

    print(reply())
    return {
        "llama.cpp": functools.partial(run, False),
        "llama.cpp, flash attention": functools.partial(run, True),
    }


def report(results: dict[str, list[dict[str, Any]]]) -> None:
    """Prints medians and ranges, and compares each phase with the faster llama.cpp."""
    for phase in ("prefill", "decode"):
        rates = {name: [run[phase] for run in runs] for name, runs in results.items()}
        medians = {name: statistics.median(values) for name, values in rates.items()}
        for name, values in rates.items():
            spread = f"({min(values):.1f} to {max(values):.1f})"
            print(f"{phase:8} {name:28} {medians[name]:7.1f} tokens/s {spread}")
        print(f"{phase:8} {'ratio':28} {medians.pop('moe-jax') / max(medians.values()):7.2f}")
    predictions = [results[name][0]["predictions"] for name in ("moe-jax", "llama.cpp")]
    agreement = np.equal(*predictions)
    print(f"the two predict the same next token at {agreement.sum()} of {agreement.size} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", type=Path, help="a Python that has llama-cpp-python")
    parser.add_argument("--gguf", type=Path, default=HERE.parent / "build" / "granite-q8_0.gguf")
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--generate", type=int, default=64, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    patterns = ["*.json", "*.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=patterns))
    text = " ".join(TEXT.read_text().split())
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    length = args.prompt + args.generate
    ids = np.resize(ids, length).tolist()
    prompt, continuation = ids[: args.prompt], ids[args.prompt :]

    print(f"jax {jax.__version__}")
    contenders = {"moe-jax": ours(folder, length)}
    contenders |= peers(args.peer_python, folder, args.gguf, length)
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for run in contenders.values():
        run(prompt, continuation[:2])  # Compiles, and pages the weights in.
    for _ in range(args.rounds):
        for name, run in contenders.items():
            results[name].append(run(prompt, continuation))
    report(results)


if __name__ == "__main__":
    main()

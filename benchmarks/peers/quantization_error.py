"""What quantization costs Granite, here and in llama.cpp: KL from float32, and perplexity.

    python benchmarks/peers/quantization_error.py text.txt --peer-python .venv-peer/bin/python

The text's first tokens are cut into windows, each read from its start. Every model reads the same
tokens, and is compared with moe-jax's float32 model. `moe-jax perplexity` measures other models.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import peer_models
from llama_cpp_client import EXPERT_TYPES, SETTINGS, llama_cpp
from moe_jax_session import model_sizes

import moe_jax as mj

# A name, its sizes, and its log-probabilities after every token of every window.
Predictions = tuple[str, dict[str, float], np.ndarray]


def log_probabilities(
    logits: Callable[[np.ndarray], np.ndarray], windows: np.ndarray
) -> np.ndarray:
    return np.stack([jax.nn.log_softmax(logits(window)) for window in windows])


def ours(checkpoint: Path, windows: np.ndarray, weights: str) -> Predictions:
    options = {"dtype": weights} if weights == "float32" else {"quantize": weights}
    model = mj.load(checkpoint, **options)
    forward = jax.jit(lambda model, tokens: model(tokens[None])[0])
    log_p = log_probabilities(lambda window: forward(model, window), windows)
    return f"moe-jax {weights}", model_sizes(model), log_p


def theirs(
    checkpoint: Path, windows: np.ndarray, weights: str, args: argparse.Namespace
) -> Predictions:
    stem = args.folder / peer_models.GRANITE
    with llama_cpp(args.peer_python, checkpoint, stem, weights) as peer:
        session = peer("open", windows.shape[1], SETTINGS["llama.cpp"])
        log_p = log_probabilities(lambda window: peer("logits", session, window.tolist()), windows)
        return f"llama.cpp {EXPERT_TYPES[weights]} experts", peer("sizes"), log_p


def predictions(
    checkpoint: Path, windows: np.ndarray, args: argparse.Namespace
) -> Iterator[Predictions]:
    yield ours(checkpoint, windows, "float32")
    for weights in args.quantize:
        yield ours(checkpoint, windows, weights)
        if args.peer_python:
            yield theirs(checkpoint, windows, weights, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    option = parser.add_argument
    option("text", type=Path)
    option("--peer-python", type=Path, help="a Python that has llama-cpp-python")
    option("--quantize", nargs="+", choices=list(EXPERT_TYPES), default=list(EXPERT_TYPES))
    option("--windows", type=int, default=2)
    option("--length", type=int, default=512)
    option("--folder", type=Path, default=peer_models.DEFAULT_FOLDER, help="keeps converted files")
    args = parser.parse_args()
    for path in (args.text, args.peer_python):
        if path and not path.is_file():
            parser.error(f"there is no file {path}")
    if args.windows < 1 or args.length < 2:
        parser.error("at least 1 window of 2 tokens is needed")

    checkpoint = peer_models.checkpoint(peer_models.GRANITE, args.folder)
    tokens = peer_models.encode(checkpoint, args.text.read_text(encoding="utf-8-sig"))
    if len(tokens) < (needed := args.windows * args.length):
        parser.error(f"{args.text} has {len(tokens)} tokens, and {needed} are needed")
    windows = np.reshape(tokens[:needed], (args.windows, args.length))

    print(f"{'':24} bits per weight  in experts  mean KL  perplexity  same top token")
    exact = None
    for name, sizes, log_p in predictions(checkpoint, windows, args):
        exact = log_p if exact is None else exact
        kl = np.mean(np.sum(np.exp(exact) * (exact - log_p), axis=-1))
        perplexity = np.exp(-np.take_along_axis(log_p[:, :-1], windows[:, 1:, None], -1).mean())
        same = np.mean(exact.argmax(-1) == log_p.argmax(-1))
        bits = f"{sizes['bits_per_weight']:15.2f} {sizes['bits_per_expert_weight']:11.2f}"
        print(f"{name:24} {bits} {kl:8.4f} {perplexity:11.3f} {same:15.1%}", flush=True)


if __name__ == "__main__":
    main()

"""What quantization costs Granite, here and in llama.cpp: KL from float32, and perplexity.

    python benchmarks/peers/quantization_error.py text.txt --llama llama.cpp/build

The text's first tokens are cut into windows, each read from its start. Every model reads the same
tokens, and is compared with moe-jax's float32 model. `moe-jax perplexity` measures other models.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import peer_models
from llama_peers import EXPERT_TYPES, LLAMA, Build, Context

import moe_jax as mj
from moe_jax.models.memory import weight_bytes

# A name, its bits per weight, and its log-probabilities after every token of every window.
Predictions = tuple[str, float, np.ndarray]


def log_probabilities(
    logits: Callable[[np.ndarray], np.ndarray], windows: np.ndarray
) -> np.ndarray:
    return np.stack([jax.nn.log_softmax(logits(window)) for window in windows])


def ours(
    checkpoint: Path, windows: np.ndarray, weights: str, calibration: list[str] | None = None
) -> Predictions:
    options = {"dtype": weights} if weights == "float32" else {"quantize": weights}
    model = mj.load(checkpoint, calibration=calibration, **options)
    forward = jax.jit(lambda model, tokens: model(tokens[None])[0])
    log_p = log_probabilities(lambda window: forward(model, window), windows)
    name = f"moe-jax {weights}" + (", calibrated" if calibration else "")
    return name, 8 * weight_bytes(model) / peer_models.count_weights(model), log_p


def as_on_a_gpu(checkpoint: Path, windows: np.ndarray, weights: str) -> Predictions:
    from tests.ops.simulation import GPU, lowering_for  # Only this needs PYTHONPATH=.

    with lowering_for(GPU):
        name, *rest = ours(checkpoint, windows, weights)
    return f"{name}, as a GPU", *rest


def theirs(checkpoint: Path, windows: np.ndarray, weights: str, build: Build) -> Predictions:
    from gguf_conversion import bits_per_weight  # Only this needs the package gguf.

    gguf = build.gguf(peer_models.GRANITE, checkpoint, weights)
    with build.load(gguf, {}) as model:
        context = Context(model, {"flash_attn_type": 0}, windows.shape[1])
        log_p = log_probabilities(lambda window: context.logits(window.tolist()), windows)
    return f"llama.cpp {EXPERT_TYPES[weights]} experts", bits_per_weight(gguf), log_p


def predictions(
    checkpoint: Path, windows: np.ndarray, args: argparse.Namespace
) -> Iterator[Predictions]:
    build = args.llama and Build(LLAMA, args.llama, args.folder)
    yield ours(checkpoint, windows, "float32")
    for weights in args.quantize:
        yield ours(checkpoint, windows, weights)
        if args.as_gpu:
            yield as_on_a_gpu(checkpoint, windows, weights)
        if build:
            yield theirs(checkpoint, windows, weights, build)
    if args.calibration:
        texts = [file.read_text(encoding="utf-8-sig") for file in args.calibration]
        yield ours(checkpoint, windows, "int4", texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    option = parser.add_argument
    option("text", type=Path)
    option("--llama", type=Path, metavar="BUILD", help="llama.cpp's CMake build folder")
    option("--quantize", nargs="+", choices=list(EXPERT_TYPES), default=list(EXPERT_TYPES))
    option("--calibration", type=Path, nargs="+", metavar="FILE", help="other text, for int4")
    option("--as-gpu", action="store_true", help="also run a GPU's XLA programs on the CPU")
    option("--windows", type=int, default=2)
    option("--length", type=int, default=512)
    option("--folder", type=Path, default=peer_models.DEFAULT_FOLDER, help="keeps converted files")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"there is no file {args.text}")
    if args.windows < 1 or args.length < 2:
        parser.error("at least 1 window of 2 tokens is needed")

    checkpoint = peer_models.checkpoint(peer_models.GRANITE, args.folder)
    tokens = peer_models.encode(checkpoint, args.text.read_text(encoding="utf-8-sig"))
    if len(tokens) < (needed := args.windows * args.length):
        parser.error(f"{args.text} has {len(tokens)} tokens, and {needed} are needed")
    windows = np.reshape(tokens[:needed], (args.windows, args.length))

    print(f"{'':24} bits per weight  mean KL  perplexity  same top token")
    exact = None
    for name, bits, log_p in predictions(checkpoint, windows, args):
        exact = log_p if exact is None else exact
        kl = np.mean(np.sum(np.exp(exact) * (exact - log_p), axis=-1))
        perplexity = np.exp(-np.take_along_axis(log_p[:, :-1], windows[:, 1:, None], -1).mean())
        same = np.mean(exact.argmax(-1) == log_p.argmax(-1))
        print(f"{name:24} {bits:15.2f} {kl:8.4f} {perplexity:11.3f} {same:15.1%}", flush=True)


if __name__ == "__main__":
    main()

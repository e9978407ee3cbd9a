"""Measures what quantization costs a model: mean KL from float32, and perplexity, over a text.

    python benchmarks/quantization_error.py text.txt

The text's first tokens are cut into windows, each read from its start. The quantized model is
measured as loaded by default, in the checkpoint's dtype.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import moe_jax as mj
from moe_jax.cli.generate import DEFAULT_MODEL
from moe_jax.models import Decoder


def log_probabilities(model: Decoder, windows: np.ndarray) -> np.ndarray:
    forward = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens[None])[0]))
    return np.stack([forward(model, window) for window in windows])


def perplexity(log_p: np.ndarray, windows: np.ndarray) -> float:
    return float(np.exp(-np.take_along_axis(log_p[:, :-1], windows[:, 1:, None], -1).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", nargs="+", choices=["int8", "int4"], default=["int8"])
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--dtype")
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    model = mj.load(args.model, dtype="float32")
    tokens = mj.Engine(model).encode(args.text.read_text(encoding="utf-8-sig"))
    if len(tokens) < (needed := args.windows * args.length):
        parser.error(f"{args.text} has {len(tokens)} tokens, and {needed} are needed")
    windows = np.reshape(tokens[:needed], (args.windows, args.length))
    exact = log_probabilities(model, windows)
    print(f"float32: perplexity {perplexity(exact, windows):.3f}", flush=True)

    for kind in args.quantize:
        del model
        model = mj.load(args.model, quantize=kind, group_size=args.group_size, dtype=args.dtype)
        log_p = log_probabilities(model, windows)
        kl = np.mean(np.sum(np.exp(exact) * (exact - log_p), axis=-1))
        print(f"{kind}: perplexity {perplexity(log_p, windows):.3f}, mean KL {kl:.4f}", flush=True)


if __name__ == "__main__":
    main()

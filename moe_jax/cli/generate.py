"""Answer a prompt.

The answer streams to standard output, and speeds go to standard error.
"""

import argparse
import sys
import time

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub id or a folder; with --random-weights also a shipped config's name or a "
        "config.json (default: %(default)s)",
    )
    parser.add_argument(
        "--quantize",
        choices=["int8", "int4", "none"],
        default="int8",
        help="int4 is for the routed experts, with the rest in int8 (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="of activations and unquantized weights (default: the checkpoint's)",
    )
    parser.add_argument(
        "--max-tokens", type=int, default=256, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="(default: 0, greedy)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help="read only the config; the prompt's bytes are its tokens, and ids are printed",
    )


def run(args: argparse.Namespace) -> int:
    # Imported here so that the other commands, and --help, do not wait for Flax.
    from moe_jax.models import load
    from moe_jax.serving.engine import Engine, check_sampling
    from moe_jax.serving.tokenizer import NoChatTemplate

    check_sampling(args.max_tokens, args.temperature, args.seed)
    if not args.prompt:
        raise ValueError("the prompt is empty")

    started = time.perf_counter()
    model = load(
        args.model,
        quantize=None if args.quantize == "none" else args.quantize,
        dtype=args.dtype,
        num_layers=args.layers,
        random_weights=args.random_weights,
    )
    engine = Engine(model, max_batch=1)
    load_seconds = time.perf_counter() - started

    if args.random_weights:
        prompt = [byte % model.config.vocab_size for byte in args.prompt.encode()]
    else:
        try:
            prompt = engine.encode(args.prompt) if args.raw else engine.encode_chat(args.prompt)
        except NoChatTemplate as missing:
            print(f"{missing}, so the prompt is continued as it is", file=sys.stderr)
            prompt = engine.encode(args.prompt)

    def clock() -> float:
        return time.perf_counter() - engine.compile_seconds

    times = [clock()]

    def show(_: int, token: int, text: str | None) -> None:
        times.append(clock())
        print(f"{token} " if text is None else text, end="", flush=True)

    (completion,) = engine.generate(
        [prompt],
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        seed=args.seed,
        on_token=show,
    )
    print(flush=True)

    report = [
        f"load {load_seconds:.1f} s",
        f"compile {engine.compile_seconds:.1f} s",
        _speed("prefill", len(prompt), times[1] - times[0]),
    ]
    if len(times) > 2:
        report.append(_speed("decode", len(times) - 2, times[-1] - times[1]))
    if completion.finish_reason == "length":
        report.append("stopped by --max-tokens")
    print("; ".join(report), file=sys.stderr)
    return 0


def _speed(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase} {tokens} tokens at {tokens / seconds:.1f} tokens/s"

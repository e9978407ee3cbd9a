"""Answer a prompt, or a file of prompts.

One answer streams to standard output; a file's answers go there as JSON Lines, in its order.
Progress and speeds go to standard error.
"""

import argparse
import sys
import time
from pathlib import Path

from moe_jax.cli.conversation import Speaker, add_generation_arguments, sampling_options, show
from moe_jax.cli.model_options import add_model_arguments
from moe_jax.cli.prompt_batch import answer_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?")
    source.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help='JSON Lines, each with a "prompt" or "messages", and any sampling settings of its own',
    )
    parser.add_argument(
        "--batch",
        type=int,
        default=16,
        metavar="N",
        help="prompts of a file that run together (default: %(default)s)",
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    add_generation_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = sampling_options(args)
    if args.raw and args.system:
        raise ValueError("--system needs the chat template, which --raw leaves out")
    if args.input is not None:
        answer_file(args)
        return 0
    if not args.prompt:
        raise ValueError("the prompt is empty")

    started = time.perf_counter()
    speaker = Speaker(args, max_batch=1)
    engine, prompt = speaker.engine, speaker.prompt(args.prompt)
    load_seconds = time.perf_counter() - started

    def clock() -> float:
        return time.perf_counter() - engine.compile_seconds

    times = [clock()]

    def on_token(_: int, token: int, text: str | None) -> None:
        times.append(clock())
        show(token, text)

    (completion,) = engine.generate([prompt], on_token=on_token, **options)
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

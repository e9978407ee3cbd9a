"""Answer a prompt, or a file of prompts.

Text piped in is added to the prompt. One answer streams to standard output; a file's answers go
there as JSON Lines, in its order, as do those with --n or log-probabilities. Progress and speeds go
to standard error.
"""

import argparse
import sys
import time

from moe_jax.cli.conversation import (
    RECORD_OPTIONS,
    Prompter,
    add_generation_arguments,
    chosen_options,
    show,
    start_engine,
)
from moe_jax.cli.text_files import name_of, read_prompt, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", help="- or none: standard input alone")
    source.add_argument(
        "--input",
        metavar="FILE",
        help='JSON Lines, each with a "prompt" or "messages", and its own sampling settings; '
        "- is standard input",
    )
    parser.add_argument(
        "--batch",
        type=int,
        default=16,
        metavar="N",
        help="answers that run together (default: %(default)s)",
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    add_generation_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from moe_jax.cli.prompt_batch import answer_lines
    from moe_jax.text.prompt_lines import PromptLine, parse_prompts

    chosen = chosen_options(args)
    if args.raw and args.system:
        raise ValueError("--system needs the chat template, which --raw leaves out")
    if args.input is not None:
        return answer_lines(args, parse_prompts(read_text(args.input), name_of(args.input)))
    text = read_prompt(args.prompt)
    if chosen.keys() & RECORD_OPTIONS:
        return answer_lines(args, [PromptLine("the prompt", {"prompt": text})])

    started = time.perf_counter()
    prompter = Prompter(args)
    prompt = prompter.prompt(text)
    options = prompter.defaults.fill(chosen, prompt)
    engine = start_engine(args, max_batch=1, prompt_length=len(prompt))
    load_seconds = time.perf_counter() - started

    def clock() -> float:
        return time.perf_counter() - engine.compile_seconds

    times = [clock()]

    def on_token(_: int, token: int, text: str | None) -> None:
        times.append(clock())
        show(token, text)

    (completion,) = engine.generate([prompt], on_token=on_token, **options)
    if completion.tokens:
        print(flush=True)
    if completion.error:
        raise ValueError(completion.error)

    report = [
        f"load {load_seconds:.1f} s",
        f"compile {engine.compile_seconds:.1f} s",
        _speed("prefill", len(prompt), times[1] - times[0]),
    ]
    if len(times) > 2:
        report.append(_speed("decode", len(times) - 2, times[-1] - times[1]))
    if completion.finish_reason == "length":
        report.append(f"stopped by --max-tokens {len(completion.tokens)}")
    print("; ".join(report), file=sys.stderr)
    return 0


def _speed(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase} {tokens} tokens at {tokens / seconds:.1f} tokens/s"

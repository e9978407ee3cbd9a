"""Talk with a model.

Each line is a message. Ctrl-C stops an answer, /reset forgets the conversation, and Ctrl-D or
/exit ends it. Earlier turns stay in the cache, so only the new one is computed.
"""

import argparse
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from moe_jax.cli.conversation import Speaker, add_generation_arguments, sampling_options, show
from moe_jax.cli.model_options import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_generation_arguments(parser)
    add_model_arguments(parser)
    parser.set_defaults(max_tokens=1024)


def run(args: argparse.Namespace) -> int:
    options = sampling_options(args)
    speaker = Speaker(args, max_batch=1)
    speaker.conversation([{"role": "user", "content": "Hello"}])  # Fails now without a template.
    history: list[dict[str, str]] = []
    status = 0
    for line in _messages():
        if line == "/exit":
            break
        if line == "/reset":
            history = []
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            answer = _answer(speaker, speaker.conversation(asked), options)
        except ValueError as error:
            print(f"not sent: {error} (/reset starts afresh)", file=sys.stderr)
            status = int(not sys.stdin.isatty())
            continue
        if answer is not None:
            history = [*asked, {"role": "assistant", "content": answer}]
    return status


def _messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        if sys.platform != "win32":
            importlib.import_module("readline")  # Gives `input` editing and history.
        print("Ctrl-C stops an answer, /reset starts afresh, Ctrl-D ends.", file=sys.stderr)
    while True:
        try:
            line = input("> " if is_terminal else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            # It may have been meant for an answer that had just ended.
            print("\n(Ctrl-D or /exit ends the conversation)", file=sys.stderr)
            continue
        if line := line.removeprefix("\ufeff").strip():
            yield line


def _answer(speaker: Speaker, prompt: list[int], options: dict[str, Any]) -> str | None:
    """What was shown; None if it was stopped before there was anything."""
    room = (speaker.max_length or sys.maxsize) - len(prompt)
    options = options | {"max_tokens": min(options["max_tokens"], max(room, 1))}
    shown: list[str] = []
    try:
        (completion,) = speaker.engine.generate(
            [prompt], on_token=lambda _, token, text: shown.append(show(token, text)), **options
        )
    except KeyboardInterrupt:
        print(flush=True)
        return "".join(shown) or None
    print(flush=True)
    if completion.finish_reason == "length":
        print(f"(stopped after {options['max_tokens']} tokens)", file=sys.stderr)
    return "".join(shown)

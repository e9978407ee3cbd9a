"""Talk with a model.

Each line is a message. Ctrl-C stops an answer, /reset forgets the conversation, and Ctrl-D or
/exit ends it. Earlier turns stay in the cache, so only the new one is computed.
"""

import argparse
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from moe_jax.cli.conversation import (
    RECORD_OPTIONS,
    Prompter,
    add_generation_arguments,
    chosen_options,
    show,
    start_engine,
)

if TYPE_CHECKING:
    from moe_jax.serving.engine import Engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_generation_arguments(parser, without=RECORD_OPTIONS)


def run(args: argparse.Namespace) -> int:
    chosen, prompter = chosen_options(args), Prompter(args)

    def request(messages: list[dict[str, str]]) -> tuple[list[int], dict[str, Any]]:
        """As the conversation nears the end of the context, its answers get shorter."""
        prompt, options = prompter.conversation(messages), dict(chosen)
        if "max_tokens" in options:
            options["max_tokens"] = min(options["max_tokens"], prompter.encoder.room_after(prompt))
        return prompt, prompter.defaults.fill(options, prompt)

    request([{"role": "user", "content": "Hello"}])  # Fails now without a template.
    engine = start_engine(args, max_batch=1)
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
            answer, failure = _answer(engine, *request(asked))
        except ValueError as error:
            print(f"not sent: {error} (/reset starts afresh)", file=sys.stderr)
            status = int(not sys.stdin.isatty())
            continue
        if failure:
            print(f"no answer: {failure}", file=sys.stderr)
            status = 1
        elif answer is not None:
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


def _answer(
    engine: "Engine", prompt: list[int], options: dict[str, Any]
) -> tuple[str | None, str | None]:
    """What was shown, or None if it was stopped before there was anything; and why it failed."""
    shown: list[str] = []
    try:
        (completion,) = engine.generate(
            [prompt], on_token=lambda _, token, text: shown.append(show(token, text)), **options
        )
    except KeyboardInterrupt:
        print(flush=True)
        return "".join(shown) or None, None
    print(flush=True)
    if completion.finish_reason == "length":
        print(f"(stopped after {len(completion.tokens)} tokens)", file=sys.stderr)
    return "".join(shown), completion.error

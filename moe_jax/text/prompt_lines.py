"""Prompts in JSON Lines."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from moe_jax.text.messages import check_messages


class PromptLine(NamedTuple):
    where: str  # The file and line, for messages.
    fields: dict[str, Any]  # Has "prompt" or "messages".


def parse_prompts(text: str, name: str) -> list[PromptLine]:
    """A bare string stands for an object with that "prompt". `name` is the file's."""
    # Not splitlines, which also breaks at separators that JSON allows inside a string.
    lines = enumerate(text.split("\n"), 1)
    prompts = [_parse(line, f"{name}, line {number}") for number, line in lines if line.strip()]
    if not prompts:
        raise ValueError(f"{name} has no prompts")
    return prompts


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _parse(line: str, where: str) -> PromptLine:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where}, column {error.colno}: not JSON ({error.msg}); "
            'each line must be whole, like {"prompt": "Hello"}'
        ) from None
    except RecursionError:
        raise ValueError(f"{where}: the JSON is nested too deeply") from None
    fields = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        raise ValueError(f'{where}: give a string, or an object with either "prompt" or "messages"')
    name = "prompt" if "prompt" in fields else "messages"
    if not isinstance(fields[name], (str, list) if name == "prompt" else list):
        wanted = "a string or a list of token ids" if name == "prompt" else "a list"
        raise ValueError(f'{where}: "{name}" must be {wanted}, got {json.dumps(fields[name]):.40}')
    if not fields[name]:
        raise ValueError(f'{where}: "{name}" is empty')
    if name == "messages":
        with blaming(where):
            check_messages(fields[name])
    return PromptLine(where, fields)

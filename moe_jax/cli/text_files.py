"""Reads the files that users give to commands."""

import dataclasses
import io
import json
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class PromptLine:
    where: str  # The file and line, for messages.
    fields: dict[str, Any]  # Has "prompt" or "messages".


def read_text(path: Path) -> str:
    """UTF-8, with every kind of line end as a line feed."""
    try:
        return io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None


def read_prompts(path: Path) -> list[PromptLine]:
    """JSON Lines. A bare string stands for an object with that "prompt"."""
    # Not splitlines, which also breaks at separators that JSON allows inside a string.
    lines = enumerate(read_text(path).split("\n"), 1)
    prompts = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not prompts:
        raise ValueError(f"{path} has no prompts")
    return prompts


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
        from moe_jax.text.tokenizer import check_messages

        try:
            check_messages(fields[name])
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
    return PromptLine(where, fields)

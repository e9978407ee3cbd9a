"""Reads the files and the standard input that users give to commands."""

import codecs
import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

STDIN = "-"
_MAX_PROMPT_BYTES = 64 << 20  # No context holds as much, and a pipe may never end.
_PATIENCE_SECONDS = 3
_FIRST_PREFIX_BYTES = 1 << 16


def name_of(file: str | Path) -> str:
    return "standard input" if file == STDIN else str(file)


def read_text(file: str | Path) -> str:
    """UTF-8, with every kind of line end as a line feed."""
    return _decoded(_read_stdin() if file == STDIN else Path(file).read_bytes(), name_of(file))


def read_prefixes(file: str | Path) -> Iterator[str]:
    """Beginnings of `read_text(file)`, each twice as long as the one before, up to the whole."""
    with contextlib.ExitStack() as stack:
        read = _read_stdin if file == STDIN else stack.enter_context(open(file, "rb")).read
        content, is_whole = b"", False
        while not is_whole:
            more = read(wanted := len(content) or _FIRST_PREFIX_BYTES)
            content, is_whole = content + more, len(more) < wanted
            yield _decoded(content, name_of(file), is_whole)


def read_prompt(argument: str | None) -> str:
    """The argument, and after a blank line whatever is piped in."""
    parts = [] if argument in (None, STDIN) else [argument]
    if argument == STDIN or (sys.stdin is not None and not sys.stdin.isatty()):
        if len(piped := _read_stdin(_MAX_PROMPT_BYTES + 1)) > _MAX_PROMPT_BYTES:
            raise ValueError(f"the prompt is longer than {_MAX_PROMPT_BYTES >> 20} MiB")
        parts.append(_decoded(piped, name_of(STDIN)).rstrip("\n"))
    if not (prompt := "\n\n".join(filter(None, parts))):
        raise ValueError("the prompt is empty; give it as an argument or on standard input")
    return prompt


def _read_stdin(limit: int = -1) -> bytes:
    if sys.stdin is None:
        raise ValueError("standard input is closed")
    # A pipe that a parent process left open would otherwise look like a hang.
    hint = "waiting for standard input to end (</dev/null goes without it)\n"
    reminder = threading.Timer(_PATIENCE_SECONDS, sys.stderr.write, [hint])
    if not sys.stdin.isatty():
        reminder.start()
    try:
        return sys.stdin.buffer.read(limit)
    finally:
        reminder.cancel()


def _decoded(content: bytes, name: str, is_whole: bool = True) -> str:
    try:
        # UTF-16 and UTF-32 without a byte-order mark are often valid UTF-8, but full of NULs.
        if (nul := content.find(b"\0")) >= 0:
            raise UnicodeDecodeError("utf-8", content, nul, nul + 1, "NUL")
        text = codecs.getincrementaldecoder("utf-8")().decode(content, is_whole)
        return io.StringIO(text.removeprefix("\ufeff"), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not UTF-8 text; save it as UTF-8") from None

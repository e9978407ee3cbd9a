"""Sorts a chat reply's tokens into content, reasoning and tool calls as they arrive."""

import collections
import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Literal

from moe_jax.text.call_reader import CallReader, ToolCall
from moe_jax.text.detokenizer import Detokenizer
from moe_jax.text.markers import THINK

# Whether a reply may open its reasoning, starts inside it, or follows it.
Reasoning = Literal["optional", "open", "closed"]


@dataclasses.dataclass(frozen=True)
class Reply:
    """A reply, or a piece of one. Pieces add up to the whole with `+`."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __add__(self, other: "Reply") -> "Reply":
        return Reply(
            self.content + other.content,
            self.reasoning + other.reasoning,
            self.tool_calls + other.tool_calls,
        )

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


class ReplyParser:
    """Gives text as soon as it is certain, and a call only once it is known to be whole.

    It drops the space that only sets reasoning and calls apart. It looks for no stop string:
    it decodes the tokens as the engine does, and reads only as far as the engine's text goes.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        markers: Mapping[str, int],
        reasoning: Reasoning | None,
        reader: CallReader | None,
    ):
        self._detokenizer, self._reasoning, self._reader = detokenizer, reasoning, reader
        self._unread = collections.deque[tuple[int, str]]()  # Tokens, each with its text.
        self._readable = 0  # How many characters of those the engine has given out.
        self._think, self._end_think = (markers[m] if reasoning else None for m in THINK)
        self._spellings = {markers[m]: m for m in (reader.symbols if reader else ())}
        self._calls: list[str] | None = None  # The calls' text so far, while they are open.
        self._space = ""  # Held until it is known what follows.
        self._plain_begin = reader.plain_begin if reader else None  # While it may still come.
        self._start = ""  # The text held for it.
        self._trims_start = reasoning in ("open", "closed")
        self._has_text = self._has_calls = False

    def push(self, tokens: Iterable[int], text: str | None = None) -> Reply:
        """What these tokens add to the reply. With the `text` of their updates, it obeys stops."""
        self._unread += ((token, self._detokenizer.push(token)) for token in tokens)
        self._readable += sys.maxsize if text is None else len(text)
        reply = Reply()
        while self._unread and len(self._unread[0][1]) <= self._readable:
            token, piece = self._unread.popleft()
            self._readable -= len(piece)
            reply += self._push(token, piece)
        return reply

    def flush(self) -> Reply:
        """The rest, once no token will follow. A call or a marker that was cut off is content."""
        last = self._unread[0][1] if self._unread else self._detokenizer.flush()
        rest = self._add_text(last[: self._readable], is_last=True) + self._read_calls()
        space, self._space = self._space, ""
        is_content = not (self._reasoning == "open" or self._has_calls or self._trims_start)
        return rest + Reply(space if is_content else "")

    def _push(self, token: int, piece: str) -> Reply:
        if token not in (self._think, self._end_think) and token not in self._spellings:
            return self._add_text(piece, is_last=False)
        unfinished = piece.removesuffix(piece.lstrip("\ufffd"))  # A character that it cut short.
        return self._add_text(unfinished, is_last=True) + self._push_marker(token)

    def _push_marker(self, token: int) -> Reply:
        is_open = self._reasoning == "open"
        at_start = not (self._has_text or self._has_calls or self._calls)
        if (token == self._think and at_start) or (
            token == self._end_think and (is_open or at_start)
        ):
            self._reasoning = "open" if token == self._think else "closed"
            self._space, self._has_text, self._trims_start = "", False, True
            self._plain_begin = self._reader.plain_begin if self._reader else None
            return Reply()
        spelling = self._spellings.get(token) or THINK[token == self._end_think]
        if self._reader is None or is_open or spelling in THINK:
            return self._add(spelling)
        symbol = self._reader.symbols[spelling]
        if self._calls is None and symbol != self._reader.opener:
            return self._add(spelling)
        self._calls = self._calls or []
        self._calls.append(symbol)
        return self._read_calls() if symbol == self._reader.closer else Reply()

    def _read_calls(self) -> Reply:
        held, self._calls, reply = self._calls, None, Reply()
        for item in self._reader.read("".join(held)) if self._reader and held else ():
            if isinstance(item, str):
                reply += self._add(item)
            else:
                reply += Reply(tool_calls=(item,))
                self._has_calls, self._trims_start = True, not self._has_text
        return reply

    def _add_text(self, piece: str, is_last: bool) -> Reply:
        """`is_last` says that a marker or the end comes next."""
        if not (begin := self._plain_begin):
            return self._add(piece)
        self._start += piece
        words = self._start.lstrip(" \n")
        if len(words) < len(begin) and begin.startswith(words) and not is_last:
            return Reply()
        text, self._start, self._plain_begin = self._start, "", None
        if self._reasoning == "open" or not words.startswith(begin):
            return self._add(text)
        self._space, self._calls = text[: -len(words)], [words]
        return Reply()

    def _add(self, piece: str) -> Reply:
        if self._calls is not None:
            self._calls.append(piece)
            return Reply()
        text = self._space + piece
        text = text.lstrip() if self._trims_start else text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._has_text, self._trims_start = True, False
        return Reply(reasoning=shown) if self._reasoning == "open" else Reply(shown)

"""Reads the calls in a stretch of a reply.

Here each marker token is one lone surrogate. No decoded text holds one, so text that merely spells
a marker is never taken for it.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from moe_jax.text.call_formats import CallFormat, split_slots
from moe_jax.text.tools import Parameter
from moe_jax.text.vocabulary import any_of

_SPACE = r"\s*+"
_MARKER = re.compile("[\ud800-\udfff]")
_MEMBER = re.compile(r'\s*+([{,])\s*+"(\w+)"\s*+:\s*+')
_OBJECT_END = re.compile(r"\s*+}")


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Only the types of values matter, since their text is passed on. `int` refuses very long numbers.
_JSON = json.JSONDecoder(parse_constant=_refuse, parse_int=float)


class CallReader:
    def __init__(
        self, form: CallFormat, markers: Collection[str], tools: Mapping[str, Mapping[str, Any]]
    ):
        self._form, self._tools = form, tools
        patterns = form.begin + form.call + form.end + (form.argument or "")
        used = [marker for marker in markers if marker in patterns]
        self.symbols = {marker: chr(0xD800 + index) for index, marker in enumerate(used)}
        self._spellings = {ord(symbol): marker for marker, symbol in self.symbols.items()}
        self._any_marker = re.compile(any_of(used))
        self._slots = {
            "$name": r"(?P<name>[\w.:/-]+)",
            "$index": r"\d+",
            "$key": "(?P<key>[^\ud800-\udfff\n]*?)",
        }
        call = self._marked(form.call)
        self.opener = (self._marked(form.begin) + call)[0]
        last = (call + self._marked(form.end))[-1]
        self.closer = last if _MARKER.match(last) else None  # Else calls run to the reply's end.
        self._restart = call[0] if _MARKER.match(call) else None
        head, tail = re.split(r"\$object|\$arguments", form.call)
        self._head, self._tail = self._lenient(head), self._lenient(tail)
        self._begin, self._between, self._end = map(
            self._lenient, (form.begin, form.between, form.end)
        )
        self.plain_begin = form.plain_begin
        if form.plain_begin:
            self._begin = re.compile(f"{self._begin.pattern}|{re.escape(form.plain_begin)}")
        if form.argument:  # Space beside a value is part of it, except for the format's own.
            before, after = form.argument.split("$value")
            lead, trail = before[len(before.rstrip()) :], after[: -len(after.lstrip())]
            self._key = re.compile(f"{self._lenient(before).pattern}(?:{lead})?")
            self._value_end = re.compile(f"(?:{trail})?{re.escape(self._marked(after.strip()))}")

    def read(self, text: str) -> Iterator[ToolCall | str]:
        """The calls, and as text whatever is not a whole call of a tool on offer."""
        rest, at = 0, self._skip(self._begin, text, 0)  # From `rest` on, nothing has been given.
        while True:
            try:
                call, end = self._call(text, at)
            except (ValueError, RecursionError):
                # Only a marker shows where the next call starts: its text may be inside this one.
                if self._restart and (at := text.find(self._restart, at + 1)) >= 0:
                    continue
                break
            if not (self._between if rest else self._begin).fullmatch(text[rest:at].rstrip()):
                yield self.spelled(text[rest:at])
            yield call
            rest, at = end, self._skip(self._between, text, end)
        if not rest or not self._between.fullmatch(text[rest:].rstrip()):
            yield self.spelled(text[self._skip(self._end, text, rest) if rest else 0 :])

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)

    def _call(self, text: str, at: int) -> tuple[ToolCall, int]:
        head = _expect(self._head, text, at)
        if "$object" in self._form.call:
            name, arguments, at = self._object(text, head.end())
        elif self._form.argument:
            name = head["name"]
            arguments, at = self._pairs(text, head.end(), self._tools.get(name, {}))
        else:
            name, (_, arguments, at) = head["name"], _json_at(text, head.end())
        if name not in self._tools or not isinstance(_JSON.decode(arguments), dict):
            raise ValueError("no call")
        return ToolCall(name, self.spelled(arguments)), _expect(self._tail, text, at).end()

    def _object(self, text: str, at: int) -> tuple[str, str, int]:
        members: dict[str, str] = {}
        while (member := _MEMBER.match(text, at)) and member[1] == ("," if members else "{"):
            value, source, at = _json_at(text, member.end())
            # `encode` refuses a string whose escapes make half of a character.
            members[member[2]] = value.encode().decode() if isinstance(value, str) else source
        if "arguments" not in members and len(members) > 1:  # They go by some other name.
            raise ValueError("no call")
        end = _expect(_OBJECT_END, text, at).end()
        return members.get("name", ""), members.get("arguments", "{}"), end

    def _pairs(self, text: str, at: int, schema: Mapping[str, Any]) -> tuple[str, int]:
        members = []
        while pair := self._key.match(text, at):
            key = pair["key"].strip()
            value, at = self._value(text, pair.end(), Parameter.of(schema, key))
            members.append(f"{_quoted(key)}: {value}")
        return "{" + ", ".join(members) + "}", at

    def _value(self, text: str, at: int, parameter: Parameter) -> tuple[str, int]:
        """As JSON if it is that, of a type that the parameter allows; otherwise as a string."""
        try:
            value, source, after = _json_at(text, at)
        except ValueError:
            pass
        else:
            is_json = not parameter.is_bare or (value is None and text.startswith(source, at))
            end = self._value_end.match(text, after)
            if end and is_json and parameter.allows(value):
                return source, end.end()
        end = self._value_end.search(text, at)
        if not end or _MARKER.search(text, at, end.start()):
            raise ValueError("the value has no end")
        return _quoted(text[at : end.start()]), end.end()

    def _marked(self, text: str) -> str:
        return self._any_marker.sub(lambda marker: self.symbols[marker[0]], text)

    def _lenient(self, pattern: str) -> re.Pattern[str]:
        """Allows any space before each marker, word and slot."""
        words = re.findall("[\ud800-\udfff]|[^\\s\ud800-\udfff]+", self._marked(pattern))
        parts = [part for word in words for part in split_slots(word) if part]
        return re.compile("".join(_SPACE + self._slots.get(p, re.escape(p)) for p in parts))

    @staticmethod
    def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
        match = pattern.match(text, at)
        return match.end() if match else at


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if match := pattern.match(text, at):
        return match
    raise ValueError("no call")


def _json_at(text: str, at: int) -> tuple[Any, str, int]:
    """A value after any space, its text, and where it ends."""
    at = _expect(re.compile(_SPACE), text, at).end()
    value, end = _JSON.raw_decode(text, at)
    return value, text[at:end], end


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

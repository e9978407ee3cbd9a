"""Writes the grammar, in llguidance's Lark form, of a reply that has to take a certain shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from moe_jax.text.call_formats import OBJECT, CallFormat, split_slots
from moe_jax.text.markers import THINK
from moe_jax.text.reply_parser import Reasoning
from moe_jax.text.schema import MAX_GRAMMAR_LENGTH, CheckedSchema, json_rule
from moe_jax.text.tools import Parameter, constants_of, types_of
from moe_jax.text.vocabulary import any_of

GENERATED = "// The shape of a reply."  # A first line: errors then cite no line of the grammar.
_TEXT = "/(?s:.*)/"
_SPACE = r"/\n{1,2}/?"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


class ReplyGrammar:
    """Collects rules. Its methods return expressions, for use in other rules."""

    def __init__(self, markers: Mapping[str, int]):
        self._markers = markers
        self._any_marker = re.compile(f"({any_of(markers)})")
        self._rules: list[str] = []
        self._length = 0

    def finish(self, answer: str, reasoning: Reasoning | None) -> str:
        think, end = (f"<[{self._markers.get(marker)}]>" for marker in THINK)
        lead = {
            None: "",
            "optional": f"({_SPACE} {think} {_TEXT} {end} {_SPACE})?",
            "open": f"{_TEXT} {end} {_SPACE}",
            "closed": _SPACE,
        }
        return "\n".join([GENERATED, f"start: {lead[reasoning]} ({answer})", *self._rules])

    def text(self, form: CallFormat | None) -> str:
        """Any text that would not be read as calls."""
        if not (form and form.plain_begin):
            return _TEXT
        return self._rule(rf"{_TEXT} & ~(/[ \n]*/ {_literal(form.plain_begin)} {_TEXT})", "TEXT")

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._rule(json_rule(schema))

    def calls(
        self,
        form: CallFormat,
        tools: Mapping[str, Mapping[str, Any] | None],
        parallel: bool,
        text: str,
    ) -> str:
        """`text` is what may come before the first call. A schema of None allows any arguments."""
        choices = []
        for name, schema in tools.items():
            try:
                choices.append(self._call(form, name, schema))
            except ValueError as error:
                raise ValueError(f"tools: the schema of {name!r} {error}") from None
        call = self._rule(" | ".join(choices))
        more = f"({self._filled(form.between)} {call})*" if parallel else ""
        rest = self._rule(f"{call} {more} {self._filled(form.end)}")
        marked = f"{text} {self._filled(form.begin)} {rest}"
        return f"{marked} | {_literal(form.plain_begin)} {rest}" if form.plain_begin else marked

    def _call(self, form: CallFormat, name: str, schema: Mapping[str, Any] | None) -> str:
        checked = CheckedSchema(schema or {})
        if form.argument and schema is None:
            before, after = form.argument.split("$value")
            key = self._filled(before, key=r'/[^\s<>"]([^\n<>"]*[^\s<>"])?/')
            arguments = f"({key} {self._bare(Parameter([{'type': 'string'}], True), after)})*"
        elif form.argument:
            arguments = self._pairs(form.argument, checked)
        else:
            arguments = self.json(checked.as_object())
        pattern = form.call.replace("$object", OBJECT)
        return self._filled(pattern, {"$name": name}, arguments=arguments, index="/[0-9]{1,4}/")

    def _pairs(self, pattern: str, schema: CheckedSchema) -> str:
        """The declared arguments in their order, as in llguidance's JSON."""
        pointer, owner = schema.resolved()
        if others := owner.keys() - _OBJECT_KEYWORDS - {"$defs", "definitions"}:
            raise ValueError(
                f"has {min(others)!r} at its top, which this model's calls cannot obey"
            )
        properties, required = owner.get("properties", {}), owner.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise ValueError(f'must have a list of names in "required", got {required!r:.60}')
        before, after = pattern.split("$value")
        pairs = []
        for key in dict.fromkeys([*properties, *required]):
            if not re.fullmatch(r'[^\s<>"]([^\n<>"]*[^\s<>"])?', key):
                raise ValueError(f"has the key {key!r:.60}, which this model's calls cannot spell")
            if properties.get(key) is False and key not in required:
                continue
            if (parameter := Parameter.of(schema.root, key)).is_bare:
                value = self._bare(parameter, after)
            else:
                path = ("properties", key) if key in properties else ("additionalProperties",)
                value = f"{self.json(schema.part(pointer, *path))} {self._filled(after)}"
            pair = self._rule(f"{self._filled(before, {'$key': key})} {value}")
            pairs.append(pair if key in required else f"{pair}?")
        return " ".join(pairs)

    def _bare(self, parameter: Parameter, after: str) -> str:
        """A string without quotes, or null, and the text that follows a value."""
        choices = []
        for schema in parameter.alternatives:
            types, constants = types_of(schema), constants_of(schema)
            if "null" in types:
                choices.append('"null"')
            if "string" in types and constants is None:
                lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
                choices.append(f"/(?s:.{{{lengths}}})/")
            elif "string" in types:
                choices += [_literal(value) for value in constants or () if isinstance(value, str)]
        if not choices:
            raise ValueError("is unsatisfiable: an argument has no possible value")
        value = f"({' | '.join(choices)})"
        if self._any_marker.match(after):
            return f"{self._rule(value, 'VALUE')} {self._filled(after)}"
        # One terminal, since the lexer could not tell where the value ends.
        return self._rule(
            f"({value} & ~({_TEXT} {_literal(after.strip())} {_TEXT})) {_literal(after)}", "VALUE"
        )

    def _filled(self, pattern: str, texts: Mapping[str, str] | None = None, **rules: str) -> str:
        """`pattern` with its markers as tokens, and with texts or expressions in its slots."""
        items = []
        for index, piece in enumerate(self._any_marker.split(pattern)):
            if index % 2:
                items.append(f"<[{self._markers[piece]}]>")
                continue
            literal = ""
            for part in split_slots(piece):
                if part.startswith("$") and part[1:] in rules:
                    items += [_literal(literal), rules[part[1:]]]
                    literal = ""
                else:
                    literal += (texts or {}).get(part, part)
            items.append(_literal(literal))
        return " ".join(item for item in items if item != '""')

    def _rule(self, body: str, kind: str = "rule") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        self._length += len(self._rules[-1])
        if self._length > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"takes the grammar past {MAX_GRAMMAR_LENGTH:,} characters")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""The tools that a request offers, and the types of their arguments."""

import dataclasses
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list,
    "object": dict,
}
_APPLICATORS = ("$ref", "anyOf", "oneOf", "allOf")
_LENGTHS = ("minLength", "maxLength")


def function_of(entry: Mapping[str, Any]) -> Any:
    """OpenAI wraps a tool or a call in {"type": "function", "function": ...}; others do not."""
    return entry.get("function", entry)


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Mapping[str, Any]]:
    """The schema of each tool's arguments, by its name."""
    if not isinstance(tools, list | tuple | None):
        raise ValueError(f"tools must be a list of JSON schemas, got {tools!r:.60}")
    schemas: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools or ()):
        function = function_of(tool) if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if function is None or not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f'tools[{index}] needs a "name" of up to 128 letters, digits and _-.:/, '
                f"got {tool!r:.60}"
            )
        if name in schemas:
            raise ValueError(f"tools has two functions named {name!r}")
        schema = schemas[name] = function.get("parameters") or _NO_PARAMETERS
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise ValueError(
                f'tools[{index}] needs "parameters" of the type "object", got {schema!r:.60}'
            )
    return schemas


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One argument of a format that writes strings without quotes, and other values as JSON."""

    alternatives: list[Mapping[str, Any]]  # Its schema, with $refs followed and unions opened.
    is_bare: bool  # A string or null, simple enough to be forced without quotes.

    @classmethod
    def of(cls, root: Mapping[str, Any], key: str) -> "Parameter":
        """`root` has not been checked, so whatever makes no sense in it allows anything."""
        owner = followed(root, root)
        properties = owner.get("properties")
        declared = properties if isinstance(properties, Mapping) else {}
        waiting = [declared.get(key, owner.get("additionalProperties"))]
        alternatives, seen, is_union = [], set(), True
        while waiting:
            schema = followed(root, waiting.pop())
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            used = [name for name in _APPLICATORS if name in schema]
            if used and isinstance(schema[used[0]], list) and "type" not in schema:
                waiting += schema[used[0]]
                is_union &= used == ["anyOf"] and not _constrains_strings(schema)
            else:
                alternatives.append(schema)
        types = set().union(*map(types_of, alternatives))
        is_text = "string" in types and types <= {"string", "null"}
        return cls(alternatives, is_text and is_union and all(map(_is_simple, alternatives)))

    def allows(self, value: Any) -> bool:
        """Whether the value is of one of its types, and among that one's constants if any."""
        return any(
            _kinds(value) & types_of(schema)
            and ((constants := constants_of(schema)) is None or _is_among(value, constants))
            for schema in self.alternatives
        )


def followed(root: Mapping[str, Any], schema: Any) -> Mapping[str, Any]:
    """What a $ref points to, unless keywords beside it narrow that."""
    for _ in range(32):
        if not isinstance(schema, Mapping) or not isinstance(schema.get("$ref"), str):
            break
        if _constrains_strings(schema) or schema.keys() & {"type", "properties", *_APPLICATORS[1:]}:
            break
        target: Any = root
        for step in urllib.parse.unquote(schema["$ref"]).split("/")[1:]:
            entries = {str(i): v for i, v in enumerate(target)} if type(target) is list else target
            key = step.replace("~1", "/").replace("~0", "~")
            target = entries.get(key) if isinstance(entries, Mapping) else None
        schema = target
    return schema if isinstance(schema, Mapping) else {}


def constants_of(schema: Mapping[str, Any]) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type", list(_TYPES))
    types = set(map(str, declared if isinstance(declared, list) else [declared]))
    if (constants := constants_of(schema)) is not None:
        return types & set().union(*map(_kinds, constants))
    return types


def _kinds(value: Any) -> set[str]:
    """The types that it has."""
    if type(value) in (int, float):
        return {"number"} if value % 1 > 0 else {"integer", "number"}
    return {next((name for name, kind in _TYPES.items() if isinstance(value, kind)), "object")}


def _is_among(value: Any, constants: list[Any]) -> bool:
    return any(value == one and _kinds(value) == _kinds(one) for one in constants)  # True == 1.


def _constrains_strings(schema: Mapping[str, Any]) -> bool:
    return bool(schema.keys() & {"const", "enum", "pattern", "format", *_LENGTHS})


def _is_simple(schema: Mapping[str, Any]) -> bool:
    """Only a list of constants or only a length, if anything, narrows it."""
    narrowing = schema.keys() & {"const", "enum", "pattern", "format", *_LENGTHS, *_APPLICATORS}
    if constants_of(schema) is not None:
        return len(narrowing) == 1
    return all(key in _LENGTHS and type(schema[key]) is int for key in narrowing)

"""A JSON schema as a rule of llguidance's Lark form, checked so that all of it is enforced.

llguidance skips keywords that it does not know, and which it knows depends on `$schema`. So the
rule holds only keywords that it enforces, and any other that might constrain is refused.
"""

import copy
import json
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from moe_jax.text import schema_numbers

MAX_SCHEMA_LENGTH = 2**16  # Characters of compact JSON.
MAX_REGEX_LENGTH = 2**14  # One mask's work can grow with its square.
MAX_GRAMMAR_LENGTH = 2**18
_MAX_DEPTH = 32
_MAX_PROPERTIES = 500  # Of one object. With more, a mask could fail in the middle of an answer.

_HOLD_A_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_HOLD_A_LIST = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_HOLD_A_MAP = {"properties", "patternProperties", "$defs", "definitions"}
_HOLD_DATA = {
    *("$ref", "type", "const", "enum", "required", "pattern", "format", "multipleOf"),
    *schema_numbers.BOUNDS,
    *(bound + what for bound in ("min", "max") for what in ("Items", "Length", "Properties")),
}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$comment", "title", "description", "default", "deprecated"),
    *("example", "examples", "readOnly", "writeOnly", "contentEncoding", "contentMediaType"),
    "discriminator",
}
_ALWAYS_TRUE = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_SPACING = {"whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator"}
_DEFINITIONS = {"$defs", "definitions"}
_COMBINE = {"$ref", "allOf", "anyOf", "oneOf"}
_STYLE = {
    # With none at all, a model that wants to indent writes keys such as ".name" instead.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    # With \u escapes, an extra key could spell a declared one and evade its schema.
    "json_allowed_escapes": 'nrbtf\\"',
}

Schema = dict[str, Any] | bool


class CheckedSchema:
    """`root` is a copy without annotations. An error's message continues the schema's name."""

    def __init__(self, schema: Any):
        if not isinstance(schema, Mapping):
            raise ValueError(f"must be a JSON object, got {schema!r:.60}")
        try:
            text = json.dumps(
                dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":")
            )
            text.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"is not JSON: {error}") from None
        if len(text) > MAX_SCHEMA_LENGTH:
            raise ValueError(f"has {len(text):,} characters; the limit is {MAX_SCHEMA_LENGTH:,}")
        parts: dict[str, Schema] = {}
        root = _cleaned(json.loads(text), "#", 0, parts)
        assert isinstance(root, dict)
        for pointer, part in parts.items():
            if isinstance(part, dict) and "$ref" in part and _target(part) not in parts:
                raise ValueError(
                    f"has a $ref at {pointer} that is no pointer to a part of it, such as "
                    f'"#/$defs/name": {part["$ref"]!r:.60}'
                )
        _refuse_endless_nesting(parts)
        if any(map(_combines, everything := list(_subschemas(root)))):
            steps = [part["multipleOf"] for part in everything if "multipleOf" in part]
            schema_numbers.require_small_multiples(steps)
        self.root, self._parts = root, parts

    def resolved(self) -> tuple[str, dict[str, Any]]:
        """The root and its pointer; or, if it is only a $ref, what that points to."""
        if self.root.keys() - _DEFINITIONS == {"$ref"}:
            pointer = _target(self.root)
            if isinstance(target := self._parts[pointer], dict):
                return pointer, target
        return "#", self.root

    def part(self, pointer: str, *path: str) -> dict[str, Any]:
        """A subschema that stands alone, with all that it refers to. An absent one allows all."""
        pointers, definitions = [_below(pointer, *path)], dict[str, Schema]()
        for index, needed in enumerate(pointers):  # The list grows meanwhile.
            definitions[str(index)] = copy.deepcopy(self._parts.get(needed, True))
            for part in _subschemas(definitions[str(index)]):
                for key in _DEFINITIONS:
                    part.pop(key, None)
                if "$ref" in part:
                    pointers += {_target(part)} - set(pointers)
                    part["$ref"] = f"#/$defs/{pointers.index(_target(part))}"
        return {"$defs": definitions, "$ref": "#/$defs/0"}

    def as_object(self) -> dict[str, Any]:
        """The objects that it allows. llguidance refuses a `type` beside a $ref that recurs."""
        whole = self.part("#")
        root = whole["$defs"]["0"]
        if "$ref" in root:
            target = self._parts[_target(self.root)]
            if isinstance(target, dict) and target.get("type") == root.get("type"):
                root.pop("type", None)
        return {"type": "object"} | whole


def json_rule(schema: Mapping[str, Any]) -> str:
    """Matches the JSON that a checked schema allows, with bounded whitespace."""
    own = copy.deepcopy(dict(schema))
    for part in list(_subschemas(own)):
        schema_numbers.allow_short_forms(part)
    return "%json " + json.dumps(own | {"x-guidance": _STYLE})


def _subschemas(schema: Schema) -> Iterator[dict[str, Any]]:
    """A cleaned schema and then those in it, without the booleans."""
    if isinstance(schema, bool):
        return
    yield schema
    for key, value in schema.items():
        if key not in _HOLD_DATA:
            held = value.values() if key in _HOLD_A_MAP else value
            for inner in [held] if isinstance(held, dict | bool) else held:
                yield from _subschemas(inner)


def _combines(schema: Mapping[str, Any]) -> bool:
    """Whether llguidance has to intersect subschemas for it."""
    keys = schema.keys() - _DEFINITIONS - {"type"}
    return (len(keys) > 1 and bool(keys & _COMBINE)) or len(schema.get("allOf", ())) > 1


def _cleaned(schema: Any, pointer: str, depth: int, parts: dict[str, Schema]) -> Schema:
    """Also enters every subschema in `parts`, by its JSON pointer."""

    def inner(value: Any, *path: object) -> Schema:
        return _cleaned(value, _below(pointer, *path), depth + 1, parts)

    if depth > _MAX_DEPTH:
        raise ValueError(f"is nested more than {_MAX_DEPTH} deep")
    if isinstance(schema, bool):
        return parts.setdefault(pointer, schema)
    if not isinstance(schema, dict):
        raise ValueError(f"must have a schema at {pointer}, got {schema!r:.60}")
    if isinstance(named := schema.get("properties"), dict) and len(named) > _MAX_PROPERTIES:
        raise ValueError(f"has more than {_MAX_PROPERTIES} properties at {pointer}")
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _HOLD_A_LIST and isinstance(value, list):
            kept[key] = [inner(item, key, index) for index, item in enumerate(value)]
        elif key in _HOLD_A_MAP and isinstance(value, dict):
            kept[key] = {name: inner(item, key, name) for name, item in value.items()}
        elif key in _HOLD_A_SCHEMA:
            kept[key] = inner(value, key)
        elif key in _HOLD_A_LIST | _HOLD_A_MAP:
            kind = "a list" if key in _HOLD_A_LIST else "an object"
            raise ValueError(f"must have {kind} at {pointer}/{key}, got {value!r:.60}")
        elif key in _HOLD_DATA:
            kept[key] = value
        elif not _constrains_nothing(key, value):
            raise ValueError(f"has the unsupported keyword {key!r:.60} at {pointer}")
    # A pointer below an $id would start there, and not at the root.
    if depth and str(schema.get("$id", "#"))[:1] != "#" and '"$ref"' in json.dumps(kept):
        raise ValueError(f"has a $ref below the $id at {pointer}, which is unsupported")
    patterns = [str(kept.get("pattern")), *kept.get("patternProperties", ())]
    if max(map(len, patterns)) > MAX_REGEX_LENGTH:
        raise ValueError(f"has a pattern of more than {MAX_REGEX_LENGTH:,} characters at {pointer}")
    constants, exact = [kept.get("const"), kept.get("enum")], schema_numbers.require_exact
    json.loads(json.dumps(constants), parse_int=exact, parse_float=exact)
    schema_numbers.narrow_bounds(kept, pointer)
    if type(step := kept.get("multipleOf", 1)) not in (int, float) or step <= 0:
        raise ValueError(f"must have a positive number at {pointer}/multipleOf, got {step!r:.60}")
    _refuse_counting_free_keys(kept, pointer)
    return parts.setdefault(pointer, kept)


def _below(pointer: str, *path: object) -> str:
    return "/".join([pointer, *(str(s).replace("~", "~0").replace("/", "~1") for s in path)])


def _constrains_nothing(key: str, value: Any) -> bool:
    if key == "x-guidance":  # Its spacing is overruled. Its other settings loosen the schema.
        return isinstance(value, dict) and value.keys() <= _SPACING
    return key in _ANNOTATIONS or key.startswith("x-") or (key, value) in _ALWAYS_TRUE.items()


def _refuse_counting_free_keys(schema: Mapping[str, Any], pointer: str) -> None:
    """A grammar cannot keep the keys that it does not name from repeating."""
    fewest, required = schema.get("minProperties"), schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    is_closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    if isinstance(fewest, int | float) and fewest > named + 1 and not is_closed:
        raise ValueError(
            f"has a minProperties at {pointer} that is more than one above the number of required "
            "keys, which is unsupported"
        )


def _target(schema: Mapping[str, Any]) -> str:
    return urllib.parse.unquote(str(schema["$ref"]))


def _refuse_endless_nesting(parts: Mapping[str, Schema]) -> None:
    """llguidance accepts an object that must contain itself, and would nest it without end."""
    finite: set[int] = set()

    def can_end(part: Schema) -> bool:
        if isinstance(part, bool):
            return True
        needed = [*part.get("allOf", []), *([parts[_target(part)]] if "$ref" in part else [])]
        if part.get("type") == "object" and isinstance(part.get("required"), list):
            needed += [v for k, v in part.get("properties", {}).items() if k in part["required"]]
        if part.get("type") == "array" and part.get("minItems"):
            needed += part.get("prefixItems", [part.get("items")])[:1]
        choices = [[one] for one in needed] + [part[k] for k in ("anyOf", "oneOf") if part.get(k)]
        return all(any(not isinstance(s, dict) or id(s) in finite for s in c) for c in choices)

    for _ in range(_MAX_DEPTH):  # Children come first, so only a $ref needs another pass.
        count = len(finite)
        finite.update(id(part) for part in parts.values() if id(part) in finite or can_end(part))
        if id(parts["#"]) in finite:
            return
        if len(finite) == count:
            raise ValueError("is unsatisfiable: a $ref makes every value contain another")
    raise ValueError(f"needs a chain of more than {_MAX_DEPTH} $refs")

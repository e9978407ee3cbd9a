"""Masks of the tokens that a schema, a regular expression or a grammar allows."""

import json
import random
import re
import subprocess
import sys

import jsonschema
import pytest

from moe_jax.serving.grammar import GrammarCompiler
from tests.text.families import VOCAB_SIZE, accepts, allowed, random_walk
from tests.text.helpers import CALL, END, KINDS, id_of, tokenizer_of

TOKENIZER = tokenizer_of()
EOS = [5, id_of(TOKENIZER, END)]
COMPILER = GrammarCompiler(TOKENIZER, VOCAB_SIZE, EOS[:1])


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_allowed_decodes_to_a_match(kind):
    tokenizer, rng, pattern = tokenizer_of(kind), random.Random(0), r"( hi| you|é|😀|\d/){1,4}"
    matcher = GrammarCompiler(tokenizer, VOCAB_SIZE).compile(regex=pattern)
    for _ in range(20):
        tokens = random_walk(matcher.copy(), tokenizer, rng)
        assert re.fullmatch("a" + pattern, tokenizer.decode(tokenizer.encode("a") + tokens))


@pytest.mark.parametrize("options", [{"regex": "(?s).+"}, {"grammar": 'start: A\nA: ~""'}])
@pytest.mark.parametrize("kind", KINDS)
def test_markers_and_unknown_ids_are_never_text(kind, options):
    tokenizer = tokenizer_of(kind)
    matcher = GrammarCompiler(tokenizer, VOCAB_SIZE).compile(**options)
    pieces, markers = tokenizer.token_bytes(VOCAB_SIZE), tokenizer.markers.values()
    assert len(allowed(matcher)) > 150
    assert all(pieces[token] and token not in markers for token in allowed(matcher))
    assert not any(matcher.check_draft([token]) for token in [*markers, VOCAB_SIZE, 10**6, -1])


def test_a_grammar_may_name_a_marker():
    call = id_of(TOKENIZER, CALL)
    for name in (CALL, f"<[{call}]>"):
        assert allowed(COMPILER.compile(grammar=f"start: {name}")) == [call]
    assert allowed(COMPILER.compile(regex=re.escape(CALL))) == [ord("<"), *TOKENIZER.encode("<|")]


@pytest.mark.parametrize("size", [255, 256, 257])
def test_a_model_may_have_fewer_tokens_than_its_tokenizer_and_no_end(size):
    matcher = GrammarCompiler(TOKENIZER, size).compile(regex="hi")
    assert allowed(matcher, size) == [ord("h"), 256][: 1 + (size > 256)]
    for token in b"hi":
        matcher.consume(token)
    assert matcher.finished and allowed(matcher, size) == []


def test_every_end_of_sequence_is_allowed_only_where_the_text_is_complete():
    matcher = COMPILER.compile(regex="\x05|bc?")
    assert allowed(matcher) == [ord("b")] and not matcher.complete
    with pytest.raises(ValueError, match=r"^regex does not allow token 5"):
        matcher.consume(5)
    matcher.consume(ord("b"))
    assert allowed(matcher) == sorted([*EOS, ord("c")]) and not matcher.finished
    matcher.consume(ord("c"))
    assert allowed(matcher) == EOS and matcher.finished


@pytest.mark.parametrize("ending", ["", ' "x"?'])
def test_drafts_and_rolling_back_leave_no_trace(ending):
    matcher = COMPILER.compile(grammar=f'start: /hi( you)*/ {CALL} %json {{"const": 1}}{ending}')
    tokens, masks = [*TOKENIZER.encode(f"hi you{CALL}1"), 5], []
    for index, token in enumerate(tokens):
        assert matcher.check_draft([*tokens[index:], ord("x")]) == len(tokens) - index
        masks.append(allowed(matcher))
        assert masks[-1] == [t for t in range(VOCAB_SIZE) if matcher.check_draft([t])]
        matcher.consume(token)
    for count in range(1, len(tokens) + 1):
        other = matcher.copy()
        other.roll_back(count)
        assert allowed(other) == masks[-count]
    assert matcher.finished


@pytest.mark.parametrize(
    "extra",
    [
        {"x-guidance": {"whitespace_pattern": " +", "item_separator": ", *"}},
        {"$schema": "http://json-schema.org/draft-04/schema#", "uniqueItems": False},
    ],
)
def test_json_is_valid_and_its_whitespace_bounded_whatever_the_schema_says(extra):
    pair = {"type": "array", "prefixItems": [{"const": {"a": 1}}, {"$ref": "#/$defs/a~1b"}]}
    schema = pair | {"minItems": 2, "items": False, "$defs": {"a/b": {"enum": [1, None]}}}
    matcher, rng = COMPILER.compile(json_schema=schema | extra), random.Random(0)
    texts = {TOKENIZER.decode(random_walk(matcher.copy(), TOKENIZER, rng)) for _ in range(12)}
    values = {"".join(text.rstrip("\x05").split()) for text in texts}
    assert values == {'[{"a":1},1]', '[{"a":1},null]'}
    for gap, longest in [(" " * 9, 1), ("\n" * 9, 1), ("\n" + " " * 40, 33)]:
        assert matcher.check_draft(list(f"[{gap}".encode())) == 1 + longest


def test_a_schema_may_recur_and_name_properties_like_keywords():
    properties = {"not": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "title": {"const": "$ref"}}
    schema = {"type": "object", "properties": properties, "required": ["not", "title"]}
    schema["additionalProperties"] = False
    matcher, rng = COMPILER.compile(json_schema=schema), random.Random(0)
    for _ in range(5):
        text = TOKENIZER.decode(random_walk(matcher.copy(), TOKENIZER, rng))
        jsonschema.validate(json.loads(text.rstrip("\x05")), schema)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_a_schema_may_be_as_large_as_the_limits_say():
    wide = {"type": "object", "properties": dict.fromkeys(range(500), True)}
    for schema, text in [(chain(50), "[[1]]"), (nested(32), "[[1]]"), (wide, '{"499":1}')]:
        assert accepts(COMPILER.compile(json_schema=schema), text)


def test_a_constraint_that_compiles_for_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("moe_jax.serving.grammar._TRIAL_SECONDS", 1)
    schema = {"type": "object", "patternProperties": {f"^k{i}_": {} for i in range(2000)}}
    with pytest.raises(ValueError, match=r"^json_schema is too complex: .* more than 1 second"):
        COMPILER.compile(json_schema=schema)


def test_a_trial_is_remembered_unless_it_could_not_run(monkeypatch):
    COMPILER.compile(regex="tried")
    with monkeypatch.context() as patch:
        patch.setattr("moe_jax.serving.grammar_trial.__file__", "absent.py")
        COMPILER.compile(regex="tried")
        with pytest.raises(RuntimeError, match=r"status 2: .*absent\.py"):
            COMPILER.compile(regex="untried")
    assert accepts(COMPILER.compile(regex="untried"), "untried")


def test_a_mask_that_is_too_much_work_fails():
    matcher = COMPILER.compile(grammar='start: "xyz" a\na: ' + '"a"? ' * 3000)
    with pytest.raises(ValueError, match=r"^grammar cannot be enforced: .*max is 2500"):
        for token in b"xyz":
            matcher.consume(token)
        allowed(matcher)


def test_an_extra_key_cannot_stand_for_a_declared_one():
    schema = {"properties": {"a": {"type": "null"}}, "required": ["a"], "minProperties": 2}
    matcher = COMPILER.compile(json_schema=schema)
    assert accepts(matcher, r'{"a":null,"é\n":"\"\\"}')
    assert not any(accepts(matcher, f'{{"a":null,"{key}":1}}') for key in ("a", r"\u0061"))


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("json_schema", "{}", "must be a JSON object"),
        ("json_schema", {"const": float("nan")}, "is not JSON"),
        ("json_schema", {"const": "\ud800"}, "is not JSON"),
        ("json_schema", {"const": 2**53 + 1}, "past 2"),
        ("json_schema", {"type": "text"}, "Invalid type: text"),
        ("json_schema", {"properties": {"a": "string"}}, "a schema at #/properties/a"),
        ("json_schema", {"anyOf": {}}, "a list at #/anyOf"),
        ("json_schema", {"items": {"minlength": 1}}, "keyword 'minlength' at #/items"),
        ("json_schema", {"uniqueItems": True}, "keyword 'uniqueItems'"),
        ("json_schema", {"dependencies": {"a": ["b"]}}, "keyword 'dependencies'"),
        ("json_schema", {"x-guidance": {"lenient": True}}, "keyword 'x-guidance'"),
        ("json_schema", {"type": "string", "format": "colour"}, "Unknown format: colour"),
        ("json_schema", {"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ("json_schema", {"$ref": "other.json#/a"}, "no pointer to a part of it"),
        ("json_schema", {"$ref": "#/default", "default": {"not": {}}}, "no pointer"),
        ("json_schema", {"items": {"$id": "a.json", "$ref": "#"}}, r"below the \$id"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "unsatisfiable at #"),
        ("json_schema", {"type": "integer", "minimum": 0.1, "maximum": 0.9}, "Unsatisfiable"),
        ("json_schema", {"type": "integer", "minimum": -1e30, "maximum": -1e19}, "within"),
        ("json_schema", {"minimum": 2**53 + 1, "maximum": 2**53 + 1}, "up to 15 digits"),
        ("json_schema", {"minimum": "1"}, "a number at #/minimum"),
        ("json_schema", {"multipleOf": 0}, "a positive number at #/multipleOf"),
        ("json_schema", {"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}, "to combine"),
        ("json_schema", {"type": "integer", "const": 1e30}, "past 2"),
        ("json_schema", {"enum": [1.602176634e-19]}, "round it"),
        ("json_schema", {"minProperties": 2}, "minProperties at #"),
        ("json_schema", {"minProperties": 3, "required": ["a", "a"]}, "minProperties"),
        (
            "json_schema",
            {"minProperties": 2, "patternProperties": {"^a": {}}, "additionalProperties": False},
            "minProperties",
        ),
        ("json_schema", {"pattern": "a?" * 8200}, "a pattern of more than 16,384"),
        ("json_schema", chain(1500), "runs out of stack"),
        ("json_schema", {"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "unsatisfiable"),
        ("json_schema", {"title": "a" * 2**16}, "the limit is 65,536"),
        ("json_schema", nested(33), "nested more than 32 deep"),
        ("json_schema", {"properties": dict.fromkeys(range(501), True)}, "more than 500"),
        ("regex", 1, "must be a string"),
        ("regex", "(", "unclosed group"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "a\\", "backslash"),
        ("regex", "\ud800", "not valid Unicode"),
        ("regex", r"a[^\s\S]", "unsatisfiable"),
        ("regex", "", "only the empty text"),
        ("regex", "a" * (2**14 + 1), "the limit is 16,384"),
        ("grammar", "start: other", r"at 1\(8\): .*other"),
        ("grammar", 'start: %json {"type":"integer","minimum":-1e30,"maximum":-1e19}', "stack"),
        ("grammar", "start: A0" + "".join(f'\nA{i}: "a" A{i + 1}' for i in range(12000)), "stack"),
        ("grammar", "start: start", "unsatisfiable"),
        ("grammar", "start: a\na[max_tokens=3]: /a+/", "max_tokens"),
        ("grammar", "start: a\na[temperature=1]: /a+/", "temperature"),
        (
            "grammar",
            'start: %json {"not": {}, "x-guidance": {"lenient": true}, "type": "null"}',
            "not",
        ),
        ("grammar", " " * (2**18 + 1), "the limit is 262,144"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused(option, value, cause):
    with pytest.raises(ValueError, match=f"(?s)^{option} .*{cause}") as refusal:
        COMPILER.compile(**{option: value})
    assert len(str(refusal.value)) < 500


def test_only_one_constraint_can_be_given():
    with pytest.raises(ValueError, match=r"^json_schema and regex"):
        COMPILER.compile(json_schema={}, regex="a")


@pytest.mark.slow
def test_llguidance_is_imported_only_to_compile():
    code = "import sys, moe_jax.serving.grammar; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

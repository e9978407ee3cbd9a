"""Reading, forcing and replaying tool calls and reasoning."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from moe_jax.text import Reply, ReplyFormat, TextStream, ToolCall
from moe_jax.text.call_formats import FORMATS
from tests.text.families import (
    FAMILIES,
    OSLO,
    TOOLS,
    WEATHER,
    as_text,
    compiler_for,
    random_walk,
    spelled,
    tokenizer_for,
    tool,
)
from tests.text.helpers import END, assistant, tokenizer_of, user

BOTH = (ToolCall("weather", OSLO), ToolCall("now", "{}"))
every_family = pytest.mark.parametrize("name", FORMATS)


def format_of(name, tools=TOOLS, **variables):
    tokenizer = tokenizer_for(name)
    prompt = tokenizer.encode_chat([user("hi")], tools=tools, variables=variables)
    return ReplyFormat(tokenizer, prompt, tools)


def parsed(name, text, tools=TOOLS, **variables):
    return format_of(name, tools, **variables).parse(tokenizer_for(name).encode(text))


@every_family
def test_the_format_is_recognised_from_the_template(name):
    assert tokenizer_for(name).call_format is FORMATS[name]


@every_family
def test_a_reply_is_the_same_however_it_is_cut(name):
    text = f"\n<think>\nSo é…\n</think>\n\nI'll look.\n\n{FAMILIES[name].reply}\n{END}"
    tokens, rng = tokenizer_for(name).encode(text), random.Random(0)
    for count in (0, 3, 20, len(tokens)):
        parser, cuts = format_of(name).parser(), sorted(rng.sample(range(len(tokens)), count))
        pieces = [parser.push(tokens[a:b]) for a, b in itertools.pairwise([0, *cuts, None])]
        assert sum(pieces, Reply()) + parser.flush() == Reply("I'll look.", "So é…", BOTH)


def test_text_is_given_as_it_comes_and_a_call_as_it_closes():
    parser, encode = format_of("Qwen").parser(), tokenizer_for("Qwen").encode
    assert parser.push(encode("<think>a b")) == Reply(reasoning="a b")
    assert parser.push(encode("</think>c ")) == Reply("c")
    assert not parser.push(encode('<tool_call>{"name": "now"}'))
    assert parser.push(encode("</tool_call>")) == Reply(tool_calls=BOTH[1:])


@every_family
def test_a_reply_that_is_cut_off_loses_nothing(name):
    tokenizer, form = tokenizer_for(name), format_of(name)
    tokens = tokenizer.encode(FAMILIES[name].reply)
    for count in range(len(tokens)):
        reply, text = form.parse(tokens[:count]), spelled(tokenizer, tokens[:count])
        assert reply.tool_calls == BOTH[: len(reply.tool_calls)]
        if not reply.tool_calls:
            assert reply.content == text
        elif len(reply.tool_calls) == 1:
            assert text.rstrip().endswith(reply.content)
            assert ("now" in reply.content) == ("now" in text)


@every_family
def test_text_that_spells_markers_is_only_text(name):
    text = f"<think>a</think>{FAMILIES[name].reply}"
    assert format_of(name).parse(as_text(tokenizer_for(name), text)) == Reply(text)


@every_family
def test_a_call_of_an_unknown_tool_is_content(name):
    text = FAMILIES[name].reply.replace("now", "then")
    reply = parsed(name, text)
    assert reply.tool_calls == BOTH[:1]
    assert "then" in reply.content and text.endswith(reply.content)
    assert parsed(name, text, [tool("other")]) == Reply(text)


@pytest.mark.parametrize(
    "body",
    [
        "",
        '{"name": "weather", "arguments": {"city": }}',
        '{"name": "weather", "arguments": {"days": NaN}}',
        '{"name": "weather", "arguments": [1]}',
        '{"name": "weather", "parameters": {"days": 1}}',
        '{"name": "weather", "arguments": {}} and more',
        '{"name": "weather", "arguments": "{\\"city\\": \\"\\udfff\\"}"}',
        '{"name": "weather", "arguments": ' + "[" * 2000,
    ],
    ids=lambda body: body[:60],
)
def test_a_malformed_call_is_content_and_spoils_no_other(body):
    bad = f"<tool_call>{body}</tool_call>"
    assert parsed("Qwen", bad + FAMILIES["Qwen"].reply) == Reply(bad, "", BOTH)


def test_calls_after_a_malformed_one_in_the_same_section_are_kept():
    reply = parsed("Kimi K2", FAMILIES["Kimi K2"].reply.replace("3}", "}"))
    assert reply.tool_calls == BOTH[1:]
    assert '"days": }<|tool_call_end|>' in reply.content


def test_arguments_are_not_searched_for_calls():
    text = '<|tool_call|>[{"name": "weather", "arguments": {"a": {"name": "now", "arguments": {}}'
    assert parsed("Granite 3", text) == Reply(text)


def test_granite_may_start_its_reply_with_calls_in_plain_text():
    name, text = "Granite 3", FAMILIES["Granite 3"].reply.replace("<|tool_call|>", "<tool_call>")
    assert parsed(name, f"\n{text}{END}") == Reply(tool_calls=BOTH)
    for other in (f"Write {text}", f" {text[:40]}", text[:5], "<tools> a"):
        assert parsed(name, other) == Reply(other)
    single = format_of(name).grammar(parallel_tool_calls=False)
    matcher, tokens = compiler_for(name).compile(grammar=single), list(text.encode())
    assert bytes(tokens[: matcher.check_draft(tokens)]).decode().endswith(OSLO + "}")
    assert matcher.check_draft(list(f" {text}".encode())) == len(" <tool_call>")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments":{"days":1e999},"name":"weather"}', '{"days":1e999}'),
        ('{"name": "weather", "arguments": "{\\"days\\": 1}"}', '{"days": 1}'),
        ('{"name": "weather"}', "{}"),
    ],
)
def test_json_calls_keep_the_models_own_arguments(body, arguments):
    reply = parsed("Granite 3", f"<|tool_call|> [ {body} ]")
    assert reply == Reply(tool_calls=(ToolCall("weather", arguments),))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, ' "a"\n\n', ' "a"\n\n'),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "pattern": "^[0-9]+$"}, "123", "123"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"type": ["string", "null"], "enum": ["null", "x"]}, "null", "null"),
        ({"type": ["string", "null"], "enum": [None, "x"]}, "null", None),
        ({"enum": ["1", 2, True]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "true", True),
        ({"type": "array"}, '["</parameter>", 1]', ["</parameter>", 1]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/y"}, "1", "1"),
        ({"$ref": "#/properties/x", "not": 3}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "1 2", "1 2"),
    ],
)
@pytest.mark.parametrize("name", ["GLM-4.5", "Qwen3-Coder", "MiniMax-M2"])
def test_values_without_quotes_are_typed_by_the_schema(name, schema, text, value):
    tools = [tool("weather", x=schema, y={"type": "string"})]
    reply = parsed(name, FAMILIES[name].reply.replace("city", "x").replace("Oslo", text), tools)
    assert reply.tool_calls[0].arguments == json.dumps({"x": value, "days": 3})


@pytest.mark.parametrize(
    ("thinking", "text", "reply"),
    [
        (None, " a\n", Reply(" a\n")),
        (None, "a<think>b</think>", Reply("a<think>b</think>")),
        (None, "<think>cut ", Reply(reasoning="cut")),
        (None, "<think>\n\n</think>\n\na", Reply("a")),
        (True, "so\n</think>\n\na\n", Reply("a\n", "so")),
        (True, "<think>so</think>a</think>", Reply("a</think>", "so")),
        (True, "use <tool_call>?</think>a", Reply("a", "use <tool_call>?")),
        (False, "\na", Reply("a")),
    ],
)
def test_reasoning_may_be_opened_by_the_prompt(thinking, text, reply):
    assert parsed("Qwen", text, thinking=thinking) == reply


def test_without_tools_a_call_is_its_text():
    assert parsed("Qwen", FAMILIES["Qwen"].reply, None) == Reply(FAMILIES["Qwen"].reply)


@pytest.mark.parametrize(
    ("stop", "reply"),
    [
        ("STOP", Reply("b ", "a S")),
        ("S</think>b", Reply("", "a")),
        ("</think>", Reply("", "a S")),
        ("/think", Reply("", "a S<")),
        ("PS", Reply("b STOP", "a S")),
    ],
)
def test_a_reply_ends_where_the_engines_text_does(stop, reply):
    tokenizer, parser = tokenizer_for("Qwen"), format_of("Qwen").parser()
    tokens, stream = tokenizer.encode("<think>a S</think>b STOP"), TextStream(tokenizer, [stop])
    texts = [stream.push(token) for token in tokens]
    texts[-1] += stream.flush()
    assert format_of("Qwen").parse(tokens, "".join(texts)) == reply
    pieces = [parser.push([token], text) for token, text in zip(tokens, texts, strict=True)]
    assert sum(pieces, Reply()) + parser.flush() == reply


TRIP = {
    "type": "object",
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": {"type": "string"}, "next": {"$ref": "#/$defs/stop"}},
            "required": ["at"],
            "additionalProperties": False,
        },
        "mode": {"enum": ["bus", "bus 2", "1", 'é"<'], "description": "How."},
    },
    "properties": {
        "route": {"$ref": "#/$defs/stop"},
        "mode": {"$ref": "#/$defs/mode"},
        "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 5}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "seats": {"anyOf": [{"type": "integer", "minimum": 10}, {"type": "string"}]},
        "same": {"$ref": "#/properties/code"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["mode", "note", "seats", "extra"],
    "additionalProperties": {"type": "null"},
}
OFFERED = [*TOOLS, {"name": "weather_trip", "parameters": TRIP}]
SCHEMAS = {
    "weather": WEATHER["function"]["parameters"],
    "now": {"const": {}},
    "weather_trip": TRIP,
}


def sampled(name, thinking, count, *arguments, **options):
    form, rng = format_of(name, OFFERED, thinking=thinking), random.Random(0)
    matcher = compiler_for(name).compile(grammar=form.grammar(*arguments, **options))
    return [form.parse(random_walk(matcher.copy(), tokenizer_for(name), rng)) for _ in range(count)]


@every_family
@pytest.mark.parametrize("thinking", [None, True, False])
def test_a_forced_call_parses_and_fits_its_schema(name, thinking):
    replies = sampled(name, thinking, 12, "required")
    for reply in replies:
        assert reply.tool_calls and not reply.content
        for call in reply.tool_calls:
            jsonschema.Draft202012Validator(SCHEMAS[call.name]).validate(json.loads(call.arguments))
    assert any(reply.reasoning for reply in replies) == (thinking is not False)


@every_family
def test_a_named_tool_is_called_once_or_in_parallel(name):
    choice = {"type": "function", "function": {"name": "now"}}
    single = sampled(name, False, 8, choice, parallel_tool_calls=False)
    several = sampled(name, False, 12, {"name": "now"})
    assert {len(reply.tool_calls) for reply in single} == {1}
    assert max(len(reply.tool_calls) for reply in several) > 1
    for call in (call for reply in (*single, *several) for call in reply.tool_calls):
        assert (call.name, json.loads(call.arguments)) == ("now", {})


@every_family
def test_the_grammar_allows_the_familys_own_spelling(name):
    text = FAMILIES[name].reply + END
    tokens = tokenizer_for(name).encode(f"<think>\nso\n</think>\n\n{text}")
    for choice in ("required", "auto"):
        matcher = compiler_for(name).compile(grammar=format_of(name).grammar(choice))
        assert matcher.check_draft(tokens) == len(tokens)


@every_family
def test_a_call_with_any_arguments_still_parses(name):
    for reply in sampled(name, False, 3, {"name": "weather"}, any_arguments={"weather"}):
        assert reply.tool_calls and not reply.content
        assert all(isinstance(json.loads(call.arguments), dict) for call in reply.tool_calls)
    text = FAMILIES[name].reply.replace("city", "my_town")
    tokens = tokenizer_for(name).encode(text + END)
    grammar = format_of(name).grammar("required", any_arguments={"weather"})
    assert compiler_for(name).compile(grammar=grammar).check_draft(tokens) == len(tokens)


@pytest.mark.parametrize(
    "root",
    [
        {"$ref": "#/$defs/n"},
        {"type": "object", "$ref": "#/$defs/n"},
        {"allOf": [{"$ref": "#/$defs/n"}]},
    ],
)
def test_a_tool_may_refer_to_its_root_from_behind_a_reference(root):
    node = {"type": "object", "properties": {"k": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
    tools = [{"name": "f", "parameters": root | {"$defs": {"n": node}}}]
    matcher = compiler_for("Qwen").compile(grammar=format_of("Qwen", tools).grammar("required"))
    for arguments, is_valid in [('{"k":{"k":null}}', True), ('{"k":{"k":1}}', False), ("1", False)]:
        tokens = tokenizer_for("Qwen").encode(
            f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
        )
        assert (matcher.check_draft(tokens) == len(tokens)) == is_valid


def test_an_error_cites_no_place_in_a_generated_grammar():
    tools = [tool("f", ["a"], a={"type": "string", "minLength": 2, "maxLength": 1, "pattern": "a"})]
    with pytest.raises(ValueError, match=r"minLength \(2\) is greater") as refusal:
        compiler_for("GLM-4.5").compile(grammar=format_of("GLM-4.5", tools).grammar("required"))
    assert not re.search(r"\d\(\d|\$defs", str(refusal.value))


@pytest.mark.parametrize("thinking", [None, True, False])
def test_a_json_answer_follows_the_reasoning(thinking):
    for reply in sampled("Qwen", thinking, 8, "none", json_schema=TRIP):
        jsonschema.Draft202012Validator(TRIP).validate(json.loads(reply.content))
        assert not reply.tool_calls


def test_auto_allows_an_answer_or_one_call():
    replies = sampled("Qwen", False, 16, parallel_tool_calls=False, json_schema={"const": [1]})
    shapes = {("".join(reply.content.split()), len(reply.tool_calls)) for reply in replies}
    assert shapes == {("[1]", 0), ("", 1)}


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        ([{"description": "a"}], "auto", r'tools\[0\] needs a "name"'),
        ([tool("a b")], "auto", r'tools\[0\] needs a "name"'),
        ([WEATHER, WEATHER], "auto", "tools has two functions named 'weather'"),
        ([{"name": "a", "parameters": {"type": "array"}}], "auto", r"tools\[0\] .* \"object\""),
        ([tool("a", x={"not": {}})], "required", "tools: the schema of 'a' .* keyword 'not'"),
        ([{"name": "a", "parameters": {"anyOf": [{}]}}], "required", "tools: .*'anyOf' at its top"),
        ([tool("a", **{"<": {}})], "required", "tools: .* cannot spell"),
        ([tool(f"a{i}", x={"const": "a" * 60000}) for i in range(5)], "required", "tools: .* past"),
        (TOOLS, {"name": "other"}, "tool_choice names 'other'"),
        (TOOLS, "any", "tool_choice must be"),
        (None, "required", "tool_choice .* no tools"),
    ],
)
def test_bad_tools_are_refused(tools, choice, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        ReplyFormat(tokenizer_for("GLM-4.5"), [], tools).grammar(choice)


@pytest.mark.parametrize("template", ["{{ tools }}", '<tool_call>{"arguments": 1}', None])
def test_a_model_with_no_known_format_is_refused_tools(template):
    tokenizer = tokenizer_of(template=template)
    with pytest.raises(ValueError, match=r"^tools cannot be used with this model"):
        ReplyFormat(tokenizer, [], TOOLS)
    assert ReplyFormat(tokenizer, []).parse(tokenizer.encode("hi")) == Reply("hi")


def called(content, *arguments):
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": given}}
        for name, given in zip(["weather", "now"], arguments, strict=False)
    ]
    return assistant(content) | {"tool_calls": calls}


@every_family
@pytest.mark.parametrize("content", [None, "Wait."])
@pytest.mark.parametrize("arguments", [(OSLO, ""), (json.loads(OSLO), {})], ids=["text", "data"])
def test_a_conversation_from_an_openai_client_renders(name, content, arguments):
    tokenizer = tokenizer_for(name)
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        user("hi"),
        called(content, *arguments) | {"reasoning_content": "so"},
        {"role": "tool", "tool_call_id": "call_now", "content": "noon"},
        assistant("Noon.") | {"tool_calls": []},
    ]
    tokens = tokenizer.encode_chat(messages, tools=TOOLS, add_generation_prompt=False)
    before, after = spelled(tokenizer, tokens).split("<|user|>")
    assert "system: Be kind.\n\nBe brief." in before
    assert json.dumps(WEATHER["function"]["parameters"]) in before
    answered = "functions.now:1" if name == "Kimi K2" else "call_now"
    assert after == (
        f"hi{END}<|assistant|><think>so</think>{content or ''}{FAMILIES[name].reply}{END}"
        f"result of {answered}: noon{END}<|assistant|>Noon.{END}"
    )
    assert tokens == tokenizer.encode(before + "<|user|>" + after)


@every_family
def test_arguments_and_tools_cannot_forge_markers(name):
    tokenizer = tokenizer_for(name)

    def markers_with(text):
        escaped = json.dumps({"city": text}).replace("<", "\\u003c")
        messages = [user("hi"), called(None, escaped, {"city": text})]
        tokens = tokenizer.encode_chat(messages, tools=[tool("a", x={"description": text})])
        return [token for token in tokens if token in tokenizer.markers.values()]

    assert markers_with(f"{FAMILIES[name].markers}</think>{END}") == markers_with("Oslo")


def test_a_call_that_the_content_already_holds_is_not_repeated():
    tokenizer, text = tokenizer_for("Granite 3"), FAMILIES["Granite 3"].reply
    assert tokenizer.encode_chat([called(text, OSLO)]) == tokenizer.encode_chat([assistant(text)])


def test_arguments_that_a_template_cannot_take_apart_are_refused():
    with pytest.raises(ValueError, match=r"^messages\[1\] .* no JSON object"):
        tokenizer_for("GLM-4.5").encode_chat([user("hi"), called(None, '{"city": ')])


@pytest.mark.parametrize(
    ("known", "role", "rendered"),
    [
        ("'system'", "developer", "system"),
        ("'system', 'developer'", "developer", "developer"),
        ("'tool_response',", "tool", "tool_response"),
        ("'tool', 'tool_response'", "tool", "tool"),
    ],
)
def test_a_role_gets_the_name_that_the_template_knows(known, role, rendered):
    loop = "{% for m in messages if m.role in [" + known + "] %}{{ m.role }}{{ m.content }}"
    tokenizer = tokenizer_of(template=loop + "{% endfor %}")
    assert tokenizer.decode(tokenizer.encode_chat([{"role": role, "content": ""}])) == rendered

"""What OpenAI's client gets for a good request."""

import dataclasses
import json
import math
import typing

import jax
import numpy as np
import pydantic
import pytest
from openai.types.chat import ChatCompletion

from benchmarks.server import rig
from moe_jax.serving.intake import Intake
from moe_jax.serving.options import checked_options
from moe_jax.serving.results import TokenLogprobs
from moe_jax.text.encoder import TextEncoder
from tests.models.helpers import forward
from tests.server.calls import (
    CALL,
    CITY,
    LEAST,
    NAME,
    NOW,
    WEATHER,
    both_ways,
    chat,
    complete,
    with_schema,
)
from tests.server.helpers import CHAT, COMPLETIONS, HELLO, refusal, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on completions.


@both_ways
def test_a_chat_gets_the_engines_completions(server, engine, new_engine, ask):
    options = {"max_tokens": 9, "seed": 3, "n": 2, "top_p": 0.9, "frequency_penalty": 1}
    reply = ask(
        server, **options, logprobs=True, top_logprobs=2, stream_options={"include_usage": True}
    )
    prompt = engine.encode_chat(HELLO)
    wanted = new_engine().generate([prompt], **options, temperature=1, logprobs=2)
    assert [c.message.content for c in reply.choices] == [c.text for c in wanted]
    for choice, completion in zip(reply.choices, wanted, strict=True):
        assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
        entries = choice.logprobs.content
        found = [[e.logprob, *(top.logprob for top in e.top_logprobs)] for e in entries]
        scores = [[s.logprob, *dict(s.top).values()] for s in completion.logprobs]
        np.testing.assert_allclose(found, scores, rtol=1e-6)
        assert (
            bytes(b for e in entries for b in e.bytes).decode(errors="replace") == completion.text
        )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 18)


def test_a_response_fits_the_clients_types_and_counts_cached_tokens(server):
    body = {"messages": [{"role": "user", "content": "x" * 20}], "max_completion_tokens": 2}
    _, again = (
        ChatCompletion.model_validate(server.http.post(CHAT, json=body).json()) for _ in "12"
    )
    assert (
        again.usage.prompt_tokens_details.cached_tokens == (again.usage.prompt_tokens - 1) // 8 * 8
    )
    [card] = server.client.models.list()
    assert (card.id, card.max_model_len) == (NAME, 512)
    assert server.client.models.retrieve(NAME) == card


def test_a_stream_ends_with_usage_only_if_asked(server):
    body = LEAST[COMPLETIONS] | {"stream": True}
    plain = server.http.post(COMPLETIONS, json=body)
    assert plain.headers["content-type"].startswith("text/event-stream")
    assert plain.text.endswith("\n\ndata: [DONE]\n\n")
    assert "usage" not in plain.text
    counted = server.http.post(COMPLETIONS, json=body | {"stream_options": {"include_usage": True}})
    first, last = rig.events(counted)
    assert (first["usage"], last["choices"], last["usage"]["total_tokens"]) == (None, [], 2)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_every_position_and_one_more_cached_or_not(server, model, stream):
    prompts = [[*range(5, 25)], [*range(5, 22), 1, 0, 9]]
    logits = jax.nn.log_softmax(forward(model, np.array(prompts)))
    for _ in range(2):
        reply = complete(
            server, prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, stream=stream
        )
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        assert sorted(choice.index for choice in choices) == [0, 1]
        for choice in choices:
            scores, prompt, rows = choice.logprobs, prompts[choice.index], logits[choice.index]
            assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
            assert len(scores.tokens) == len(scores.text_offset) == 21
            wanted = [*np.asarray(rows)[range(19), prompt[1:]], np.max(rows[-1])]
            np.testing.assert_allclose(scores.token_logprobs[1:], wanted, atol=1e-4)
            best = [max(top.values()) for top in scores.top_logprobs[1:]]
            np.testing.assert_allclose(best, np.max(np.asarray(rows), -1), atol=1e-4)


def test_echo_without_new_tokens_lays_out_the_prompt(server):
    reply = complete(server, "a\u00e9<|end|>b", echo=True, logprobs=0, max_tokens=0)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason) == ("a\u00e9<|end|>b", "length")
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "<|end|>", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 9]
    assert choice.logprobs.top_logprobs[-1] == {"b": choice.logprobs.token_logprobs[-1]}
    assert reply.usage.completion_tokens == 0


def test_a_prompt_that_fills_the_context_can_be_scored(server, engine, model, monkeypatch):
    monkeypatch.setattr(
        engine._encoder, "config", dataclasses.replace(model.config, max_length=512)
    )
    prompt = [5, 6, 7, 8] * 128
    [choice] = complete(server, prompt, echo=True, logprobs=0, max_tokens=0).choices
    assert len(choice.logprobs.token_logprobs) == 512
    assert all(logprob < 0 for logprob in choice.logprobs.token_logprobs[1:])
    with pytest.raises(ValueError, match="exceeds the model's context"):
        engine.add([*prompt, 5], max_tokens=1, prompt_logprobs=0)


def test_a_split_character_is_streamed_whole(server, steps):
    fields = {"logprobs": 0, "stream": True, "extra_body": {"regex": "\u732b!"}}
    choices = []
    with complete(server, "ab", **fields) as stream:
        for _ in range(4):
            steps.release()
            choices += next(stream).choices
    assert [choice.text for choice in choices] == ["", "", "\u732b", "!"]
    assert [choice.logprobs.text_offset for choice in choices] == [[2], [2], [2], [3]]


def test_each_prompt_of_a_list_gets_n_choices(server):
    reply = complete(server, ["one", "three"], n=2, seed=-1, echo=True, extra_body={"top_k": -1})
    alone = [complete(server, p, n=2, seed=-1).choices for p in ("one", "three")]
    wanted = [p + c.text for p, pair in zip(("one", "three"), alone, strict=True) for c in pair]
    assert [(c.index, c.text) for c in reply.choices] == [*enumerate(wanted)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 4 * 16)


def test_an_impossible_token_is_valid_json(server, engine, monkeypatch):
    step, score = engine.step, TokenLogprobs(5, -math.inf, ((6, -math.inf),))
    monkeypatch.setattr(
        engine, "step", lambda: [dataclasses.replace(u, logprobs=score) for u in step()]
    )
    assert complete(server, "a", max_tokens=1, logprobs=1).choices[0].logprobs.token_logprobs == [
        -9999
    ]
    [entry] = chat(server, max_tokens=1, logprobs=True).choices[0].logprobs.content
    assert entry.logprob == entry.top_logprobs[0].logprob == -9999


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        ({}, {"temperature": 1, "top_k": None, "max_tokens": 16}),
        ({"do_sample": False, "max_new_tokens": 999}, {"temperature": 0, "max_tokens": 511}),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0.6, "top_k": 50}),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9, "top_k": None}),
        ({"min_new_tokens": 20}, {"min_tokens": 20, "max_tokens": 20}),
    ],
)
def test_defaults_are_the_checkpoints_or_else_openais(new_engine, model, asked, wanted):
    files = {**model.config.files, "generation_config.json": json.dumps(asked).encode()}
    engine, seen = new_engine(), {}
    add = engine.add
    engine.add = lambda prompt, **options: seen.update(options) or add(prompt, max_tokens=1)
    with serving(engine, dataclasses.replace(model.config, files=files)) as server:
        complete(server, "a")
    assert wanted.items() <= checked_options(seen).items()


@both_ways
def test_reasoning_and_calls_have_their_own_fields(server, script, ask):
    script(f"<think>hm</think>Well.{CALL}\n{CALL}")
    [choice] = ask(server, tools=[WEATHER]).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("hm", "Well.")
    assert choice.finish_reason == "tool_calls"
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
    assert calls == [("weather", {"city": "Oslo"})] * 2
    assert len({call.id for call in message.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "cold"}
    replayed = chat(server, [*HELLO, message.model_dump(), result], tools=[WEATHER], max_tokens=1)
    assert replayed.usage.prompt_tokens > 120


@pytest.mark.parametrize(
    "fields",
    [
        {
            "tools": [NOW, WEATHER],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
        },
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
        {
            "tools": [NOW, WEATHER],
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [WEATHER]},
            },
            "parallel_tool_calls": False,
        },
        {"tools": [WEATHER], "parallel_tool_calls": False},
    ],
)
def test_a_constrained_call_parses_even_from_random_weights(server, engine, fields):
    [think], [opener] = engine.encode("<think>"), engine.encode("<tool_call>")
    bias = {think: -100} | ({} if "tool_choice" in fields else {opener: 100})
    [choice] = chat(server, **fields, logit_bias=bias, seed=0).choices
    [call] = choice.message.tool_calls
    assert (choice.message.content, call.function.name) == (None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")


def test_tool_choice_none_looks_for_no_call(server, script):
    script(CALL)
    [choice] = chat(server, tools=[WEATHER], tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls) == (CALL, None)


def test_the_clients_parse_gets_its_type_after_the_reasoning(server, engine):
    class Place(pydantic.BaseModel):
        city: typing.Literal["Oslo", "Rome"]

    reply = server.client.chat.completions.parse(
        model=NAME,
        messages=HELLO,
        response_format=Place,
        logit_bias={engine.encode("</think>")[0]: 100},
        extra_body={"chat_template_kwargs": {"thinking": True}},
    )
    assert isinstance(reply.choices[0].message.parsed, Place)


@both_ways
def test_a_chat_stops_where_the_engine_does(server, engine, script, ask):
    script("a-b-c-d")
    assert ask(server, stop="-", extra_body={"min_tokens": 2}).choices[0].message.content == "a-b"
    [choice] = ask(server, extra_body={"stop_token_ids": engine.encode("c")}).choices
    assert (choice.message.content, choice.finish_reason) == ("a-b-c", "stop")


@both_ways
@pytest.mark.parametrize(
    ("said", "stop", "content"),
    [
        (f"ab{CALL}", "<tool_call>", "ab"),
        ("ab</think>cd", "</think>", "ab"),
        ("ab</think>cd", "think", "ab</"),
        ("ab</think>cd", "b</think>c", "a"),
    ],
)
def test_a_stop_string_may_overlap_a_marker(server, script, ask, said, stop, content):
    script(said)
    [choice] = ask(server, stop=stop, tools=[WEATHER]).choices
    assert (choice.message.content, choice.finish_reason) == (content, "stop")
    assert not choice.message.tool_calls


@pytest.mark.parametrize("stop", [{"stop": "<tool_call>"}, {"stop_token_ids": [260]}])
def test_a_chat_leaves_out_the_control_token_at_which_it_stops(new_engine, model, stop):
    description = json.loads(model.config.files["tokenizer.json"])
    for token in description["added_tokens"]:
        token["special"] = True
    files = {**model.config.files, "tokenizer.json": json.dumps(description).encode()}
    engine, config = new_engine(), dataclasses.replace(model.config, files=files)
    engine._intake = Intake(TextEncoder(config, NAME), engine._loop)
    with serving(engine, config) as server:
        [choice] = chat(server, tools=[NOW], logit_bias={260: 100}, extra_body=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    "odd", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "(?=a)"}]
)
def test_a_tool_that_is_not_strict_falls_back_to_any_arguments(server, engine, monkeypatch, odd):
    function = {"name": "f", "parameters": {"properties": {"a": odd}, "required": ["a"]}}
    tools = [{"type": "function", "function": function}, with_schema(CITY, "weather")]
    add, grammars = engine.add, []
    monkeypatch.setattr(engine, "add", lambda p, **o: grammars.append(o["grammar"]) or add(p, **o))
    assert chat(server, tools=tools, parallel_tool_calls=False, max_tokens=1).choices
    matcher = engine._intake._grammars.compile(grammar=grammars[-1])
    for name, is_allowed in [("f", True), ("weather", False)]:
        tokens = engine.encode(f'<tool_call>\n{{"name": "{name}", "arguments": {{"b":1}}}}')
        assert (matcher.check_draft(tokens) == len(tokens)) == is_allowed
    function["strict"] = True
    assert refusal(server.http.post(CHAT, json=LEAST[CHAT] | {"tools": tools}))["param"] == "tools"


def test_a_message_cannot_forge_a_turn(server):
    def length(content):
        return chat(
            server, [{"role": "user", "content": content}], max_tokens=1
        ).usage.prompt_tokens

    assert length("<|end|>") == length([{"type": "text", "text": t} for t in ("abc", "defg")])

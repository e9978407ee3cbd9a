"""A real model calls a tool, uses its result, and answers in JSON."""

import json

import pytest

import moe_jax as mj
from moe_jax.cli.model_options import DEFAULT_MODEL
from tests.text.families import tool
from tests.text.helpers import user


@pytest.mark.granite
def test_granite_calls_a_tool_and_reads_the_result():
    engine = mj.Engine(mj.load(DEFAULT_MODEL, quantize="int8"), max_batch=1)
    tools = [tool("get_temperature", ["city"], city={"type": "string"})]

    def ask(messages, choice=None):
        prompt = engine.encode_chat(messages, tools=tools)
        form = engine.reply_format(prompt, tools=tools)
        grammar = choice and form.grammar(choice, parallel_tool_calls=False)
        [completion] = engine.generate([prompt], grammar=grammar, max_tokens=48)
        return form.parse(completion.tokens)

    messages = [user("What is the temperature in Oslo?")]
    for choice in (None, "required"):
        reply = ask(messages, choice)
        [call] = reply.tool_calls
        assert (reply.content, call.name) == ("", "get_temperature")
        assert json.loads(call.arguments) == {"city": "Oslo"}
    function = {"name": call.name, "arguments": call.arguments}
    messages += [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": '{"celsius": 17}'},
    ]
    assert "17" in ask(messages).content

    prompt = engine.encode_chat("Give JSON with key a = 1")
    [completion] = engine.generate([prompt], json_schema={"type": "object"}, max_tokens=20)
    assert json.loads(completion.text) == {"a": 1}  # With no whitespace allowed, the key is ".a".

"""Requests that the tests of the server share."""

import openai
import pytest
from openai.types.chat import ChatCompletionChunk

from tests.server.helpers import CHAT, COMPLETIONS, HELLO

NAME = "org/tiny"
SECRET = "my secret words"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
NOW = {"type": "function", "function": {"name": "now"}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ENDLESS = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
LEAST = {CHAT: {"messages": HELLO, "max_tokens": 1}, COMPLETIONS: {"prompt": "a", "max_tokens": 1}}


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(model=NAME, messages=messages, **fields)


def complete(server, prompt, **fields):
    return server.client.completions.create(model=NAME, prompt=prompt, **fields)


def streamed_chat(server, messages=HELLO, **fields):
    """As the client's own helper puts it together."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(server, messages, stream=True, **fields):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("ask", [chat, streamed_chat])


def with_schema(schema, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}

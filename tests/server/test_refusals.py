"""A bad or foreign request gets OpenAI's error, with its field."""

import json

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from moe_jax.server import limits
from moe_jax.serving.options import OPTIONS
from tests.server.calls import (
    CITY,
    LEAST,
    NAME,
    NOW,
    WEATHER,
    chat,
    complete,
    streamed_chat,
    with_schema,
)
from tests.server.helpers import CHAT, COMPLETIONS, HELLO, refusal, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on completions.


IGNORED = {
    "user": "u",
    "safety_identifier": "u",
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "auto",
    "prediction": {"type": "content", "content": "a"},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_every_field_is_read_or_refused_unless_it_is_harmless(server, path):
    params = chat_create_params if path == CHAT else completion_create_params
    names = {*params.CompletionCreateParamsStreaming.__annotations__, *OPTIONS, "frobnicate"}
    least = LEAST[path] | {"seed": 0}
    for name in names - IGNORED.keys():
        error = refusal(server.http.post(path, json=least | {name: [[[]]]}))
        assert error["param"].partition("[")[0] == name
        assert error["message"].startswith(name)
    idle = dict.fromkeys(names) | least | {n: IGNORED[n] for n in names & IGNORED.keys()}
    idle |= {"modalities": ["text"]} if path == CHAT else {"suffix": "", "best_of": 1}
    plain, padded = (server.http.post(path, json=body).json() for body in (least, idle))
    assert plain["choices"] == padded["choices"]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": HELLO * 4097}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 600}]}, "messages"),
        (CHAT, {"max_completion_tokens": 2}, "max_completion_tokens"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"top_logprobs": 1}, "top_logprobs"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [NOW], "tool_choice": WEATHER}, "tool_choice"),
        (CHAT, {"tools": [NOW, NOW]}, "tools"),
        (CHAT, {"tools": [with_schema({"not": {}})]}, "tools"),
        (CHAT, {"tools": [NOW], "regex": "a"}, "regex"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
        (CHAT, schema_format({"enum": ["a" * 2**16]}), "response_format"),
        (CHAT, schema_format({"type": "string", "pattern": "("}), "response_format"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (COMPLETIONS, schema_format({"type": "wrong"}), "response_format"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], []]}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [264]]}, "prompt"),
        (COMPLETIONS, {"prompt": [2**70]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", [1]]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 261}, "prompt"),
        (COMPLETIONS, {"max_tokens": 512}, "prompt"),
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"top_p": 0, "top_k": "x"}, "top_k"),
        (COMPLETIONS, {"seed": -(2**70)}, "seed"),
        (COMPLETIONS, {"max_tokens": 0, "min_tokens": 1}, "min_tokens"),
        (COMPLETIONS, {"prompt": [5] * 513, "max_tokens": 0}, "prompt"),
        (COMPLETIONS, {"prompt": [5] * 400, "n": 128, "echo": True, "logprobs": 20}, "echo"),
        (CHAT, {"n": 128, "max_tokens": None, "logprobs": True, "top_logprobs": 20}, "max_tokens"),
        # These fail only once they run.
        (COMPLETIONS, {"min_tokens": 1, "stop_token_ids": [*range(264)]}, "min_tokens"),
        (CHAT, {"regex": "x(" + "a?b?" * 3000 + ")c", "max_tokens": 9}, "regex"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"stop": "a" * 257}, "stop"),
        (COMPLETIONS, {"logit_bias": {"264": 1}}, "logit_bias"),
        (COMPLETIONS, {"top_p": False}, "top_p"),
        (COMPLETIONS, {"regex": "(", "stream": True}, "regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field(server, path, fields, param):
    error = refusal(server.http.post(path, json=LEAST[path] | fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert error["message"].startswith(param)


def test_a_bad_n_is_told_the_servers_limit(server):
    def message(n):
        return refusal(server.http.post(COMPLETIONS, json=LEAST[COMPLETIONS] | {"n": n}))["message"]

    assert "128" in message(2000) and "1024" not in message(1.0)


def test_ordinary_responses_are_under_the_limit():
    limits.check_response("max_tokens", 128 * 4096, top=0)
    limits.check_response("max_tokens", 8 * 4096, top=20)
    limits.check_response("echo", 128 * 4096, top=1)  # The harness's.


def test_a_constraint_that_fails_late_names_the_requests_own_field(server, monkeypatch):
    def fail(self):
        raise ValueError("grammar cannot be enforced: it is too complex")

    monkeypatch.setattr("moe_jax.serving.editor.LogitEditor.is_finished", fail)
    with pytest.raises(openai.BadRequestError, match="response_format cannot be enforced"):
        chat(server, **schema_format(CITY))
    with pytest.raises(openai.APIError) as raised:
        streamed_chat(server, tools=[WEATHER], tool_choice="required")
    assert (raised.value.param, raised.value.type) == ("tools", "invalid_request_error")


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"prompt":"\\ud800"}', b"[" * 9999], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    response = server.http.post(
        COMPLETIONS, content=body, headers={"content-type": "application/json"}
    )
    assert "JSON" in refusal(response)["message"]


def test_unknown_paths_methods_and_models_have_the_same_shape(server):
    assert CHAT in refusal(server.http.post("/chat/completions"), 404)["message"]
    assert "POST" in refusal(server.http.get(CHAT), 405)["message"]
    with pytest.raises(openai.NotFoundError, match=NAME) as raised:
        server.client.completions.create(model="gpt", prompt="a")
    assert (raised.value.param, raised.value.code) == ("model", "model_not_found")


def test_a_web_page_cannot_run_a_request(server, engine):
    before, body = engine.stats(), json.dumps(LEAST[COMPLETIONS])
    origin = {"origin": "http://site.example"}
    for kind in ["text/plain", "text/plain; application/json", "multipart/form-data", None]:
        headers = origin | ({"content-type": kind} if kind else {})
        refusal(server.http.post(COMPLETIONS, content=body, headers=headers), 415)
    asking = server.http.options(CHAT, headers=origin | {"access-control-request-method": "POST"})
    assert asking.status_code == 405
    assert not any(name.startswith("access-control") for name in asking.headers)
    for host in ["site.example:8000", "localhost.site.example", "127.0.0.1.site.example", "[x"]:
        refusal(server.http.post(COMPLETIONS, json=LEAST[COMPLETIONS], headers={"host": host}), 403)
    assert engine.stats() == before
    for host in ["LOCALHOST", "localhost:1", "[::1]:8000"]:
        assert server.http.get("/health", headers={"host": host}).json() == {"status": "ok"}


def test_a_key_guards_all_but_health(new_engine, model):
    with serving(new_engine(), model.config, api_key="key", hosts=frozenset({"proxy"})) as server:
        for path in [CHAT, "/v1/models", "/metrics", "/other"]:
            for value in [b"", b"Bearer", b"Bearer ke", b"Basic key", b"Bearer \xe9"]:
                response = server.http.get(path, headers={"authorization": value})
                assert refusal(response, 401)["code"] == "invalid_api_key"
        assert server.http.get("/health", headers={"host": "proxy:443"}).status_code == 200
        assert server.client.models.retrieve(NAME).id == NAME


def test_a_large_body_is_refused_before_its_end(server):
    with server.open(None, content_length=2**22 + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with server.open(None, transfer_encoding="chunked") as connection:
        connection.sendall(b"%x\r\n" % (2**22 + 1) + b" " * (2**22 + 1))
        assert connection.recv(12) == b"HTTP/1.1 413"
    with pytest.raises(openai.APIStatusError, match="larger than 4,194,304 bytes"):
        complete(server, "a" * 2**23)


def test_a_body_that_never_comes_is_given_up(server, monkeypatch):
    monkeypatch.setattr("moe_jax.server.guard.CLIENT_TIMEOUT_SECONDS", 0)
    with server.open(None, content_length=10) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"

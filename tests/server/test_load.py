"""Full queues, slow or absent clients and failures cost no one else."""

import contextlib
import gc
import logging
import threading
import tracemalloc

import openai
import pytest

from benchmarks.server import rig
from moe_jax.serving.grammar import GrammarCompiler
from tests.server.calls import (
    ENDLESS,
    LEAST,
    NOW,
    SECRET,
    chat,
    complete,
)
from tests.server.helpers import CHAT, COMPLETIONS, HELLO, refusal, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on completions.


def test_a_refused_body_is_freed_without_the_garbage_collector(server):
    gc.disable()
    tracemalloc.start()
    try:
        for fields in [{"n": 0}, {"temperature": -1}, {}]:
            with server.open({"prompt": "a" * 2**20} | fields) as connection:
                assert connection.recv(12) == b"HTTP/1.1 400"
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 2**20)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_body_under_way_holds_a_place(new_engine, model):
    with serving(new_engine(), model.config, max_queue=1) as server:
        with contextlib.ExitStack() as stack:
            for _ in range(5):
                stack.enter_context(server.open(None, content_length=10))
            wait_until(lambda: server.stepper.places_taken == 5)
            refusal(server.http.post(COMPLETIONS, json=LEAST[COMPLETIONS]), 429)
        wait_until(lambda: not server.stepper.places_taken)


def test_slow_constraints_delay_no_plain_request_and_end_with_their_clients(server, monkeypatch):
    compile, started, may_end = GrammarCompiler.compile, [], threading.Event()

    def slowly(compiler, **given):
        started.append(given)
        may_end.wait(60)
        return compile(compiler, **given)

    monkeypatch.setattr(GrammarCompiler, "compile", slowly)
    try:
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(server.open({"prompt": "a", "regex": "a"}))
                forced = {"messages": HELLO, "tools": [NOW], "tool_choice": "required"}
                stack.enter_context(server.open(forced, CHAT))
            wait_until(lambda: len(started) == 2 and server.stepper.places_taken == 6)
            assert complete(server, "a", max_tokens=1).choices
        wait_until(lambda: server.stepper.places_taken <= 2)
        assert chat(server, tools=[NOW], max_tokens=1).choices
        wait_until(lambda: server.stepper.places_taken == 2)  # Those whose threads still run.
    finally:
        may_end.set()
    wait_until(lambda: not server.stepper.places_taken)
    assert len(started) == 2


def test_a_full_queue_gives_429_and_health_answers_while_the_engine_is_locked(server, engine):
    with engine._loop.lock, server.open(ENDLESS | {"prompt": ["a", "b"], "n": 128}):
        wait_until(lambda: server.stepper.places_taken == 256)
        response = server.http.post(COMPLETIONS, json=ENDLESS | {"n": 5})
        assert refusal(response, 429)["type"] == "rate_limit_error"
        assert response.headers["retry-after"] == "1"
        assert server.http.get("/health").status_code == 200
        assert rig.metrics(server.http)["moe_jax_running"] == 0
    assert complete(server, "a", max_tokens=1).choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_pages(server, engine, steps, stream):
    before = engine.stats().generated_tokens
    with server.open(ENDLESS | {"stream": stream, "n": 2}):
        steps.release(2)
        wait_until(lambda: rig.metrics(server.http)["moe_jax_pages_in_use"])
    wait_until(lambda: not server.stepper.places_taken)
    steps.release(1000)
    wait_until(lambda: not engine.unfinished)
    assert engine.stats().generated_tokens - before <= 6


def test_a_slow_reader_is_dropped_and_stalls_nobody(new_engine, model):
    engine = new_engine()
    with serving(engine, model.config, max_backlog=50) as server:
        with server.open(ENDLESS | {"stream": True, "logprobs": 20}) as slow:
            wait_until(lambda: engine.stats().generated_tokens and not engine.unfinished)
            assert engine.stats().generated_tokens < 500
            assert complete(server, "a", max_tokens=2).usage.completion_tokens == 2
            *_, last = iter(slow.makefile("rb").readline, b"data: [DONE]\n")
            assert last == b"\n"
        assert rig.metrics(server.http)["moe_jax_broken_streams_total"] == 1


def test_a_failed_step_fails_its_requests_and_logs_no_prompt(server, engine, monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError(SECRET)

    caplog.set_level(logging.INFO, "moe_jax.server")
    with monkeypatch.context() as patch:
        patch.setattr(engine._loop.runner, "launch", fail)
        with pytest.raises(openai.InternalServerError, match="RuntimeError"):
            complete(server, SECRET)
        with pytest.raises(openai.APIError, match="RuntimeError"):
            list(complete(server, SECRET, stream=True))
        patch.setattr(engine, "add", fail)
        assert refusal(server.http.post(COMPLETIONS, json={"prompt": SECRET}), 500)
    server.http.post(f"/{SECRET}?{SECRET}", json={"prompt": SECRET})
    server.http.post(COMPLETIONS, json={"prompt": [SECRET, 1]})
    assert complete(server, SECRET, max_tokens=1).choices
    ours = "\n".join(r.getMessage() for r in caplog.records if not r.name.startswith("httpx"))
    assert "RuntimeError" in ours and "in fail" in ours and "/v1/completions 400" in ours
    assert "secret" not in ours


def test_a_request_that_fails_in_the_engine_ends_its_stream_with_an_error(server, engine, steps):
    with complete(server, "a", stream=True, logprobs=0, extra_body={"ignore_eos": True}) as stream:
        steps.release()
        assert next(stream).choices
        [request] = engine._loop._requests
        request._text.push = None
        steps.release()
        with pytest.raises(openai.APIError, match="could not be decoded"):
            next(stream)

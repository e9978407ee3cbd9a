import json
import re
import threading

import pytest

import moe_jax as mj
from benchmarks.server.rig import write_tiny_model
from tests.server.helpers import serving, small_engine, wait_until


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("server") / "tiny")


@pytest.fixture(scope="session")
def model(folder):
    return mj.load(folder)


@pytest.fixture(scope="session")
def new_engine(model):
    return lambda: small_engine(model)


@pytest.fixture(scope="session")
def engine(new_engine):
    return new_engine()


@pytest.fixture(scope="session")
def shared_server(engine, model):
    with serving(engine, model.config) as server:
        yield server


@pytest.fixture
def server(shared_server, engine):
    """Whatever a test does to it, it holds nothing afterwards."""
    yield shared_server
    wait_until(lambda: not (engine.unfinished or shared_server.stepper.places_taken))
    assert engine.stats().pages_in_use == 0
    assert not shared_server.stepper._early


@pytest.fixture
def script(engine, monkeypatch):
    """Makes the model say a text, in which markers are tokens."""

    def script(text):
        add, parts = engine.add, re.split(r"(</?think>|</?tool_call>)", text)
        items = [
            p if i % 2 else json.dumps(p, ensure_ascii=False) for i, p in enumerate(parts) if p
        ]
        grammar = "start: " + " ".join(items)
        monkeypatch.setattr(engine, "add", lambda p, **o: add(p, **o | {"grammar": grammar}))

    return script


@pytest.fixture
def steps(engine, monkeypatch):
    """The engine takes a step only for each release of this."""
    allowed, step = threading.Semaphore(0), engine.step
    monkeypatch.setattr(engine, "step", lambda: allowed.acquire() and step())
    yield allowed
    allowed.release(10**4)

"""A small run of benchmarks/server/mixed.py."""

import importlib
from pathlib import Path

import jax
import pytest

from benchmarks.server import rig
from tests.server.helpers import serving


@pytest.mark.slow
@pytest.mark.optimized  # Only then do log-probabilities have the same bits in every batch.
def test_each_answer_equals_its_solo_run_and_nothing_is_held(new_engine, model, monkeypatch):
    jax.clear_caches()
    monkeypatch.syspath_prepend(Path(rig.__file__).parent)
    with serving(new_engine(), model.config) as server:
        report = importlib.import_module("mixed").run(server.http, count=60, clients=8)
        assert not (server.stepper._early or server.stepper._routes)
    assert report["requests"] == {"good": 54, "bad": 3, "abandoned": 3}
    assert not report["wrong answers"]
    assert not any(report["held at the end"].values())

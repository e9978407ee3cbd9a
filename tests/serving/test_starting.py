"""What is compiled while the weights load."""

import jax
import pytest

from moe_jax.checkpoints.loading import LoadPlan
from moe_jax.serving import runner
from moe_jax.serving.starting import start


def started(prompt_length):
    plan = LoadPlan("tiny", num_layers=1, random_weights=True, quantize="int8")
    return start(plan, prompt_length, max_batch=1, quantize_cache=None)


def test_the_engine_finds_its_first_step_compiled():
    runner._jitted_step.cache_clear()
    engine, compiled = started(5), []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        engine.generate([[1, 2, 3, 4, 5]], max_tokens=1)
        assert "jit(step)" not in compiled
        engine.generate([[1]], max_tokens=1)
        assert "jit(step)" in compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("prompt_length", [0, 2049])
def test_no_large_cache_takes_the_room_of_the_weights(prompt_length, monkeypatch):
    sizes = []
    monkeypatch.setattr(runner.Runner, "allocate", lambda _, num_pages: sizes.append(num_pages))
    started(prompt_length)
    assert not sizes

"""Where compiled programs are kept, and that a second process finds the right ones."""

import json
import os
import subprocess
import sys

import pytest

from moe_jax.serving.compilation_cache import keep_compiled_programs

PROGRAM = """
import json, jax, moe_jax as mj
from moe_jax.serving.compilation_cache import keep_compiled_programs
keep_compiled_programs()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
engine = mj.Engine(mj.load("tiny", num_layers=1, random_weights=True))
(completion,) = engine.generate([[5]], max_tokens=3)
print(json.dumps([completion.tokens, sum("cache_misses" in event for event in events)]))
"""


@pytest.mark.lengthy
def test_a_second_process_compiles_nothing_and_a_cut_entry_is_written_again(tmp_path):
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    env["XDG_CACHE_HOME"] = str(tmp_path)

    def run():
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return json.loads(done.stdout)

    tokens, misses = run()
    assert misses > 0
    (entry,) = tmp_path.glob("moe-jax/compiled/jit_step-*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert run() == [tokens, 1]
    assert run() == [tokens, 0]


def test_the_users_own_setting_stands(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    keep_compiled_programs()  # conftest.py has set it.
    assert not any(tmp_path.iterdir())

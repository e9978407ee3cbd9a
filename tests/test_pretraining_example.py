"""Runs examples/pretrain.py as a user does, and kills it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import moe_jax as mj

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[1] / "examples/pretrain.py"
LINE, STEPS = "abcdé fghij\n", 60


def start(text, folder, steps):
    options = f"--steps {steps} --save-every 10 --batch 4 --length 16 --mesh 1 2".split()
    return subprocess.Popen(
        [sys.executable, EXAMPLE, text, folder, *options],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*arguments):
    output = (process := start(*arguments)).communicate()[0]
    return process.returncode, output


def logged_losses(folder, step):
    return json.loads((folder / f"checkpoints/{step}/log/metadata").read_text())["losses"]


def test_a_killed_run_continues_as_if_it_had_not_been(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    (text := tmp_path / "text").write_text(LINE * 20, encoding="utf-8")
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with start(text, killed, 10**6) as process:
        while process.poll() is None and not (killed / "checkpoints/10").exists():
            time.sleep(0.01)
        process.kill()
        assert process.wait() == -signal.SIGKILL, process.stdout.read()
    status, output = finish(text, killed, STEPS)
    assert status == 0 and "continuing after step" in output, output
    assert finish(text, whole, STEPS)[0] == 0
    assert logged_losses(killed, STEPS) == logged_losses(whole, STEPS)
    weights = [(run / "model/model.safetensors").read_bytes() for run in (killed, whole)]
    assert weights[0] == weights[1]
    assert (killed / "loss.png").read_bytes().startswith(b"\x89PNG")
    (completion,) = mj.Engine(mj.load(killed / "model")).generate(["abc"], max_tokens=6)
    assert completion.text == "dé fg"

    text.write_text(LINE * 21, encoding="utf-8")
    status, output = finish(text, killed, STEPS)
    assert status == 1 and "another text" in output

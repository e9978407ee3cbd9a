"""Every benchmark starts, and those that can run small do."""

import dataclasses
import json
import runpy
import sys
from pathlib import Path

import pytest

from moe_jax.measure import timing, workloads

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(p for p in FOLDER.rglob("*.py") if '"__main__"' in p.read_text())
EXTRAS = {"charts": "matplotlib", "pytorch_peer": "torch", "pytorch_training": "torch"}


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        with pytest.raises(SystemExit) as exit:
            runpy.run_path(str(script), run_name="__main__")
        assert exit.value.code == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_benchmark_starts(script, run):
    if script.stem in EXTRAS:
        pytest.importorskip(EXTRAS[script.stem])
    assert run(script, "--help").startswith("usage:")


def test_scaling_reports_the_growth_of_the_work(run, monkeypatch):
    pair = [
        dataclasses.replace(c, tokens=c.tokens // 128) for c in workloads.SCALING["combine/tokens"]
    ]
    monkeypatch.setattr(workloads, "SCALING", {"combine/tiny": pair})
    monkeypatch.setattr(timing.Timer, "once", lambda self, run: len(run()))
    [row] = json.loads(run(FOLDER / "ops/scaling.py", "--rounds=1"))["rows"]
    assert (row["failure"], row["time_ratio"]) == (None, 10)
    assert row["work_ratio"] == pytest.approx(10, rel=0.01)

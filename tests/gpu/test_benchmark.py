"""benchmarks/h100.py's bookkeeping, with results made up in place of a card's."""

import json
import time

import jax
import pytest

import moe_jax as mj
from benchmarks import h100
from moe_jax.measure import runner
from moe_jax.measure.model_trial import ModelStep
from moe_jax.measure.results import Result
from tests.ops.harness import DATA

CARD = runner.Device("gpu", "NVIDIA H20", "0.11.2", 3e12)


class Card:
    """Each workload takes ten seconds of a clock of its own."""

    def __init__(self):
        self.now, self.ran, self.faults, self.trials = 0.0, [], {}, {}

    def attempt(self, trials, earlier, *, deadline, **_):
        self.trials |= trials
        for name in trials:
            if self.now + 10 > deadline:
                self.now = deadline
                return
            self.now += 10
            self.ran.append(name)
            op = name.partition("/")[0]
            common = {"workload": name, "op": op, "edge": "edge" in name, "status": "ok"}
            common["regime"] = None if op == "model" else "any"
            kernel = Result(implementation="pallas", seconds=1, **common)
            xla = Result(implementation="xla", seconds=2, **common)
            yield [xla, kernel.failed(self.faults[name]) if name in self.faults else kernel]


@pytest.fixture
def card(monkeypatch):
    card, names = Card(), ["ffn/edge-13-int", "ffn/v3-16", "x4096", "model/", "route/v3"]
    cases = h100.workloads.matching(h100.catalogue(False), names)
    monkeypatch.setattr(h100, "catalogue", lambda rehearse: cases)
    monkeypatch.setattr(runner, "attempt", card.attempt)
    monkeypatch.setattr(runner, "describe_device", lambda **_: CARD)
    monkeypatch.setattr(time, "monotonic", lambda: card.now)
    monkeypatch.setenv("MOE_JAX_TUNING", "")  # so that it is put back
    return card


def run(out, *arguments):
    return h100.main(["--out", str(out), "--jobs", "2", "--deadline", "5000", *map(str, arguments)])


def unlocked():
    return {entry.op for entry in mj.tuning.table() if entry.implementation == "pallas"}


def test_the_most_valuable_work_is_first():
    correctness, tuned, models, _ = h100.in_stages(h100.catalogue(False)).values()
    assert correctness[0].endswith("int4g32") and any("page16" in n for n in correctness[:6])
    ops = {case.op for case in h100.workloads.ACCELERATOR.values()}
    assert {name.partition("/")[0] for name in correctness} == ops
    assert tuned[0] == "mla_attention/lite-128x4096" and models == list(h100.workloads.MODELS)
    assert all(h100.in_stages(h100.catalogue(True)).values())


def test_resuming_in_a_new_folder_repeats_nothing(card, tmp_path):
    assert run(tmp_path / "a", "--deadline", 15) == h100.WORK_REMAINS
    assert (card.now, len(card.ran)) == (15, 1)
    assert run(tmp_path / "b", "--resume", tmp_path / "a/state.json") == 0
    assert sorted(card.ran) == sorted(h100.catalogue(False))
    assert mj.tuning.path() == tmp_path / "b/tuning.json"
    assert {"mla_attention", "moe_ffn", "route"} <= unlocked()


def test_a_table_of_other_origin_is_not_replaced(card, tmp_path):
    (tmp_path / "tuning.json").write_text("mine")
    with pytest.raises(ValueError, match="would be lost"):
        run(tmp_path)
    assert (tmp_path / "tuning.json").read_text() == "mine"


def test_a_long_stage_gives_way_to_the_later_ones(card, tmp_path, monkeypatch):
    monkeypatch.setattr(h100, "TURN_SECONDS", 20)
    run(tmp_path)
    assert [name[:5] for name in card.ran[:10:2]] == ["moe_f", "mla_a", "model", "route", "moe_f"]


def test_models_wait_for_a_run_with_time_to_compile_them(card, tmp_path):
    run(tmp_path, "--deadline", 400)
    assert "route/v3-128" in card.ran and not set(card.ran) & set(h100.workloads.MODELS)


def test_an_op_that_hangs_waits_for_the_others_and_stays_out_of_models(card, tmp_path):
    card.faults = {"moe_ffn/edge-13-int4g32": "no answer in 20 s"}
    assert run(tmp_path, "--deadline", 1000) == 1
    later = [name.startswith("moe_ffn") for name in card.ran[2:]]
    assert later == sorted(later) and any(later)
    *_, entries = card.trials["model/lite-int8-prefill"].args
    assert entries[-1] == mj.tuning.Entry("*", "moe_ffn", "*", "xla")


def test_a_kernel_is_shipped_only_once_its_edges_have_passed(card, tmp_path):
    run(tmp_path, "ffn/v3-16")
    assert "moe_ffn" not in unlocked()
    card.faults = {"moe_ffn/edge-13-int4g32": "wrong"}
    assert run(tmp_path) == 1
    assert "moe_ffn" not in unlocked()
    *_, entries = card.trials["model/lite-int8-prefill"].args
    assert mj.tuning.Entry("*", "moe_ffn", "any", "xla") in entries
    card.faults = {}
    assert run(tmp_path, "--redo", "edge") == 0
    assert "moe_ffn" in unlocked()


def test_version_1_of_the_state_resumes_on_its_own_device_only(card, tmp_path):
    stored = DATA / "h100_state_v1.json"
    run(tmp_path / "a", "--resume", stored, "route/v3")
    assert card.ran == ["route/v3-4096"]
    other = tmp_path / "other.json"
    other.write_text(json.dumps(json.loads(stored.read_text()) | {"device_kind": "NVIDIA H200"}))
    with pytest.raises(ValueError, match=r"is for NVIDIA H200 .* this is NVIDIA H20 "):
        run(tmp_path / "b", "--resume", other)


@pytest.mark.parametrize("phase", ["decode", "prefill", "train"])
def test_a_models_step_returns_what_it_replaces(phase):
    step = ModelStep("tiny", None if phase == "train" else "int8", phase, 2, 5)
    read, replaced = step.state()
    out, new = jax.eval_shape(step, read, replaced, jax.ShapeDtypeStruct((step.tokens,), "int32"))
    assert out.shape == ((2, 5) if phase == "train" else (2, 256))
    assert [x.shape for x in jax.tree.leaves(new)] == [x.shape for x in jax.tree.leaves(replaced)]

"""`moe-jax check` and `moe-jax tune`."""

import dataclasses
import json
import os
import time

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.cli import main
from moe_jax.cli.survey import report
from moe_jax.measure import runner, workloads
from moe_jax.measure.cases import Matmul, Recipe, total_bytes
from moe_jax.measure.trial import Result, Trial, row_errors
from moe_jax.native.library import unavailable

CPU = runner.Device("cpu", "cpu", jax.__version__, None)
needs_native = pytest.mark.skipif(bool(unavailable()), reason="there is no kernel to try")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Faulty(Matmul):
    """Its kernel is the XLA version with a fault."""

    fault: str
    rows: int = 40
    depth: int = 8
    columns: int = 8
    recipe: Recipe = workloads.RECIPES["bf16"]

    def call(self, *operands, implementation):
        out = super().call(*operands, implementation=implementation.replace("native", "xla"))
        if self.fault == "refusal" and implementation == "native":
            raise ValueError("no such kernel")
        return jax.pure_callback(self.spoil, out, out) if implementation == "native" else out

    def spoil(self, out):
        if self.fault == "crash":
            os._exit(11)
        if self.fault == "hang":
            time.sleep(600)
        out = np.array(out)
        out[1] = np.nan  # not a row that is sampled
        return out


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_JAX_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def test_check_prints_a_table_and_stores_nothing(table, capsys):
    assert main(["check", "route"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["route/v3-64", "xla", "ok"] in rows
    assert ["route/v3-64", "native", "skipped" if unavailable() else "ok"] in rows
    assert not table.exists()


@needs_native
def test_tune_stores_the_fastest_and_keeps_other_entries(table, tmp_path):
    mine = mj.tuning.Entry("TPU v5", "route", "*", "xla")
    mj.tuning.store([mine])
    assert main(["tune", "combine", "--save", str(tmp_path / "log")]) == 0
    saved = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert {result["implementation"] for result in saved} == {"xla", "native"}
    fastest = min(saved, key=lambda result: result["seconds"])
    case = workloads.CPU["combine/small-64"]
    operands = jax.eval_shape(lambda: case.operands(jax.random.key(0), None))
    [choice] = mj.explain(lambda *xs: case.call(*xs, implementation=None), *operands)
    assert choice.implementation == fastest["implementation"]
    assert "tuning table" in choice.reason
    assert mine in mj.tuning.table()


def test_a_hang_or_a_crash_costs_only_its_own_result():
    cases = {fault: Faulty(fault=fault) for fault in ("hang", "crash")}
    hang, crash = runner.run(cases, CPU, tune=False, jobs=2, timeout=60)
    assert [result.status for result in hang + crash] == ["ok", "failed"] * 2
    assert hang[1].reason == "no answer in 6 s"
    assert crash[1].reason == "the process died, status 11"


@pytest.mark.parametrize(("fault", "status"), [("nan", "failed"), ("refusal", "skipped")])
def test_one_wrong_row_fails_and_a_refusal_does_not(fault, status):
    xla, kernel = Trial("faulty", Faulty(fault=fault), tune=False).results()
    assert (xla.status, kernel.status) == ("ok", status)


def test_errors_are_per_row():
    expected = np.float32([[3, 4], [0, 0], [1, 1]]), np.int32([1, 2])
    actual = np.float32([[3, 5], [0, 0], [1, np.nan]]), np.int32([1, 3])
    floats, ids = row_errors(actual, expected)
    np.testing.assert_allclose(floats, [0.2, 0, np.inf], rtol=1e-6)
    np.testing.assert_array_equal(ids, [0, np.inf])


def test_a_winner_passes_every_workload_of_its_regime():
    def result(workload, rows, seconds, status="ok", regime="decode"):
        how = {"implementation": "pallas", "tiles": {"rows": rows}}
        how = how if rows else {"implementation": "xla"}
        return Result(
            workload=workload, op="matmul", regime=regime, status=status, seconds=seconds, **how
        )

    results = [
        *(result("small", rows, s) for rows, s in [(0, 9), (8, 1), (16, 2), (32, 6)]),
        *(result("large", rows, s) for rows, s in [(0, 900), (8, 100), (16, 200), (32, 100)]),
        *(result("edge", rows, None, "failed" if rows == 8 else "ok") for rows in (0, 8, 16, 32)),
        result("other", 0, 5, regime="prefill"),
        result("other", 8, None, "failed", regime="prefill"),
        result("untimed", 8, None, regime="batch"),
    ]
    assert report.winners(results, "card") == [
        mj.tuning.Entry("card", "matmul", "decode", "pallas", {"rows": 16}),
        mj.tuning.Entry("card", "matmul", "prefill", "xla"),
    ]


def test_patterns():
    assert list(workloads.select("gpu", ["combine/lite", "mla*v3-1x"])) == [
        "combine/lite-32",
        "mla_attention/v3-1x32768",
    ]
    with pytest.raises(ValueError, match="no workload matches 'flash'; there are route/v3-64"):
        workloads.select("cpu", ["route", "flash"])


def test_work_is_counted_as_published_figures_count_it():
    mla = workloads.ACCELERATOR["mla_attention/v3-128x4096"]
    assert mla.operations() == 128 * 4096 * 128 * (576 + 512) * 2
    ragged = dataclasses.replace(mla, heads=1, lengths=(1, 65))
    operands = jax.eval_shape(lambda: ragged.operands(jax.random.key(0), None))
    assert total_bytes(operands[2:4]) - ragged.unread_bytes(*operands) == 66 * 576 * 2

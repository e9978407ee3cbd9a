"""`moe-jax check` and `moe-jax tune`."""

import dataclasses
import functools
import itertools
import json
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.cli import main
from moe_jax.measure import runner, timing, workloads
from moe_jax.measure.cases import Matmul, Precision
from moe_jax.measure.results import WHOLE, Result
from moe_jax.measure.trial import OpTrial, row_errors
from moe_jax.measure.winners import winners
from moe_jax.native.library import unavailable
from moe_jax.nn.basic import activation_group
from moe_jax.ops.backends import pallas_unavailable
from moe_jax.ops.core.tuning import Entry
from moe_jax.quant import total_bytes

CPU = runner.Device("cpu", "cpu", jax.__version__, None)
needs_native = pytest.mark.skipif(bool(unavailable()), reason="there is no kernel to try")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Faulty(Matmul):
    """Its kernel is the XLA version with a fault."""

    fault: str
    rows: int = 40
    depth: int = 8
    columns: int = 8

    def call(self, *operands, implementation):
        out = super().call(*operands, implementation=implementation.replace("native", "xla"))
        if self.fault == "refusal" and implementation == "native":
            raise ValueError("no such kernel")
        return jax.pure_callback(self.spoil, out, out) if implementation == "native" else out

    def spoil(self, out):
        out = np.array(out)
        out[1] = np.nan  # not a row that is sampled
        return out


class Scripted:
    """A trial whose variants do as their `fault` tiles say, with nothing compiled."""

    FAULTS = ("none", "compiler error", "compiler crash", "crash", "hang")

    def __init__(self, name, *faults):
        common = {"workload": name, "op": "route", "regime": "any"}
        tilings = ({"fault": self.FAULTS.index(fault)} for fault in faults)
        self.planned = [
            Result(implementation="xla", **common),
            *(Result(implementation="pallas", tiles=tiles, **common) for tiles in tilings),
        ]

    def prepare(self):
        pass

    start = prepare

    def fault(self, variant):
        return self.FAULTS[variant.tiles.get("fault", 0)]

    def compile(self, variant):
        if self.fault(variant) == "compiler error":
            raise ValueError("too many registers")
        if self.fault(variant) == "compiler crash":
            os._exit(6)

    def run(self, variant):
        if self.fault(variant) == "crash":
            os._exit(11)
        if self.fault(variant) == "hang":
            time.sleep(600)
        return dataclasses.replace(variant, status="ok", seconds=1)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_JAX_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.mark.slow
def test_check_prints_a_table_and_stores_nothing(table, capsys):
    assert main(["check", "route"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["route/v3-64", "xla", "ok"] in rows
    assert ["route/v3-64", "native", "skipped" if unavailable() else "ok"] in rows
    assert not table.exists()


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_hang_or_a_crash_costs_only_its_own_result():
    faults = ("compiler error", "compiler crash", "crash", "hang", "none")
    trials = {"route/a": functools.partial(Scripted, "route/a", *faults)}
    trials["route/b"] = functools.partial(Scripted, "route/b")  # It ends first, and waits its turn.
    results, [other] = runner.run(trials, CPU, jobs=2, timeout=40)
    assert (other.workload, other.status) == ("route/b", "ok")
    assert [(result.status, result.reason) for result in results] == [
        ("ok", ""),
        ("failed", "while compiling: ValueError: too many registers"),
        ("failed", "while compiling: the process died, status 6"),
        ("failed", "the process died, status 11"),
        ("failed", "no answer in 4 s"),
        ("ok", ""),
    ]


@pytest.mark.slow
def test_a_deadline_ends_a_hang_and_blames_nothing(monkeypatch):
    trials = {"route/a": functools.partial(Scripted, "route/a", "hang")}
    progress = runner.attempt(
        trials, {}, timeout=500, run_timeout=500, deadline=time.monotonic() + 300
    )
    assert ["ok", "pending"] in ([result.status for result in results] for results in progress)
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 300)
    assert list(progress) == []


def test_tune_without_a_home_fails_before_the_work(monkeypatch, capsys):
    monkeypatch.setenv("MOE_JAX_TUNING", f"{os.devnull}/tuning.json")
    assert main(["tune"]) == 1
    out, error = capsys.readouterr()
    assert not out and "cannot write the tuning table" in error


@pytest.mark.parametrize(("fault", "status"), [("nan", "failed"), ("refusal", "skipped")])
def test_one_wrong_row_fails_and_a_refusal_does_not(fault, status):
    results = tried(OpTrial("faulty", Faulty(fault=fault), tune=False))
    assert [result.status for result in results] == ["ok", status]


def tried(trial):
    trial.prepare()
    trial.start()
    for variant in trial.planned:
        if variant.status == "pending":
            trial.compile(variant)
            variant = trial.run(variant)
        yield variant


@pytest.mark.skipif(bool(pallas_unavailable()), reason="jax is too old")
def test_xla_is_tried_on_the_weights_that_it_could_be_given():
    case = Matmul(rows=2, depth=256, columns=64, precision=workloads.PRECISIONS["int4g32"])
    trial = OpTrial("matmul/a", case, tune=False, device_kind="NVIDIA H20")
    variants = [(r.implementation, r.unpacked) for r in trial.planned]
    assert variants == [("xla", True), ("xla", False), ("pallas", False)]
    assert [r.status for r in itertools.islice(tried(trial), 2)] == ["ok", "ok"]
    assert not any(r.unpacked for r in OpTrial("matmul/a", case, tune=False).planned)


def test_a_timed_program_makes_every_call():
    program = jax.jit(timing.in_a_row(jnp.matmul))
    operands = [(np.eye(8, dtype=np.float32),) * 2] * 3
    assert program.lower(*operands).compile().cost_analysis()["flops"] == 3 * 2 * 8**3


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
            workload=workload,
            op="matmul",
            regime=regime,
            status=status,
            seconds=seconds,
            edge=workload.startswith("edge"),
            **how,
        )

    results = [
        *(result("small", rows, s) for rows, s in [(0, 9), (8, 1), (16, 2), (32, 6)]),
        *(result("large", rows, s) for rows, s in [(0, 900), (8, 100), (16, 200), (32, 100)]),
        *(result("edge", rows, None, "failed" if rows == 8 else "ok") for rows in (0, 8, 16, 32)),
        result("other", 0, 5, regime="prefill"),
        result("other", 8, None, "failed", regime="prefill"),
        result("edge-only", 8, None, regime="batch"),
    ]
    assert winners(results, "card") == [
        mj.tuning.Entry("card", "matmul", "decode", "pallas", {"rows": 16}),
        mj.tuning.Entry("card", "matmul", "prefill", "xla"),
    ]


def product(regime, implementation, seconds, **fields):
    fields = {"form": "int8 weights", "status": "ok" if seconds else "failed"} | fields
    name = f"{regime} {fields['form']}"
    return Result(
        workload=name,
        op="matmul",
        regime=regime,
        implementation=implementation,
        seconds=seconds,
        weight_type="int8 weights",
        **fields,
    )


@pytest.mark.parametrize(
    ("edge", "expected"),
    [
        (product("decode", "pallas", 1), "pallas"),
        (product("prefill", "pallas", None), "pallas"),
        (product("decode", "pallas", None), "xla"),
        (product(None, WHOLE, None), "xla"),
    ],
)
def test_a_tiling_is_not_excused_by_missing_an_edge_that_failed(edge, expected):
    results = [
        dataclasses.replace(edge, workload="edge", edge=edge.regime is not None),
        product("decode", "xla", 2),
        product("decode", "pallas", 1, tiles={"rows": 64}),
    ]
    assert [entry.implementation for entry in winners(results, "card")] == [expected]


def test_each_form_has_its_own_winner_and_a_failure_takes_a_kernel_back():
    results = [
        product("decode", "xla", 2, form="pages of 64"),
        product("decode", "pallas", 1, form="pages of 64"),
        product("decode", "xla", None, form="pages of 16"),
        product("decode", "pallas", None, form="pages of 16"),
        product("decode", "xla", 2, form="pages of 8"),
        product("decode", "pallas", None, form="pages of 8", status="pending"),
    ]
    results = [dataclasses.replace(result, weight_type=None) for result in results]
    found = {entry.form: entry.implementation for entry in winners(results, "card")}
    assert found == {"pages of 64": "pallas", "pages of 16": "xla"}


@pytest.mark.parametrize(
    ("decode", "in_force", "expected"),
    [
        (1, [], ["pallas", "pallas"]),
        (9, [], ["xla", "xla"]),
        (9, [Entry("card", "moe_ffn", "*", "pallas", form="int8 weights")], ["pallas", "pallas"]),
        (9, [Entry("card", "matmul", "decode", "pallas", form="int8 weights")], ["xla", "xla"]),
    ],
)
def test_kernels_must_repay_packing_the_weights(decode, in_force, expected):
    """XLA on plain weights is fastest in prefill, but has none once decode takes a kernel."""
    results = [
        product(regime, implementation, seconds, unpacked=unpacked)
        for regime, kernel in (("decode", decode), ("prefill", 20))
        for implementation, seconds, unpacked in (
            ("xla", 10, True),
            ("xla", 30, False),
            ("pallas", kernel, False),
        )
    ]
    assert [entry.implementation for entry in winners(results, "card", in_force)] == expected


def test_tuning_an_op_starts_with_its_edges_and_takes_another_form():
    chosen = workloads.with_edges("gpu", workloads.select("gpu", ["combine/lite-32-f32"]))
    assert list(chosen) == ["combine/edge-75", "combine/lite-32-f32"]
    form = {"dtype": "float16", "page_size": 256, "group_size": 64}
    experts, mla = (
        workloads.in_another_form(workloads.ACCELERATOR[name], **form)
        for name in ("moe_ffn/v3-16-int4g32", "mla_attention/v3-prefill")
    )
    assert (experts.precision, experts.dtype, mla.page_size) == (
        Precision("int4", 64, 64),
        "float16",
        256,
    )


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_workloads_are_quantized_and_named_as_loaded_experts_are(kind):
    w = abstract_model("deepseek-v2-lite", quantize=kind, num_layers=2).moe_layers[0].up.get_value()
    tuned = workloads.ACCELERATOR[f"moe_ffn/v3-16-{kind}g{w.group_size}"]
    for case in (tuned, workloads.BENCH[f"moe_ffn/1-token-{kind}"]):
        assert case.precision == Precision(w.kind, w.group_size, activation_group(w))


def test_patterns():
    assert list(workloads.select("gpu", ["combine/v3", "mla*v3-1x"])) == [
        "combine/v3-4096",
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

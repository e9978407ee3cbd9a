"""`moe-jax bench`, on tiny workloads."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.cli import main
from moe_jax.measure import timing, workloads
from moe_jax.measure.attention_cases import MlaAttention
from moe_jax.measure.bench import limits, plain
from moe_jax.measure.bench.contest import Contest, binding_limit
from moe_jax.measure.cases import EvenMoeFfn, PostProjection, Precision, Route
from moe_jax.native import library, probes

needs_native = pytest.mark.skipif(bool(library.unavailable()), reason="the probes are not built")

EXPERTS = {"hidden": 128, "width": 128, "experts": 4, "top_k": 2}
ROUTER = {"tokens": 8, "experts": 16, "top_k": 2, "num_groups": 4, "top_groups": 2}
TINY = {
    "moe_ffn/one": EvenMoeFfn(tokens=1, precision=workloads.INT4, **EXPERTS),
    "moe_ffn/many": EvenMoeFfn(tokens=6, precision=workloads.INT8, **EXPERTS),
    "post_projection/tiny": PostProjection(
        tokens=3, heads=2, hidden=32, latent=16, value=16, precision=Precision("int8")
    ),
    "mla_attention/tiny": MlaAttention(heads=2, lengths=(64,) * 3, latent=16, rope=8),
    "route/tiny": Route(**ROUTER),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class WrongRoute(Route):
    is_reference_wrong_too: bool

    def call(self, *operands, implementation):
        experts, weights = super().call(*operands, implementation=implementation)
        is_wrong = implementation != "reference" or self.is_reference_wrong_too
        return experts, weights.at[3].multiply(1.01 if is_wrong else 1)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(workloads, "BENCH", dict(TINY))
    monkeypatch.setattr(limits, "_CPU_READ_BYTES", 2**20)
    monkeypatch.setattr(limits, "_CPU_MATRIX", 16)
    monkeypatch.setattr(limits, "_SPIN_STEPS", 1024)
    monkeypatch.setattr(limits, "_READ_PATTERNS", limits._READ_PATTERNS[:2])
    monkeypatch.setattr(timing, "_compiled_flush", lambda: (lambda: jnp.zeros(1), lambda x: x))


def test_json_has_every_workload_with_its_least_work(capsys):
    assert main(["bench", "--json", "--rounds", "2"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["version"], document["machine"]["platform"]) == (1, "cpu")
    rows = {row["workload"]: row for row in document["rows"]}
    assert list(rows) == list(TINY)
    for row in rows.values():
        ours, theirs = row["seconds"]["moe-jax"], row["seconds"]["plain JAX"]
        assert ours["low"] <= ours["median"] <= ours["high"]
        assert row["speedup"] == pytest.approx(theirs["median"] / ours["median"])
    # Two of the four experts, with their scales; then x, the result and the routing.
    assert rows["moe_ffn/one"]["bytes"] == 2 * 3 * (128 * 64 + 4 * 128 * 2) + 2 * 256 + 16
    assert set(rows["post_projection/tiny"]["limits"]) == {"read", "float", "int8"}


@pytest.mark.parametrize(("both", "culprit"), [(False, "moe-jax is"), (True, "plain JAX is")])
def test_a_wrong_result_gets_no_time(both, culprit, capsys):
    workloads.BENCH["wrong"] = WrongRoute(**ROUTER, is_reference_wrong_too=both)
    assert main(["bench", "wrong", "--json"]) == 1
    out, table = capsys.readouterr()
    assert f"WRONG: {culprit}" in table
    assert json.loads(out)["rows"][0]["seconds"] == {}


def test_limits_without_the_native_probes(monkeypatch, capsys):
    monkeypatch.setattr(limits, "is_native", lambda: False)
    assert main(["bench", "route", "--rounds", "1"]) == 0
    assert "GB/s" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("name", ["moe_ffn/many", "mla_attention/tiny"])
def test_the_plain_forms_for_accelerators(name, monkeypatch):
    monkeypatch.setattr(plain, "_on_cpu", lambda: False)
    # The CPU has no batched bfloat16 product.
    einsum = jnp.einsum
    contest = Contest(TINY[name])
    run = plain.contender(contest.case, contest.unpacked)
    monkeypatch.setattr(jnp, "einsum", lambda s, a, b, **_: einsum(s, *map(jnp.float32, (a, b))))
    assert contest.difference(run()) < contest.case.tolerance()


def test_choosing_workloads(capsys):
    assert main(["bench", "--list", "moe*one", "route"]) == 0
    assert capsys.readouterr().out.split() == ["moe_ffn/one", "route/tiny"]
    assert main(["bench", "ruote"]) == 1
    assert "no workload matches 'ruote'" in capsys.readouterr().err


def test_the_slower_of_reading_and_all_arithmetic_binds():
    rates = {"read": 10, "float": 100, "int8": 200}
    assert binding_limit({"read": 40, "float": 100, "int8": 400}, rates) == ("read", 4)
    assert binding_limit({"read": 25, "float": 100, "int8": 400}, rates) == ("int8", 3)


@needs_native
def test_the_read_probe_touches_every_line_once():
    memory = np.random.default_rng(0).integers(0, 2**32, 3 * 2**18, np.uint32)
    for pattern in (probes.ReadPattern(1), probes.ReadPattern(8, 1024, 2)):
        assert probes.read(memory, pattern) == memory[::16].sum(dtype=np.uint32)

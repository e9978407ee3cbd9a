"""The commands say in one line what would make this machine faster."""

import jax
import pytest
from jax._src import hardware_utils, xla_bridge

import moe_jax as mj
from moe_jax import cli
from moe_jax.cli import hints
from moe_jax.ops.backends import pallas_unavailable
from moe_jax.ops.core.target import Target
from tests.cli.test_unlocking import on


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has a plugin")
def test_a_gpu_without_a_plugin_is_named_once(monkeypatch, capsys, caplog):
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    monkeypatch.setattr(cli.info, "run", lambda args: xla_bridge._suggest_missing_backends())
    cli.main(["info"])
    [line] = capsys.readouterr().err.splitlines()
    assert "jax[cuda13]" in line and not caplog.records


@pytest.mark.essential
@pytest.mark.parametrize(
    ("chip", "has_kernels"),
    [("NVIDIA H20", True), ("TPU v6 lite", True), ("NVIDIA A100", False), ("TPU v4", False)],
)
def test_tuning_is_suggested_only_where_it_would_enable_kernels(
    chip, has_kernels, monkeypatch, capsys
):
    monkeypatch.setattr(Target, "expected_for", lambda arrays: Target.of_kind(chip))
    with on(chip):
        hints.suggest_tuning()
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == (has_kernels and not pallas_unavailable())
    assert all("`moe-jax tune`" in line and chip in line for line in lines)
    with mj.tuning.override(mj.tuning.Entry(chip, "route", "*", "xla")):
        hints.suggest_tuning()
    assert not capsys.readouterr().err

"""JAX's private names stay in two modules, may vanish, and are left as they were."""

import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P

import moe_jax as mj
from moe_jax.ops import backends, core
from pallas_kernels import jax_private
from tests.ops.harness import Runner, assert_close, needs_pallas, normal, random_routing, weight

ROOT = Path(mj.__file__).parents[1]
H100 = "NVIDIA H100"
LOGITS = normal(0, 4, 8)


def test_two_modules_alone_name_jaxs_private_modules():
    files = [file for top in ("moe_jax", "pallas_kernels") for file in (ROOT / top).rglob("*.py")]
    naming = {str(f.relative_to(ROOT)) for f in files if re.search(r"\b_src\b", f.read_text())}
    assert naming == {"moe_jax/ops/core/jax_private.py", "pallas_kernels/jax_private.py"}


def test_the_package_imports_and_runs_without_the_switch():
    code = """
from jax._src import config
switch = vars(config).pop("_check_vma")
import numpy as np, moe_jax as mj
config._check_vma = switch  # JAX itself still uses it.
print(mj.ops.core.jax_private.check_vma, mj.matmul(np.ones((1, 3)), np.ones((3, 1))).item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None 3.0\n"


@pytest.fixture
def no_switch(monkeypatch):
    monkeypatch.setattr(core.jax_private, "check_vma", None)


def over_tokens(function):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x")))


@pytest.mark.essential
def test_only_pallas_needs_the_switch_under_shard_map(quick, no_switch):
    w = weight(1, 3, 6, 6, kind="int8")

    def experts(x, routing, implementation):
        local = over_tokens(lambda *xs: mj.moe_ffn(*xs, w, w, w, implementation=implementation))
        return local(x, routing)

    operands = normal(0, 10, 6), random_routing(2, 10, 2, 3)
    expected = mj.moe_ffn(*operands, w, w, w, implementation="reference")
    assert_close(quick(experts, *operands), expected, 1 / 127)


@needs_pallas
@pytest.mark.pallas
@pytest.mark.essential
def test_pallas_needs_the_switch_only_under_shard_map(no_switch):
    def route(logits):
        return mj.route(logits, 3, implementation="pallas")

    assert mj.explain(route, LOGITS)[0].implementation == "pallas"
    with pytest.raises(ValueError, match=r"under shard_map it needs the switch check_vma"):
        over_tokens(route)(LOGITS)


def remove(monkeypatch, name, *importers):
    monkeypatch.delattr(pkgutil.resolve_name(jax_private._OWNERS[name]), name)
    for importer in importers:
        package, _, module = importer.rpartition(".")
        monkeypatch.delitem(sys.modules, importer, raising=False)
        monkeypatch.delattr(importlib.import_module(package), module, raising=False)


@needs_pallas
@pytest.mark.pallas
@pytest.mark.essential
class TestPallas:
    def test_a_kernel_that_lost_a_name_refuses(self, monkeypatch):
        importers = "pallas_kernels.gpu.dispatch", "moe_jax.ops.backends.hopper.routing"
        remove(monkeypatch, "_pointwise", *importers)
        with mj.tuning.override(mj.tuning.Entry("*", "*", "*", "pallas")):
            [choice] = mj.explain(mj.route, LOGITS, 2, device_kind=H100)
            x, ones = normal(0, 8, 1, 128), np.ones((2, 1), np.float32)
            [other] = mj.explain(
                mj.nsa_compress, x, ones, np.int32([8]), stride=2, device_kind=H100
            )
        assert (choice.implementation, other.implementation) == ("xla", "pallas")
        assert re.search(r"FragmentedArray\._pointwise, which jax \S+ lacks", choice.reason)

    def test_a_private_keyword_counts_as_a_name(self, monkeypatch):
        monkeypatch.setattr("jax.experimental.mosaic.gpu.TiledLayout", lambda tiling: None)
        with pytest.raises(ImportError, match=r"TiledLayout\(_check_canonical=\)"):
            jax_private.require("TiledLayout")

    @pytest.mark.parametrize(
        ("backend", "package", "kind", "name"),
        [
            ("hopper", "gpu", H100, "call_get"),
            ("hopper", "gpu", H100, "_interpret_get_p"),
            ("tpu", "tpu", "TPU v6 lite", "races"),
        ],
    )
    def test_an_interpreter_that_lost_a_name_refuses_only_on_a_cpu(
        self, monkeypatch, backend, package, kind, name
    ):
        remove(monkeypatch, name, f"pallas_kernels.{package}.interpret")
        [choice] = mj.explain(mj.route, LOGITS, 2, implementation="pallas", device_kind=kind)
        assert choice.implementation == "pallas"
        refused = pytest.raises(ValueError, match=f"cannot use .*{name}, which jax")
        with refused, Runner("pallas", backend).context():
            mj.route(LOGITS, 4, implementation="pallas")

    @pytest.mark.parametrize("backend", ["hopper", "tpu"])
    def test_an_interpreter_leaves_jax_as_it_was(self, backend):
        def hooks():
            names = "JaxprInterpreter", "wgmma", "cluster_finished", "_clean_up_shared_memory"
            return [getattr(jax_private, name) for name in names]

        stock, interpreter = hooks(), backends.load_interpreter(backend)
        assert all(hook.__module__.startswith("jax.") for hook in stock)
        with pytest.raises(KeyError), interpreter.interpret_mode(), interpreter.interpret_mode():
            assert hooks() != stock
            raise KeyError
        assert hooks() == stock
        Runner("pallas", backend).check(mj.route, normal(0, 5, 8), 2)
        assert hooks() == stock

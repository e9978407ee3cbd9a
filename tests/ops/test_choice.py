import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import moe_jax as mj
from moe_jax.ops.backends import native
from moe_jax.ops.tuning import Entry
from tests.ops.harness import DATA, normal, weight

X, W = normal(0, 4, 128), weight(1, 128, 128)
LOGITS = jax.ShapeDtypeStruct((8, 64), jnp.float32)
UNTESTED_HOPPER = "NVIDIA H20"
needs_hopper = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="jax is too old")


@pytest.fixture(autouse=True)
def user_file(tmp_path, monkeypatch):
    file = tmp_path / "config" / "tuning.json"
    monkeypatch.setenv("MOE_JAX_TUNING", str(file))
    with jax.default_device(jax.devices("cpu")[0]):
        yield file


def taken(*args, **kwargs):
    [choice] = mj.explain(*args, **kwargs)
    return choice


def lowered(fn, *args, platform="cpu", device_kind=None):
    device = device_kind and jax.sharding.AbstractDevice(
        device_kind, 1, "gpu" if platform == "cuda" else platform
    )
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(lambda *xs: fn(*xs)).trace(*args)
        return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def route(logits, **how):
    return mj.route(logits, 2, **how).weights


@pytest.mark.parametrize(
    ("platform", "device_kind", "implementation"),
    [
        ("cpu", "cpu", "native"),
        ("tpu", "TPU v6 lite", "pallas"),
        ("cuda", UNTESTED_HOPPER, "xla"),
        ("cuda", "NVIDIA A100-SXM4-80GB", "xla"),
        ("rocm", "AMD Instinct MI300X", "xla"),
    ],
)
def test_none_chooses_for_the_platform_compiled_for(platform, device_kind, implementation):
    assert taken(route, LOGITS, device_kind=device_kind).implementation == implementation
    text = lowered(route, LOGITS, platform=platform, device_kind=device_kind)
    assert f"route_{implementation}" in text


@needs_hopper
def test_hopper_takes_a_kernel_once_the_table_says_so():
    choice = taken(route, LOGITS, device_kind=UNTESTED_HOPPER)
    assert "moe-jax tune" in choice.reason
    with mj.tuning.override(Entry("NVIDIA H20*", "route", choice.regime, "pallas")):
        text = lowered(route, LOGITS, platform="cuda", device_kind=UNTESTED_HOPPER)
    assert "mosaic_gpu" in text


def test_one_platforms_refusal_does_not_break_another():
    w = weight(1, 128, 128, kind="fp8")
    choice = taken(mj.matmul, X, w)
    assert choice.implementation == "xla" and "fp8" in choice.reason
    with pytest.raises(ValueError, match=r"matmul cannot use implementation='native' .*fp8"):
        mj.matmul(X, w, implementation="native")
    assert "matmul_pallas" in lowered(mj.matmul, X, w, platform="tpu", device_kind="TPU v6 lite")


@pytest.mark.parametrize("implementation", ["native", "pallas"])
def test_a_name_never_falls_back(implementation):
    named = functools.partial(route, implementation=implementation)
    with pytest.raises(ValueError, match="on NVIDIA A100: it has no kernels"):
        lowered(named, LOGITS, platform="cuda", device_kind="NVIDIA A100")


def test_without_the_native_library(monkeypatch):
    monkeypatch.setattr(native, "unavailable", lambda: "it was not built")
    assert taken(mj.matmul, X, W).reason == "native refuses the call: it was not built"
    assert mj.pack(weight(1, 8, 8, kind="int8")).layout == "plain"


def test_explain_lists_every_op_in_a_function():
    def block(x):
        y = jax.lax.scan(lambda x, _: (mj.matmul(x, W), None), x, length=2)[0]
        return route(y, implementation="reference")

    found = [(choice.op, choice.implementation) for choice in mj.explain(jax.jit(block), X)]
    assert found == [("matmul", "native"), ("route", "reference")]


def test_ops_on_a_cpu_import_neither_pallas_nor_flax():
    script = (
        "import sys, jax.numpy as jnp, moe_jax as mj; mj.route(jnp.ones((1, 4)), 2);"
        "assert not {'pallas_kernels', 'jax.experimental.pallas', 'flax'} & set(sys.modules)"
    )
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_an_override_is_read_at_trace_time_and_ends():
    with mj.tuning.override(Entry("cpu", "matmul", "*", "xla")):
        assert "matmul_xla" in lowered(mj.matmul, X, W)
        assert "matmul_native" in lowered(
            functools.partial(mj.matmul, implementation="native"), X, W
        )
    assert "matmul_native" in lowered(mj.matmul, X, W)


def test_stored_entries_replace_their_own_and_keep_others(user_file):
    shipped, regime = mj.tuning.table(), taken(mj.matmul, X, W).regime
    other = Entry("TPU v5", "route", "*", "xla")
    mj.tuning.store([Entry("cpu", "matmul", regime, "xla"), other])
    assert taken(mj.matmul, X, W).implementation == "xla"

    tuned = Entry("cpu", "matmul", regime, "native", {"rows": 8})
    mj.tuning.store([tuned])
    assert mj.tuning.table() == (*shipped, other, tuned)
    assert taken(mj.matmul, X, W).tiles == {"rows": 8}
    assert taken(route, LOGITS, device_kind="TPU v5 lite").implementation == "pallas"
    assert list(user_file.parent.iterdir()) == [mj.tuning.path()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_stays_readable(user_file, encoding):
    user_file.parent.mkdir()
    user_file.write_text((DATA / "tuning_v1.json").read_text(), encoding, newline="\r\n")
    assert mj.tuning.table()[-2:] == (
        Entry("cpu", "matmul", "*", "xla"),
        Entry("NVIDIA H100*", "combine", "decode", "pallas", {"vectors": 2}),
    )


def with_entry(**changes):
    entry = {"device": "cpu", "op": "route", "regime": "*", "implementation": "xla"} | changes
    return json.dumps({"version": 1, "entries": [entry]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "entr', "Unterminated"),
        ("[]", "must be an object"),
        ('{"version": 2, "entries": []}', "version is 2"),
        (with_entry(implementation="fast"), "'fast'"),
        (with_entry(tiles={"rows": "8"}), "tiles"),
        (with_entry(tile={}), "'tile'"),
    ],
)
def test_a_bad_table_is_named_and_left_alone(user_file, text, cause):
    user_file.parent.mkdir()
    user_file.write_text(text)
    for action in (lambda: mj.matmul(X, W), lambda: mj.tuning.store([])):
        with pytest.raises(ValueError, match=f"tuning.json: .*{cause}"):
            action()
    assert user_file.read_text() == text

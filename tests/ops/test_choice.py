import dataclasses
import functools
import json
import os
import pwd
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.measure.attention_cases import MlaAttention, PagedAttention
from moe_jax.measure.cases import MoeFfn, Precision
from moe_jax.ops.backends import native
from moe_jax.ops.core.tuning import Entry
from tests.ops.harness import DATA, needs_pallas, normal, weight

X, W = normal(0, 4, 128), weight(1, 128, 128)
LOGITS = jax.ShapeDtypeStruct((8, 64), jnp.float32)
UNTESTED_HOPPER, TPU = "NVIDIA H20", "TPU v6 lite"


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
        ("tpu", "TPU v6 lite", "xla"),
        ("cuda", UNTESTED_HOPPER, "xla"),
        ("cuda", "NVIDIA A100-SXM4-80GB", "xla"),
        ("rocm", "AMD Instinct MI300X", "xla"),
    ],
)
def test_none_chooses_for_the_platform_compiled_for(platform, device_kind, implementation):
    assert taken(route, LOGITS, device_kind=device_kind).implementation == implementation
    text = lowered(route, LOGITS, platform=platform, device_kind=device_kind)
    assert f"route_{implementation}" in text


@needs_pallas
@pytest.mark.parametrize(
    ("platform", "chip", "other", "launch"),
    [
        ("cuda", UNTESTED_HOPPER, "NVIDIA H800", "mosaic_gpu"),
        ("tpu", TPU, "TPU v5 lite", "tpu_custom_call"),
    ],
)
def test_a_chip_takes_a_kernel_once_it_has_passed_there(platform, chip, other, launch):
    choice = taken(route, LOGITS, device_kind=chip)
    assert "moe-jax tune" in choice.reason
    with mj.tuning.override(passed(chip, choice)):
        assert launch in lowered(route, LOGITS, platform=platform, device_kind=chip)
        assert taken(route, LOGITS, device_kind=other).implementation == "xla"


@pytest.mark.parametrize("chip", [UNTESTED_HOPPER, TPU])
def test_no_entry_unlocks_a_kernel_on_too_old_a_jax(chip, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with mj.tuning.override(Entry("*", "*", "*", "pallas")):
        choice = taken(route, LOGITS, device_kind=chip)
        assert mj.pack(weight(1, 130, 130, kind="int8"), device_kind=chip).layout == "plain"
    assert choice.implementation == "xla" and "need jax 0.11.2" in choice.reason
    with pytest.raises(ValueError, match=r"need jax 0\.11\.2"):
        taken(route, LOGITS, device_kind=chip, implementation="pallas")


def passed(chip, choice):
    return Entry(chip, choice.op, choice.regime, "pallas", form=choice.form)


def choice_for(case, chip):
    operands = jax.eval_shape(lambda: case.operands(jax.random.key(0), chip))
    return taken(case.call, *operands, implementation=None, device_kind=chip)


MLA = MlaAttention(heads=16, lengths=(70, 9))
GQA = PagedAttention(heads=8, kv_heads=2, head_size=128, lengths=(70, 9))
EXPERTS = MoeFfn(
    tokens=2, hidden=256, width=256, experts=4, top_k=2, precision=Precision("int4", 32, 32)
)


@needs_pallas
@pytest.mark.parametrize("chip", [UNTESTED_HOPPER, TPU])
@pytest.mark.parametrize(
    ("tested", "change", "implementation"),
    [
        (MLA, {"lengths": (5, 500, 3), "heads": 20}, "pallas"),
        (MLA, {"page_size": 16}, "xla"),
        (MLA, {"latent": 256}, "xla"),
        (GQA, {"head_size": 192, "value_size": 128}, "xla"),
        (GQA, {"kv_heads": 1}, "xla"),
        (EXPERTS, {"precision": Precision("int4", 32, 128)}, "xla"),
        (EXPERTS, {"precision": Precision("int4", 64, 32)}, "xla"),
        (EXPERTS, {"dtype": "float32"}, "xla"),
    ],
)
def test_an_entry_unlocks_only_the_form_that_passed(chip, tested, change, implementation):
    with mj.tuning.override(Entry("*", "*", "*", "pallas")):
        entry = passed(chip, choice_for(tested, chip))
    with mj.tuning.override(entry):
        assert choice_for(tested, chip).implementation == "pallas"
        changed = choice_for(dataclasses.replace(tested, **change), chip)
    assert changed.regime is not None, changed.reason
    assert changed.implementation == implementation


@needs_pallas
@pytest.mark.parametrize(("chip", "layout"), [(UNTESTED_HOPPER, "hopper"), (TPU, "tpu")])
def test_weights_are_packed_only_for_a_kernel_that_will_read_them(chip, layout):
    def layouts():
        block = abstract_model("granite-3.1-1b-a400m", quantize="int4", device_kind=chip).blocks[0]
        return block.ffn.down.get_value().layout, block.attention.out.kernel.get_value().layout

    with mj.tuning.override(Entry("*", "*", "*", "pallas")):
        entry = passed(chip, choice_for(EXPERTS, chip))
    w = weight(1, 130, 130, kind="int4", group_size=32)
    for_xla = "plain" if chip == TPU else "xla_gpu"
    assert layouts() == (for_xla, for_xla)
    assert mj.pack(w, device_kind=chip).layout == "plain"
    assert mj.pack(w, device_kind=chip, implementation="pallas").layout == layout
    with mj.tuning.override(entry):
        assert mj.pack(w, device_kind=chip).layout == layout
        assert layouts() == ("plain" if chip == TPU else layout, for_xla)  # No padding.
        with mj.tuning.override(Entry("*", "moe_ffn", "*", "xla")):
            assert mj.pack(w, device_kind=chip).layout == "plain"


@needs_pallas
def test_one_platforms_refusal_does_not_break_another():
    w = weight(1, 128, 128, kind="fp8")
    with pytest.raises(ValueError, match=r"matmul cannot use implementation='pallas' .*fp8"):
        mj.explain(mj.matmul, X, w, implementation="pallas", device_kind="NVIDIA H100")
    with mj.tuning.override(Entry(TPU, "matmul", "*", "pallas")):
        assert "matmul_pallas" in lowered(mj.matmul, X, w, platform="tpu", device_kind=TPU)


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
    assert list(user_file.parent.iterdir()) == [mj.tuning.path()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_stays_readable(user_file, encoding):
    user_file.parent.mkdir()
    user_file.write_text((DATA / "tuning_v1.json").read_text(), encoding, newline="\r\n")
    assert mj.tuning.table()[-2:] == (
        Entry("cpu", "matmul", "*", "xla"),
        Entry("NVIDIA H100*", "combine", "decode", "pallas", {"vectors": 2}),
    )


def test_version_2_stays_readable(user_file):
    user_file.parent.mkdir()
    user_file.write_text((DATA / "tuning_v2.json").read_text())
    assert mj.tuning.table()[-2:] == (
        Entry("cpu", "matmul", "*", "xla"),
        Entry("NVIDIA H20", "combine", "decode", "pallas", {"vectors": 2}, "bfloat16, float32"),
    )


@needs_pallas
def test_what_tune_stored_in_version_1_unlocks_what_it_had_tested(user_file):
    regimes = {"mla_attention": "decode", "moe_ffn": "int4 grouped decode"}
    tuned = {"device": UNTESTED_HOPPER, "implementation": "pallas", "tiles": {"least_share": 8}}
    entries = [tuned | {"op": op, "regime": regime} for op, regime in regimes.items()]
    user_file.parent.mkdir()
    user_file.write_text(json.dumps({"version": 1, "entries": entries}))
    tested = [MLA, dataclasses.replace(EXPERTS, precision=Precision("int4", 32, 128))]
    untested = [dataclasses.replace(MLA, page_size=16), EXPERTS]
    for _ in ("as version 1", "as rewritten"):
        choices = [choice_for(case, UNTESTED_HOPPER) for case in tested + untested]
        assert [c.implementation for c in choices] == ["pallas", "pallas", "xla", "xla"]
        assert choices[0].tiles == {"least_share": 8}
        mj.tuning.store([])


@pytest.fixture
def default_folder(monkeypatch):
    monkeypatch.delenv("MOE_JAX_TUNING")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


@pytest.mark.parametrize("home", ["no folder", "locked", "unknown"])
def test_ops_need_no_home(home, default_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)
    if home == "locked":
        (tmp_path / home).mkdir(mode=0)
        monkeypatch.setenv("HOME", str(tmp_path / home))
    if home == "unknown":
        monkeypatch.delenv("HOME")
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert mj.route(jnp.float32([[0, 2, 1]]), 1).experts.tolist() == [[1]]


def test_storing_without_a_home_says_what_to_do(default_folder, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)
    with pytest.raises(OSError, match=r"cannot write the tuning table .*MOE_JAX_TUNING"):
        mj.tuning.store([])


def test_the_folder_is_the_same_on_every_system(default_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert mj.tuning.path() == tmp_path / ".config/moe-jax/tuning.json"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    assert mj.tuning.path() == tmp_path / "other/moe-jax/tuning.json"


def with_entry(**changes):
    entry = {"device": "cpu", "op": "route", "regime": "*", "implementation": "xla"} | changes
    return json.dumps({"version": 1, "entries": [entry]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "entr', "Unterminated"),
        ("[]", "must be an object"),
        ('{"version": 3, "entries": []}', "version is 3"),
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

import concurrent.futures
import ctypes
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.native import library
from moe_jax.quant import to_layout
from tests.native.harness import native, normal, weights


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )


def test_the_library_is_built_and_is_the_default():
    assert library.unavailable() is None
    x = np.ones((2, 2), np.float32)
    assert mj.explain(mj.matmul, x, x, device_kind="cpu")[0].implementation == "native"


def test_without_the_library_ops_run_on_xla_and_say_so_once(tmp_path):
    code = """
import numpy as np, moe_jax as mj
for n in (2, 3):
    x = np.ones((n, n), np.float32)
    print(round(mj.matmul(x, mj.pack(mj.quantize(x, "int8", axis=0)))[0, 0].item()))
"""
    result = run_python(code, MOE_JAX_NATIVE_LIBRARY=str(tmp_path / "missing.so"))
    assert result.stdout.split() == ["2", "3"]
    assert result.stderr.count("slower XLA") == 1


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    monkeypatch.setenv("MOE_JAX_INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match="no instruction set 'mmx'"):
        library.unavailable.__wrapped__()


def test_every_instruction_set_gives_the_known_answers():
    assert not any(map(library.fault, library.instruction_sets()))


@pytest.mark.parametrize(
    ("instruction", "fallback", "subject"),
    [("tdpbssd", "avx512_bf16", "int8"), ("tdpbf16ps", "avx512_bf16", "bfloat16")],
)
def test_a_wrong_kernel_is_passed_over(
    instruction, fallback, subject, tmp_path, monkeypatch, caplog
):
    if not hasattr(ctypes.CDLL(str(library.path())), "moe_jax_break_model"):
        pytest.skip("needs the software models, which `make asan` builds")
    # A copy has made no choice yet.
    monkeypatch.setenv("MOE_JAX_NATIVE_LIBRARY", str(shutil.copy(library.path(), tmp_path)))
    monkeypatch.delenv("MOE_JAX_INSTRUCTION_SET", raising=False)
    copy = library._load.__wrapped__()
    monkeypatch.setattr(library, "_load", lambda: copy)
    copy.moe_jax_break_model(instruction.encode())
    library._choose_instruction_set()
    (warning,) = caplog.messages
    assert f"set {fallback}, because amx failed its test here: its {subject} products" in warning
    with pytest.raises(ValueError, match="amx cannot be used here"):
        library.use_instruction_set("amx")


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_the_packed_layout_reads_back(kind):
    plain = weights(np.random.default_rng(0), (2, 37, 21), kind, group_size=10, packed=False)
    packed = mj.pack(plain)
    assert (packed.layout, packed.shape) == ("cpu", plain.shape)
    jax.tree.map(np.testing.assert_array_equal, to_layout(packed, "plain"), plain)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for huge pages")
@pytest.mark.parametrize("committed", [False, True])
def test_large_packed_weights_start_on_a_huge_page_and_stay_on_their_device(committed):
    plain = weights(np.random.default_rng(0), (2048, 1024), "int8", packed=False)
    plain = jax.device_put(plain, jax.devices()[-1]) if committed else plain
    packed, expected = mj.pack(plain), jax.jit(mj.pack)(plain)
    codes = packed.stored_codes
    assert codes.unsafe_buffer_pointer() % 2**21 == 0
    assert (codes.devices(), codes.committed) == (plain.stored_codes.devices(), committed)
    jax.tree.map(np.testing.assert_array_equal, packed, expected)


def test_calls_from_many_threads_share_the_pool():
    rng = np.random.default_rng(0)
    w, inputs = weights(rng, (64, 512), "int8"), normal(rng, (8, 3, 64))
    product = native(mj.matmul)
    expected = [np.asarray(product(x, w)) for x in inputs]

    def repeat(index):
        return all(np.array_equal(product(inputs[index], w), expected[index]) for _ in range(200))

    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as threads:
        assert all(threads.map(repeat, range(len(inputs))))

import concurrent.futures
import os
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


@pytest.mark.parametrize("kind", ["int8", "int4"])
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

"""KTransformers' packed bytes and CANN's NZ layout, against what those projects wrote."""

import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.compat import from_nz, kt_pack, kt_unpack, to_nz
from tests.ops.harness import DATA


@pytest.mark.parametrize(("kind", "largest"), [("int4", 7), ("int8", 127)])
def test_ktransformers_bytes(kind, largest):
    data = np.load(DATA / "kt_packing.npz")
    weights, packed = data["weights"], data[kind].tobytes()
    assert kt_pack(weights, kind) == packed
    unpacked = kt_unpack(packed, weights.shape, kind)
    step = np.abs(weights).max(axis=1) / largest
    assert (np.abs(mj.dequantize(unpacked) - weights.T) <= 0.50001 * step).all()
    row = 1 if kind == "int4" else 0  # Its scale is 1, and it holds ties.
    assert unpacked.codes[:6, row].tolist() == [largest, 1, 2, 3, -1, -3]


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_zero_rows_and_the_most_negative_code(kind):
    zeros = kt_pack(np.zeros((8, 64), jnp.bfloat16), kind)
    assert not any(zeros)
    lowest = kt_unpack(b"\x80" + zeros[1:], (8, 64), kind).codes
    assert lowest[0, 0] == {"int4": -8, "int8": -128}[kind] and np.count_nonzero(lowest) == 1


@pytest.mark.parametrize(("name", "dtype"), [("w_o", jnp.int8), ("latent_cache", jnp.bfloat16)])
def test_nz_arrays(name, dtype):
    data = np.load(DATA / "mla_post.npz")
    plain, nz = data[name].astype(dtype), data[f"{name}_nz"].astype(dtype)
    np.testing.assert_array_equal(to_nz(plain), nz, strict=True)
    np.testing.assert_array_equal(from_nz(nz), plain, strict=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kt_pack(np.ones((8, 32)), "int4"), r"multiples of \(8, 64\)"),
        (lambda: kt_pack(np.ones((8, 32), int), "int8"), "must be floats"),
        (lambda: kt_pack(np.ones((8, 32)), "fp8"), "kind must be"),
        (lambda: kt_pack(np.full((8, 32), np.nan), "int8"), "row 0 of weights"),
        (lambda: kt_unpack(bytes(287), (8, 32), "int8"), "take 288 bytes, but data has 287"),
        (lambda: kt_unpack(b"", (-8, 32), "int8"), "positive"),
        (lambda: to_nz(np.ones((4, 16), np.int8)), "multiple of 32"),
        (lambda: from_nz(np.ones((2, 4, 16), np.float32)), r"rows, 8\]"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()

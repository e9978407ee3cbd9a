import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax.quant.quantizer import dequantize_columns
from tests.ops.harness import DATA, FLOATS, as_float32, normal, weight

KINDS = ["int8", "int4", "fp8"]
DEVICE_KINDS = ["cpu", "NVIDIA H100", "TPU v6 lite", "NVIDIA A100"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Float32 division on a GPU is not correctly rounded, so exact bits are the CPU's."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def quantize_rows_in_numpy(x, kind, is_grouped, rounding):
    largest = np.float32({"int8": 127, "int4": 7, "fp8": 448}[kind])
    extreme, code = np.abs(x).max(-1, keepdims=True), largest
    if kind == "int4" and is_grouped:
        extreme, code = np.where(x.min(-1, keepdims=True) == -extreme, -extreme, extreme), -8
    if rounding == "even":
        scaled, scales = x * (code / extreme), 1 / (code / extreme)
    else:
        scaled, scales = x / (extreme / code), extreme / code
    scaled = scaled.clip(min(code, -largest), largest).astype(np.float64)
    if kind == "fp8":
        return as_float32(scaled.astype(jnp.float8_e4m3fn)), scales
    away = np.trunc(scaled + np.copysign(0.5, scaled))
    return np.rint(scaled) if rounding == "even" else away, scales


@pytest.mark.essential
@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize(
    ("kind", "group_size"), [("int8", None), ("int4", None), ("int4", 24), ("fp8", 24)]
)
def test_bits_match_numpy_under_jit(kind, group_size, rounding):
    x = normal(0, 2000, 64)
    options = {"axis": 1, "group_size": group_size, "rounding": rounding}
    q = jax.jit(lambda x: mj.quantize(x, kind, **options))(x)
    parts = np.split(x, range(group_size or 64, 64, group_size or 64), axis=1)
    results = [quantize_rows_in_numpy(part, kind, group_size, rounding) for part in parts]
    codes, scales = (np.hstack(pieces) for pieces in zip(*results, strict=True))
    np.testing.assert_array_equal(as_float32(q.codes), codes)
    np.testing.assert_array_equal(q.scales, scales)


@pytest.mark.essential
def test_cann_vectors():
    data = np.load(DATA / "mla_post.npz")
    q = jax.jit(lambda x: mj.quantize(x, "int8", axis=-1))(data["values"].astype(jnp.bfloat16))
    np.testing.assert_array_equal(q.codes, data["values_int8"])
    np.testing.assert_array_equal(q.scales[:, 0], data["values_scales"])


@pytest.mark.essential
@pytest.mark.parametrize(
    ("kind", "rounding", "values", "codes"),
    [
        ("int8", "even", [127, 0.9, -0.9, 1.6], [127, 1, -1, 2]),
        ("int8", "even", [127, 0.5, 1.5, -2.5], [127, 0, 2, -2]),
        ("int8", "away", [127, 0.5, 1.5, -2.5], [127, 1, 2, -3]),
        ("fp8", "even", [448, 17, 19, -21], [448, 16, 20, -20]),
        ("fp8", "away", [448, 17, 19, -21], [448, 18, 20, -22]),
    ],
)
def test_rounding(kind, rounding, values, codes):
    q = mj.quantize(np.array(values, np.float32), kind, axis=0, rounding=rounding)
    assert as_float32(q.codes).tolist() == codes


@pytest.mark.essential
@pytest.mark.parametrize("kind", KINDS)
def test_special_rows(kind):
    x = np.tile(np.float32([[1, -1]]), (6, 4096))  # Long, since a float maximum then drops NaN.
    x[0], x[1], x[2], x[3, 5000], x[4, 5000] = 0, 2.0**-101, 3e38, np.nan, np.inf
    q = mj.quantize(x, kind, axis=-1)
    values = np.asarray(mj.dequantize(q))
    assert not as_float32(q.codes)[:2].any() and np.isfinite(np.asarray(q.scales)[:2]).all()
    assert not np.isfinite(values[3:5]).any()
    np.testing.assert_allclose(values[[2, 5]], x[[2, 5]], rtol=1e-6)


def test_partial_last_group():
    codes = np.ones((576, 128), jnp.float8_e4m3fn)
    scales = np.tile(np.arange(1.0, 6)[:, None], 128)
    values = mj.dequantize(mj.QArray.from_codes(codes, scales, "fp8", axis=0, group_size=128))
    np.testing.assert_array_equal(values, np.repeat(scales, 128, axis=0)[:576])


@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    axis=st.integers(0, 2),
    kind=st.sampled_from(KINDS),
    group_size=st.none() | st.integers(1, 12),
    dtype=st.sampled_from(FLOATS),
)
def test_round_trip(shape, axis, kind, group_size, dtype):
    x, axis = normal(0, *shape, dtype=dtype), axis % len(shape)
    q = mj.quantize(x, kind, axis=axis, group_size=group_size)
    assert (q.shape, q.codes.shape, q.axis) == (x.shape, x.shape, axis - len(shape))
    assert q.scales.shape[axis] == -(-shape[axis] // (group_size or shape[axis]))
    step = {"int8": 1 / 254, "int4": 1 / 8, "fp8": 1 / 16}[kind] * np.abs(as_float32(x)).max()
    np.testing.assert_allclose(mj.dequantize(q), as_float32(x), rtol=1e-6, atol=step)


def test_int4_takes_half_a_byte_and_holds_every_code():
    codes = np.tile(np.arange(-8, 8)[:, None], (16, 64))
    q = mj.QArray.from_codes(codes, np.ones((1, 64)), "int4", axis=0)
    np.testing.assert_array_equal(q.codes, codes)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(q)) == q.nbytes == codes.size // 2 + 4 * 64


def test_vmap_adds_and_removes_leading_axes():
    x = normal(0, 3, 5, 4)
    q = jax.vmap(lambda x: mj.quantize(x, "int4", axis=0, group_size=2))(x)
    assert q.shape == x.shape
    expected = mj.dequantize(mj.quantize(x, "int4", axis=1, group_size=2))
    np.testing.assert_array_equal(jax.vmap(mj.dequantize)(q), expected)


@pytest.mark.parametrize("device_kind", DEVICE_KINDS)
@pytest.mark.parametrize(("kind", "group_size"), [("int8", None), ("int4", 32), ("fp8", 128)])
@mj.tuning.override(mj.tuning.Entry("[NT]*", "*", "*", "pallas"))  # for the kernels' layouts
def test_pack_keeps_values_and_leading_axes(device_kind, kind, group_size):
    w = weight(0, 2, 131, 133, kind=kind, group_size=group_size)
    packed = mj.pack(w, device_kind=device_kind)
    second = jax.tree.map(lambda leaf: np.asarray(leaf)[1], packed)
    codes, scales = jax.jit(lambda q: (q.codes, q.scales))(second)
    np.testing.assert_array_equal(as_float32(codes), as_float32(w.codes)[1])
    np.testing.assert_array_equal(scales, np.asarray(w.scales)[1])
    abstract = jax.eval_shape(lambda w: mj.pack(w, device_kind=device_kind), w)
    assert (abstract.shape, abstract.layout) == (w.shape, packed.layout)
    assert mj.pack(packed, device_kind=device_kind) is packed


@pytest.mark.parametrize("device_kind", DEVICE_KINDS)
@pytest.mark.parametrize(("kind", "group_size"), [("int8", None), ("int4", 32), ("fp8", 128)])
@mj.tuning.override(mj.tuning.Entry("[NT]*", "*", "*", "pallas"))
def test_columns_are_read_from_any_layout(device_kind, kind, group_size):
    w = weight(0, 131, 133, kind=kind, group_size=group_size)
    indices = np.array([[132, 0, 17], [-1, 64, 133]])
    expected = np.asarray(mj.dequantize(w, jnp.float32)).T[indices % 133]
    expected[1, [0, 2]] = 0
    columns = jax.jit(dequantize_columns)(mj.pack(w, device_kind=device_kind), indices)
    np.testing.assert_array_equal(columns, expected)

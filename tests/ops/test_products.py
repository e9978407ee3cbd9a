import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import moe_jax as mj
from tests.ops.harness import (
    DATA,
    FLOATS,
    REQUANTIZED,
    Runner,
    as_float32,
    assert_close,
    normal,
    random_routing,
    weight,
)

# The weights' kind and group size, and the activations' group.
RECIPES = {
    "bfloat16": ("bfloat16", None, None),
    "int8": ("int8", None, None),
    "grouped_int8": ("int8", 128, 128),
    "grouped_int4": ("int4", 32, 128),
}
kinds = st.sampled_from(["int4", "int8", *FLOATS])
groups = st.sampled_from([None, 4, 7, 32, 48, 128])


def recipes(*names):
    values = [RECIPES[name] for name in names]
    return pytest.mark.parametrize(("kind", "group_size", "activation_group"), values, ids=names)


def exact(codes, kind="int8", axis=-2):
    ones = np.ones_like(np.sum(codes, axis, keepdims=True))
    return mj.QArray.from_codes(codes, ones, kind, axis=axis)


@pytest.mark.parametrize(("kind", "lowest"), [("int8", -128), ("int4", -8)])
@pytest.mark.essential
def test_integer_products_are_exact(every, kind, lowest):
    """Running sums pass 2^24 and come back, so accumulating in float32 would show."""
    rng = np.random.default_rng(0)
    x = rng.integers(-128, -100, (3, 4096))
    w = rng.integers(lowest, lowest * 3 // 4, (4096, 128))
    x[0], w[:, 0], w[2048:, 1:] = -128, lowest, -1 - w[2048:, 1:]
    y = every(mj.matmul, exact(x, axis=-1), every.pack(exact(w, kind)))
    np.testing.assert_array_equal(y, (x @ w).astype(np.float32))


def test_longest_exact_sum(quick):
    x, w = np.full((1, 131_071), -128), np.full((131_071, 1), -128)
    assert quick(mj.matmul, exact(x, axis=-1), exact(w)) == np.float32(131_071 * 128 * 128)


def test_reference_with_unequal_groups_against_numpy():
    x, w = normal(0, 3, 50), weight(1, 50, 5, kind="int4", group_size=12)
    rounded = mj.dequantize(mj.quantize(x, "int8", axis=-1, group_size=8))
    expected = np.float64(rounded) @ np.float64(mj.dequantize(w))
    y = mj.matmul(x, w, activation_group=8, implementation="reference")
    assert_close(y, expected.astype(np.float32))


def test_a_bad_row_spoils_only_itself(every):
    x = normal(0, 5, 256)
    x[0], x[1, 200], x[2, 3] = 0, np.nan, np.inf
    y = np.asarray(every(mj.matmul, x, weight(1, 256, 128, kind="int8")))
    assert not y[0].any() and not np.isfinite(y[1:3]).any() and np.isfinite(y[3:]).all()


def test_matmul_keeps_leading_axes_and_takes_an_output_dtype(run):
    x, w = normal(0, 2, 3, 130, dtype="bfloat16"), weight(1, 130, 70, kind="int8")
    y = run.check(mj.matmul, x, w, out_dtype=jnp.float32)
    assert (y.shape, y.dtype) == ((2, 3, 70), jnp.float32)


@pytest.mark.parametrize("device_kind", ["cpu", "NVIDIA H100", "TPU v6 lite"])
def test_every_implementation_takes_every_layout(run, device_kind):
    x, w = normal(0, 5, 160), weight(1, 2, 160, 130, kind="int4", group_size=32)
    sizes = np.array([2, 3])
    kernels = "native" if device_kind == "cpu" else "pallas"
    packed = mj.pack(w, device_kind=device_kind, implementation=kernels)
    y = run(mj.grouped_matmul, x, packed, sizes)
    assert_close(y, mj.grouped_matmul(x, w, sizes, implementation="reference"), run.group_tolerance)


@pytest.mark.parametrize(("rows", "group_size"), [(3, 128), (3, None), (70, 128)])
def test_fp8_weights_multiply_unquantized_activations(rows, group_size):
    x, w = normal(0, rows, 1100), weight(1, 1100, 1000, kind="fp8", group_size=group_size)
    assert_close(mj.matmul(x, w), x @ np.asarray(mj.dequantize(w)))


def test_fp8_experts():
    w = weight(1, 3, 130, 130, kind="fp8", group_size=128)
    Runner("xla").check(mj.moe_ffn, normal(0, 4, 130), random_routing(2, 4, 2, 3), w, w, w)


@recipes("bfloat16", "grouped_int8")
def test_grouped_matmul_with_many_rows(run, kind, group_size, activation_group):
    sizes = [70, 0, 1, 75]
    x = normal(0, sum(sizes) + 2, 384, dtype="bfloat16")
    w = run.pack(weight(1, 4, 384, 136, kind=kind, group_size=group_size))
    run.check(mj.grouped_matmul, x, w, np.array(sizes), activation_group=activation_group)


@pytest.mark.essential
def test_unused_experts_and_rows_may_hold_nan(every):
    x = np.float32([1, 2, np.nan, np.nan])[:, None] * np.ones(128, np.float32)
    w = np.float32([10, np.nan, 1000])[:, None, None] * np.eye(128, dtype=np.float32)
    y = every(mj.grouped_matmul, x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), [1, 0, 1])
    np.testing.assert_array_equal(as_float32(y), np.tile([[10], [2000], [0], [0]], 128))


def test_wild_group_sizes_are_clamped(quick):
    x, w = normal(0, 4, 128), weight(1, 3, 128, 128)
    for sizes in ([-5, 2, 2**31 - 1], [2**31 - 1] * 3, [0, 0, 0]):
        quick.check(mj.grouped_matmul, x, w, np.array(sizes))


@recipes("bfloat16", "grouped_int8", "grouped_int4")
def test_moe_ffn(run, kind, group_size, activation_group):
    shapes = [(3, 128, 256), (3, 128, 256), (3, 256, 128)]
    ws = [run.pack(weight(i, *s, kind=kind, group_size=group_size)) for i, s in enumerate(shapes)]
    x, routing = normal(3, 4, 128, dtype="bfloat16"), random_routing(4, 4, 2, 3)
    run.check(mj.moe_ffn, x, routing, *ws, activation_group=activation_group)


@pytest.mark.parametrize("kind", ["float32", "int8"])
@pytest.mark.essential
def test_moe_ffn_skips_padding(every, kind):
    """Expert e gives silu(x) * x times 10, NaN or 1000."""
    identity = np.tile(np.eye(128, dtype=np.float32), (3, 1, 1))
    ws = [identity, identity, identity * np.float32([10, np.nan, 1000])[:, None, None]]
    ws = [mj.quantize(w, kind, axis=-2) if kind == "int8" else w for w in ws]
    x = np.float32([1, 2, np.nan, np.nan])[:, None] * np.ones(128, np.float32)
    experts = np.array([[0, -1], [3, 2], [-1, -1], [2**31 - 1, -(2**31)]])
    weights = np.float32([[0.5, np.nan], [np.inf, 2], [1, 1], [np.nan, 1]])
    y = every(mj.moe_ffn, x, mj.Routing(experts, weights), *ws)
    expected = [5 / (1 + np.exp(-1)), 8000 / (1 + np.exp(-2)), 0, 0]
    np.testing.assert_allclose(y, np.tile(np.array(expected)[:, None], 128), rtol=1e-5)


def test_moe_ffn_equals_its_parts():
    gate, up = (weight(i, 4, 24, 20, kind="int8") for i in range(2))
    x, routing, down = normal(2, 7, 24), random_routing(3, 7, 2, 4), weight(4, 4, 20, 24)
    moved = mj.dispatch(x, routing.experts, 4, quantize="int8")
    g, u = (mj.grouped_matmul(moved.rows, w, moved.group_sizes) for w in (gate, up))
    y = mj.grouped_matmul(jax.nn.silu(g) * u, down, moved.group_sizes)
    assert_close(mj.moe_ffn(x, routing, gate, up, down), mj.combine(y, moved, routing.weights))


@pytest.mark.essential
def test_cann_vectors_from_the_values_on(every):
    data = np.load(DATA / "mla_post.npz")
    accumulator = every(mj.matmul, exact(data["values_int8"], axis=-1), exact(data["w_o"]))
    np.testing.assert_array_equal(accumulator, data["accumulator"])
    w_o = mj.QArray.from_codes(data["w_o"], data["w_o_scales"][None], "int8", axis=0)
    output = every(mj.matmul, data["values"].astype(jnp.bfloat16), w_o)
    np.testing.assert_array_equal(as_float32(output), data["output"])


@pytest.mark.essential
def test_post_projection_on_cann_vectors(every):
    data = np.load(DATA / "mla_post.npz")
    w_o = mj.QArray.from_codes(data["w_o"], data["w_o_scales"][None], "int8", axis=0)

    def project(*args, implementation):
        return jax.jit(lambda *xs: mj.post_projection(*xs, implementation=implementation))(*args)

    output = every(project, data["attention"], data["w_uv"].astype(jnp.bfloat16), w_o)
    assert output.dtype == jnp.bfloat16
    np.testing.assert_array_equal(as_float32(output), data["output"])


def test_post_projection_rounds_its_input_under_jit(quick):
    attention, w = np.float32([[[257, -256]]]), np.ones((1, 2, 1), jnp.bfloat16)
    project = jax.jit(mj.post_projection, static_argnames="implementation")
    assert quick(project, attention, w, w[0, :1]) == 0


@recipes("bfloat16", "int8", "grouped_int8")
def test_post_projection(run, kind, group_size, activation_group):
    attention, w_uv = normal(0, 5, 4, 512), weight(1, 4, 512, 128, kind="bfloat16")
    w_o = run.pack(weight(2, 512, 200, kind=kind, group_size=group_size))
    run.check(mj.post_projection, attention, w_uv, w_o, activation_group=activation_group)


@seed(0)
@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 150), st.integers(1, 70)),
    dtype=st.sampled_from(FLOATS),
    kind=kinds,
    group_size=groups,
    activation_group=groups,
)
def test_matmul_on_odd_shapes(quick, sizes, dtype, kind, group_size, activation_group):
    x, w = (
        normal(0, *sizes[:2], dtype=dtype),
        weight(1, *sizes[1:], kind=kind, group_size=group_size),
    )
    quick.check(mj.matmul, x, w, activation_group=activation_group)


@seed(1)
@given(
    sizes=st.lists(st.integers(0, 20), min_size=1, max_size=6),
    shape=st.tuples(st.integers(1, 150), st.integers(1, 70)),
    dtype=st.sampled_from(FLOATS),
    kind=kinds,
    group_size=groups,
    activation_group=groups,
)
def test_grouped_matmul_on_odd_shapes(
    quick, sizes, shape, dtype, kind, group_size, activation_group
):
    x = normal(0, sum(sizes) + 1, shape[0], dtype=dtype)
    w = weight(1, len(sizes), *shape, kind=kind, group_size=group_size)
    quick.check(mj.grouped_matmul, x, w, np.array(sizes), activation_group=activation_group)


@seed(2)
@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 3), st.integers(1, 6)),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from(FLOATS),
    kinds=st.tuples(kinds, kinds, kinds),
    group=groups,
)
def test_moe_ffn_on_odd_shapes(quick, sizes, shape, dtype, kinds, group):
    ws = [
        weight(i, sizes[2], *(shape[::-1] if i == 2 else shape), kind=kind, group_size=group)
        for i, kind in enumerate(kinds)
    ]
    x, routing = normal(3, sizes[0], shape[0], dtype=dtype), random_routing(4, *sizes)
    tolerance = None if kinds[2] in FLOATS else REQUANTIZED
    quick.check(mj.moe_ffn, x, routing, *ws, activation_group=group, tolerance=tolerance)


@seed(3)
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (9, 5, 70, 20, 50))),
    dtype=st.sampled_from(FLOATS),
    kinds=st.tuples(kinds, kinds),
    group=groups,
)
def test_post_projection_on_odd_shapes(quick, sizes, dtype, kinds, group):
    tokens, heads, latent, value, hidden = sizes
    quick.check(
        mj.post_projection,
        normal(0, tokens, heads, latent, dtype=dtype),
        weight(1, heads, latent, value, kind=kinds[0], group_size=group),
        weight(2, heads * value, hidden, kind=kinds[1], group_size=group),
        activation_group=group,
        tolerance=None if kinds[1] in FLOATS else REQUANTIZED,
    )


def test_the_hidden_activations_may_exceed_float16(every):
    x, gate = np.eye(1, 128, dtype=np.float16), np.full((1, 128, 128), 512, np.float16)
    down = np.full((1, 128, 128), 2**-12, np.float16)
    routing = mj.Routing(np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))
    assert (np.asarray(every(mj.moe_ffn, x, routing, gate, gate, down)) == 2**13).all()

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from tests.native import harness
from tests.native.harness import WILD, assert_matches_reference, native, normal, weights

# Streamed, tiled and expanded paths, every tile height, and more rows than one block or wave.
GROUP_SIZES = np.array([1, 2, 3, 0, 4, 5, 7, 8, 16, 17, 19, 20, 520], np.int32)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "weight_group", "activation_group", "packed"),
    [
        ("int8", 300, 150, 128, 128, True),
        ("int8", 37, 67, 5, 3, False),
        ("int8", 1, 1, None, None, True),
        # Several passes along the inputs, which cut some groups and end inside a line.
        ("int8", 2500, 70, 1101, None, True),
        ("int4", 4500, 17, None, 2077, True),
        ("int4", 2100, 70, 32, 32, True),
        ("int4", 200, 81, 32, 128, True),
        ("int4", 77, 70, None, 50, False),
        # Groups of 32, whose loops are unrolled.
        ("int8", 1088, 150, 32, 32, True),
        ("int4", 608, 33, 32, 64, True),
        ("fp8", 300, 150, 128, None, True),
        ("fp8", 601, 19, 299, None, False),
        ("float32", 270, 149, None, None, False),
        ("bfloat16", 9, 35, None, None, False),
        ("float16", 17, 3, None, None, False),
    ],
)
def test_every_tile_shape(kind, inputs, outputs, weight_group, activation_group, packed):
    rng = np.random.default_rng(0)
    x = normal(rng, (GROUP_SIZES.sum() + 3, inputs))
    w = weights(rng, (len(GROUP_SIZES), inputs, outputs), kind, weight_group, packed)
    assert_matches_reference(
        mj.grouped_matmul, x, w, GROUP_SIZES, activation_group=activation_group, tolerance=2e-6
    )


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "group"),
    [("bfloat16", 301, 150, None), ("bfloat16", 64, 7, None), ("fp8", 300, 90, 128)],
)
def test_bfloat16_rows(kind, inputs, outputs, group):
    """These meet bfloat16 instructions where there are any."""
    rng = np.random.default_rng(0)
    sizes = np.int32([1, 7, 0, 13, 16, 17, 50])
    x = normal(rng, (sizes.sum(), inputs), jnp.bfloat16)
    w = weights(rng, (len(sizes), inputs, outputs), kind, group)
    assert_matches_reference(mj.grouped_matmul, x, w, sizes, out_dtype=jnp.float32, tolerance=2e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_every_fp8_code_has_its_value(dtype):
    codes = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)[None]
    w = harness.quantized(codes, np.ones((1, 256), np.float32), "fp8", None, True)
    product = native(mj.matmul, out_dtype=jnp.float32)
    for actual in harness.on_each_instruction_set(product, np.ones((1, 1), dtype), w):
        np.testing.assert_array_equal(actual, codes.astype(np.float32))


@pytest.mark.parametrize(("kind", "limit"), [("int8", 128), ("int4", 8)])
def test_extreme_codes_multiply_exactly(kind, limit):
    rng = np.random.default_rng(0)
    sizes, inputs, outputs = np.array([1, 2, 5, 9, 20], np.int32), 5000, 64
    x = rng.choice([-128, 127], (sizes.sum(), inputs)).astype(np.int8)
    codes = rng.choice([-limit, limit - 1], (len(sizes), inputs, outputs)).astype(np.int8)
    x[np.cumsum(sizes) - 1], codes[..., 0], codes[..., 1] = -128, -limit, limit - 1
    w = harness.quantized(codes, np.ones((len(sizes), 1, outputs), np.float32), kind, None, True)
    rows = mj.QArray.from_codes(x, np.ones((len(x), 1)), "int8", axis=-1)
    expected = np.einsum("mi,mio->mo", x.astype(np.int64), np.repeat(codes, sizes, axis=0))
    for actual in harness.on_each_instruction_set(native(mj.grouped_matmul), rows, w, sizes):
        np.testing.assert_array_equal(actual, expected.astype(np.float32))


def test_every_pair_of_activations_multiplies_exactly():
    """x86's byte multiply saturates once neighbours add up to over 128 in size."""
    values = np.arange(-128, 128, dtype=np.int8)
    pairs = np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)
    x = np.random.default_rng(0).permutation(pairs).reshape(-1, 128)
    codes = np.tile(np.int8([[127, -128, 127, -128], [127, -128, -128, 127]]), (64, 1))
    w = harness.quantized(codes, np.ones((1, 4), np.float32), "int8", None, True)
    rows = mj.QArray.from_codes(x, np.ones((len(x), 1)), "int8", axis=-1)
    for actual in harness.on_each_instruction_set(native(mj.matmul), rows, w):
        np.testing.assert_array_equal(actual, x.astype(np.int64) @ codes)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_decode_streams_several_panels_at_once(kind):
    rng = np.random.default_rng(0)
    x, w = normal(rng, (3, 70)), weights(rng, (2, 70, 1500), kind, 32)
    assert_matches_reference(mj.grouped_matmul, x, w, np.int32([1, 2]), tolerance=2e-6)


def test_group_sizes_cannot_leave_the_arrays():
    rng = np.random.default_rng(0)
    x, w = normal(rng, (9, 21)), weights(rng, (4, 21, 19), "int8")
    ours, theirs = native(mj.grouped_matmul), harness.reference(mj.grouped_matmul)
    for sizes in rng.choice([*WILD, 0, 2, 5], (20, 4)).astype(np.int32):
        for actual in harness.on_each_instruction_set(ours, x, w, sizes):
            harness.assert_close(actual, theirs(x, w, sizes), 2e-6)


@pytest.mark.parametrize(
    ("tokens", "kinds", "tolerance"),
    [
        # A last-place difference in silu can move a code of the hidden row by one.
        (1, ("int8", "int8", "int8"), 2e-3),
        (400, ("int4", "int8", "int4"), 2e-3),
        (23, ("float32", "bfloat16", "float16"), 2e-6),
    ],
)
def test_moe_ffn_skips_wild_ids(tokens, kinds, tolerance):
    rng = np.random.default_rng(0)
    experts, hidden, width, top_k = 5, 75, 83, 4
    shapes = [(experts, hidden, width), (experts, hidden, width), (experts, width, hidden)]
    matrices = [weights(rng, shape, kind, 32) for shape, kind in zip(shapes, kinds, strict=True)]
    ids = rng.integers(0, experts, (tokens, top_k), np.int32)
    slot_weights = normal(rng, ids.shape)
    ids[:, 1], slot_weights[:, 1] = rng.choice([*WILD, experts], tokens), np.nan
    routing = mj.Routing(ids, slot_weights)
    x = normal(rng, (tokens, hidden))
    assert_matches_reference(mj.moe_ffn, x, routing, *matrices, tolerance=tolerance)


@pytest.mark.parametrize("size", [1, 40, 2**40])
def test_tile_sizes_do_not_change_results(size):
    rng = np.random.default_rng(0)
    gate, down = weights(rng, (3, 40, 50), "int8"), weights(rng, (3, 50, 40), "int8")
    routing = mj.Routing(rng.integers(0, 3, (30, 2), np.int32), normal(rng, (30, 2)))
    arguments = (normal(rng, (30, 40)), routing, gate, gate, down)
    expected = native(mj.moe_ffn)(*arguments)
    tiles = dict.fromkeys(["rows", "columns", "down_columns"], size)
    with mj.tuning.override(mj.tuning.Entry("*", "moe_ffn", "*", "native", tiles)):
        assert mj.explain(mj.moe_ffn, *arguments)[0].tiles == tiles
        harness.assert_close(native(mj.moe_ffn)(*arguments), expected, 1e-6)


def test_post_projection():
    rng = np.random.default_rng(0)
    w_uv, w_o = normal(rng, (3, 41, 19)), weights(rng, (57, 33), "int8")
    attention = normal(rng, (9, 3, 41))
    assert_matches_reference(mj.post_projection, attention, w_uv, w_o, tolerance=2e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_convert_as_numpy_does(dtype):
    narrow = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        # XLA's threads flush float32's subnormals to zero.
        usable = (wide == 0) | ~(np.abs(wide) < np.finfo(np.float32).tiny)
        narrow, wide = narrow[usable], wide[usable]
        ties = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        ties = ties[~(np.abs(ties) < 1e-30)]
        values = np.concatenate([ties, *(np.nextafter(ties, end) for end in (-np.inf, np.inf))])
        values = np.append(values, np.float32([65519, 65520, 1e38, 3.4e38, -np.inf]))
        rounded = values.astype(dtype).astype(np.float32)

    one = np.ones((1, 1), np.float32)
    convert = jax.jit(
        lambda narrow, values: (
            mj.matmul(one, narrow[None], implementation="native"),
            mj.matmul(one, values[None], out_dtype=dtype, implementation="native"),
        )
    )
    for widened, narrowed in harness.on_each_instruction_set(convert, narrow, values):
        np.testing.assert_array_equal(widened[0], wide)
        np.testing.assert_array_equal(np.asarray(narrowed, np.float32)[0], rounded)

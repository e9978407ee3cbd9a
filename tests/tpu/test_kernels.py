"""Paths that need several tiles, blocks or cores, which the shared op suites are too small for."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import moe_jax as mj
from moe_jax.ops import product_gradients
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.choice import interpreting
from pallas_kernels.tpu import interpret
from tests.tpu.cases import with_bfloat16_scales

pytestmark = [pytest.mark.pallas, pytest.mark.timeout(120, method="thread")]
BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    two = functools.partial(interpret.interpret_mode, cores=2)
    monkeypatch.setattr(interpret, "interpret_mode", two)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def both(op, *args, tiles, **options):
    """The results of the kernel and of the reference."""

    def run(implementation):
        results = jax.jit(functools.partial(op, implementation=implementation, **options))(*args)
        return jax.device_get(results)

    with mj.tuning.override(mj.tuning.Entry("*", "*", "*", "pallas", tiles)), interpreting("tpu"):
        return run("pallas"), run("reference")


def assert_close(actual, expected, tolerance):
    """Each row is held to its own largest value, so a row of zeros must be exact."""
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    actual, expected = np.float32(actual), np.float32(expected)
    excess = np.abs(actual - expected) - tolerance * np.abs(expected).max(-1, keepdims=True)
    assert (excess <= 0).all(), f"rows {np.unique(np.argwhere(~(excess <= 0))[:, 0])} differ"


def normal(rng, *shape, dtype=F32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def weight(rng, shape, kind, group=None):
    # Magnitudes differ from row to row, so that a scale taken from the wrong group shows.
    w = normal(rng, *shape) * np.float32(rng.uniform(0.1, 1, (shape[-2], 1)) / shape[-2] ** 0.5)
    if not isinstance(kind, str):
        return w.astype(kind)
    q = mj.quantize(w, kind, axis=-2, group_size=group)
    q = with_bfloat16_scales(q) if group == 32 else q
    return mj.pack(q, device_kind="TPU v6 lite", implementation="pallas")


@pytest.mark.parametrize(
    ("kind", "group", "activation_group", "depth", "window"),
    [
        (F32, None, None, 640, 8),
        ("int8", None, None, 600, 32),
        ("int8", 128, 128, 640, 8),
        ("int8", 512, 64, 1100, 32),
        ("int4", 32, 128, 601, 8),
        ("int4", None, 128, 601, 16),
        ("fp8", 128, None, 600, 32),
    ],
)
def test_grouped_matmul_across_blocks(rng, kind, group, activation_group, depth, window):
    # An expert inside a window, one across two blocks, empty ones, and a block with no rows at all.
    sizes = np.int32([0, 3, 2, 0, 70, 0])
    x, w = normal(rng, 140, depth), weight(rng, (6, depth, 300), kind, group)
    x[sizes.sum() :] = np.nan
    tiles = {"rows": 64, "columns": 256, "window": window, "depth_step": 256}
    results = both(mj.grouped_matmul, x, w, sizes, tiles=tiles, activation_group=activation_group)
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("sizes", [[0, 0, 0], [-5, 2**31 - 1, 2**31 - 1]])
def test_grouped_matmul_with_no_rows_or_too_many(rng, sizes):
    x, w = normal(rng, 40, 128), weight(rng, (3, 128, 128), F32)
    tiles = {"rows": 32, "window": 32}
    assert_close(*both(mj.grouped_matmul, x, w, np.int32(sizes), tiles=tiles), 1e-5)


@pytest.mark.parametrize(
    ("kind", "group", "activation_group"), [("int4", 32, 32), ("int8", None, 64), ("fp8", 16, None)]
)
def test_many_rows_in_short_groups_are_rounded_to_bfloat16(rng, kind, group, activation_group):
    sizes = np.int32([3, 0, 70])
    x, w = normal(rng, 80, 601, dtype=BF16), weight(rng, (3, 601, 200), kind, group)
    tiles = {"rows": 64, "columns": 128, "window": 64, "depth_step": 256}
    options = {"tiles": tiles, "activation_group": activation_group}
    actual, exact = both(mj.grouped_matmul, x, w, sizes, **options)
    assert_close(actual, exact, 2**-6)
    assert (actual != exact).mean() > 0.1  # Exact sums would hardly ever round differently.


def test_float32_activations_are_not_rounded_for_fp8(rng):
    x, w = normal(rng, 40, 256), weight(rng, (256, 128), "fp8", 32)
    assert_close(*both(mj.matmul, x, w, tiles={}), 1e-5)


def gradient_op(op, sizes):
    return functools.partial(apply, op if sizes is None else product_gradients.grouped(op))


@pytest.mark.parametrize(
    ("kind", "group", "shape", "dtype"),
    [
        pytest.param("int4", 32, (601, 520), BF16, marks=pytest.mark.essential),
        ("int8", 32, (512, 100), F32),
        ("int4", None, (201, 100), F32),
        ("fp8", 128, (1100, 130), F32),
        ("int8", 128, (300, 100), F32),
        (F32, None, (300, 520), BF16),
        (F32, None, (256, 200), F32),
    ],
)
def test_transposed_matmul_across_blocks(rng, kind, group, shape, dtype):
    sizes = np.int32([0, 3, 0, 70])
    dy, w = normal(rng, 140, shape[1]), weight(rng, (4, *shape), kind, group)
    dy[sizes.sum() :] = np.nan
    tiles = {"rows": 64, "columns": 128, "window": 16, "depth_step": 256}
    op = gradient_op(product_gradients.TRANSPOSED_MATMUL, sizes)
    results = both(op, dy, w, sizes, tiles=tiles, out_dtype=jnp.dtype(dtype))
    assert_close(*results, 1e-5 if dtype == F32 else 2**-6)


@pytest.mark.parametrize(
    ("sizes", "shape", "dtype"),
    [
        # Empty experts at both ends, one inside a window, and one across three blocks.
        pytest.param([0, 3, 2, 0, 520, 0], (130, 200), F32, marks=pytest.mark.essential),
        ([256, 0, 256], (128, 72), BF16),
        ([0, 0], (72, 128), F32),
        ([-5, 2**31 - 1, 2**31 - 1], (72, 16), F32),
        (None, (72, 130), BF16),
    ],
)
def test_weight_gradient_across_blocks(rng, sizes, shape, dtype):
    x, dy = (normal(rng, 600, width, dtype=dtype) for width in shape)
    used = 600 if sizes is None else sum(np.maximum(sizes, 0).tolist())
    x[used:], dy[used:] = np.nan, np.inf
    tiles = {"rows": 256, "window": 128, "inputs": 128, "outputs": 128}
    op = gradient_op(product_gradients.WEIGHT_GRADIENT, sizes)
    sizes = sizes and np.int32(sizes)
    results = both(op, x, dy, sizes, tiles=tiles, out_dtype=jnp.dtype(dtype))
    assert_close(*results, 1e-5 if dtype == F32 else 2**-7)


def test_a_bad_row_spoils_only_its_own_experts_gradient(rng):
    x, dy, sizes = normal(rng, 6, 128), normal(rng, 6, 128), np.int32([2, 2, 2])
    x[2], dy[3] = np.nan, np.inf
    op = gradient_op(product_gradients.WEIGHT_GRADIENT, sizes)
    actual, expected = both(op, x, dy, sizes, tiles={}, out_dtype=jnp.dtype(F32))
    assert_close(actual[::2], expected[::2], 1e-5)
    assert np.isnan(actual[1]).all()


@pytest.mark.parametrize("group", [128, 32])
def test_moe_ffn_quantizes_hidden_values_across_blocks(rng, group):
    x, experts = normal(rng, 37, 256), rng.integers(0, 3, (37, 2), np.int32)
    x[5], experts[5], experts[9, 0] = np.nan, -1, 3
    gate, up = (weight(rng, (3, 256, 384), "int8", group) for _ in range(2))
    down = weight(rng, (3, 384, 256), "int4", 32)
    tiles = {"up_rows": 32, "up_window": 16, "up_columns": 256, "down_columns": 128}
    tiles["down_window"] = 32  # A taller one would be rounded to bfloat16.
    routing = mj.Routing(experts, rng.random((37, 2), np.float32))
    arguments = (x, routing, gate, up, down)
    results = both(mj.moe_ffn, *arguments, tiles=tiles, activation_group=group)
    # A last-bit difference in the hidden values can move one of their codes by a step.
    assert_close(*results, 3e-3)


def test_moe_ffn_rounds_the_operands_of_both_products(rng):
    x, routing = (
        normal(rng, 70, 256, dtype=BF16),
        mj.Routing(np.zeros((70, 1), np.int32), np.ones((70, 1), np.float32)),
    )
    gate, up, down = (weight(rng, (1, 256, 256), kind, 32) for kind in ("int8", "int8", "int4"))
    options = {"tiles": {"up_columns": 128}, "activation_group": 32}
    actual, exact = both(mj.moe_ffn, x, routing, gate, up, down, **options)

    def product(x, w):
        return np.float32(x.astype(BF16)) @ np.float32(mj.dequantize(w, BF16))[0]

    expected = product(jax.nn.silu(product(x, gate)) * product(x, up), down)
    assert_close(actual, expected.astype(BF16), 2**-7)
    errors = np.linalg.norm(np.float32(actual) - exact, axis=1) / np.linalg.norm(
        np.float32(exact), axis=1
    )
    assert errors.max() < 3e-2  # what `moe-jax check` allows


def test_moe_ffn_trains_with_frozen_and_float_stacks(rng):
    routing = mj.Routing(rng.integers(-1, 3, (9, 2), np.int32), rng.random((9, 2), np.float32))
    gate, up = (weight(rng, (3, 128, 256), "int4", 32) for _ in range(2))
    tokens, dy = normal(rng, 2, 9, 128)

    def gradients(x, down, implementation):
        def ffn(x, down):
            return mj.moe_ffn(x, routing, gate, up, down, implementation=implementation)

        return jax.vjp(ffn, x, down)[1](dy)

    arguments = tokens, weight(rng, (3, 256, 128), F32)
    with interpreting("tpu"):
        choices = mj.explain(gradients, *arguments, implementation="pallas")
    assert (choices[-1].op, choices[-1].implementation) == ("moe_ffn_backward", "pallas")
    for actual, expected in zip(*both(gradients, *arguments, tiles={}), strict=True):
        assert_close(actual, expected, 1e-4)


def test_moe_ffn_with_only_up_padded(rng):
    gate, up = weight(rng, (2, 128, 200), F32), weight(rng, (2, 128, 200), "fp8")
    routing = mj.Routing(np.int32([[0], [1], [1]]), rng.random((3, 1), np.float32))
    arguments = (normal(rng, 3, 128), routing, gate, up, weight(rng, (2, 200, 128), F32))
    assert_close(*both(mj.moe_ffn, *arguments, tiles={}), 1e-5)


def paged(rng, kv_lens, page_size, dtype):
    """Shuffled pages, with NaN in every unused slot and wild ids in the unused table entries."""
    used = -(-np.array(kv_lens) // page_size)
    free = iter(rng.permutation(used.sum() + 1))
    table = np.full((len(kv_lens), used.max() + 1), 2**30, np.int32)
    caches = [np.full((used.sum() + 1, page_size, n), np.nan, dtype) for n in (128, 64)]
    for b, length in enumerate(kv_lens):
        table[b, : used[b]] = [next(free) for _ in range(used[b])]
        at = np.arange(length)
        for cache in caches:
            cache[table[b, at // page_size], at % page_size] = normal(rng, length, cache.shape[2])
    return *caches, table, np.int32(kv_lens)


@pytest.mark.parametrize(
    ("heads", "page_size", "q_lens", "kv_lens", "causal", "dtype", "tiles"),
    [
        (16, 64, None, [0, 600, 0, 256, 1], True, BF16, {}),
        (20, 1024, None, [700, 3, 0, 1030], True, F32, {"key_splits": 2, "block_steps": 4}),
        (8, 48, [2, 0, 3, 2], [300, 50, 257, 1], True, F32, {"key_splits": 3}),
        (20, 128, [1, 9, 1], [130, 261, 20], True, F32, {"rows": 64, "head_splits": 2}),
        (16, 128, [5, 2], [270, 5], False, BF16, {"rows": 64, "key_splits": 2}),
    ],
)
def test_mla_across_blocks(rng, heads, page_size, q_lens, kv_lens, causal, dtype, tiles):
    tokens = len(kv_lens) if q_lens is None else sum(q_lens) + 5
    queries = (normal(rng, tokens, heads, n, dtype=dtype) for n in (128, 64))
    (out, lse), (expected, expected_lse) = both(
        mj.mla_attention,
        *queries,
        *paged(rng, kv_lens, page_size, dtype),
        tiles={"step_keys": 128, "block_steps": 2, **tiles},
        scale=0.1,
        q_lens=q_lens and np.int32(q_lens),
        max_q_len=q_lens and max(q_lens),
        causal=causal,
        return_lse=True,
    )
    assert_close(out, expected, 1e-5 if dtype == F32 else 2**-6)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-5)


def test_mla_keeps_nan_from_earlier_queries(rng):
    latent, rope, table, kv_lens = paged(rng, [131], 64, F32)
    latent[table[0, 2], 1, 7] = np.nan
    queries = (normal(rng, 5, 8, n) for n in (128, 64))
    options = {"tiles": {"step_keys": 128}, "scale": 0.1, "q_lens": np.int32([5])}
    out, expected = both(mj.mla_attention, *queries, latent, rope, table, kv_lens, **options)
    assert_close(out[:3], expected[:3], 1e-5)
    assert np.isnan(out[3:]).all()


@pytest.mark.parametrize(
    ("tokens", "kind", "group", "activation_group"),
    [
        (5, "int8", None, None),
        (5, "int8", 128, 128),
        (5, "int4", 64, 64),
        (70, "int8", 128, 128),
        (40, "int8", 32, 32),
    ],
)
def test_post_projection_across_blocks(rng, tokens, kind, group, activation_group):
    # Small integers make the per-head products exact, so that both sides quantize the same values.
    attention = rng.integers(-4, 5, (tokens, 32, 128)).astype(BF16)
    w_uv = rng.integers(-4, 5, (32, 128, 128)).astype(BF16)
    w_o = weight(rng, (4096, 200), kind, group)
    tiles = {"tokens": 32, "splits": 2}
    options = {"tiles": tiles, "activation_group": activation_group}
    actual, expected = both(mj.post_projection, attention, w_uv, w_o, **options)
    if tokens > 32 and group == 32:  # Then the values are not quantized.
        expected = mj.post_projection(attention, w_uv, mj.dequantize(w_o, BF16))
    assert_close(actual, expected, 2**-7)


@pytest.mark.parametrize("group_score", ["top2", "max"])
def test_route_across_blocks_with_ties_and_nan(rng, group_score):
    logits = np.float32(rng.integers(-2, 3, (150, 160)))
    logits[rng.random(logits.shape) < 0.1] = np.nan
    logits[7] = np.nan
    options = {"num_groups": 8, "top_groups": 3, "group_score": group_score, "scale": 2.5}
    route = functools.partial(mj.route, top_k=6)
    actual, expected = both(route, logits, tiles={"tokens": 128}, **options)
    np.testing.assert_array_equal(actual.experts, expected.experts)
    np.testing.assert_allclose(actual.weights, expected.weights, rtol=1e-6)


@pytest.mark.parametrize(("hidden", "group"), [(640, None), (640, 256), (640, 32)])
def test_dispatch_across_blocks(rng, hidden, group):
    x, experts = normal(rng, 40, hidden), rng.integers(-1, 5, (40, 2), np.int32)
    x[3], x[4, 0], x[5, -1], experts[3:6] = 0, np.nan, np.inf, 1
    options = {"num_experts": 5, "quantize": "int8", "group_size": group}
    actual, expected = both(mj.dispatch, x, experts, tiles={"rows": 32}, **options)
    np.testing.assert_array_equal(actual.rows.codes, expected.rows.codes)
    np.testing.assert_allclose(actual.rows.scales, expected.rows.scales, rtol=2**-22)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_combine_across_blocks(rng, dtype):
    experts = rng.integers(-2, 5, (21, 3), np.int32)
    dispatch = mj.dispatch(np.zeros((21, 1), np.float32), experts, 5)
    y, weights = normal(rng, 63, 1100, dtype=dtype), normal(rng, 21, 3)
    y[(experts >= 0).sum() :], weights[experts < 0] = np.nan, np.nan
    results = both(mj.combine, y, dispatch, weights, tiles={"rows": 16, "columns": 1024})
    assert_close(*results, 1e-6 if dtype == F32 else 2**-7)


def test_combine_skips_slots_that_were_dropped_after_the_dispatch(rng):
    positions = np.int32(rng.permutation(48).reshape(24, 2))
    y, weights = normal(rng, 48, 128), normal(rng, 24, 2)
    dropped = (positions < 20) | (positions % 3 == 0)
    y[positions[dropped]], weights[dropped] = np.nan, np.nan
    positions[dropped] = rng.choice([-1, -(2**31), 48, 2**31 - 1], dropped.sum())
    dispatch = mj.Dispatch(None, None, positions)
    assert_close(*both(mj.combine, y, dispatch, weights, tiles={"rows": 16}), 1e-6)


@pytest.mark.essential
def test_a_race_is_reported_though_a_clean_kernel_follows():
    def kernel(x, out, buffer, arrived, *, waits):
        copy = pltpu.make_async_copy(x, buffer, arrived)
        copy.start()
        pl.when(waits)(copy.wait)
        out[...] = buffer[...]
        pl.when(not waits)(copy.wait)

    def copy_out(waits):
        x = jnp.ones((8, 128))
        return pl.pallas_call(
            functools.partial(kernel, waits=waits),
            out_shape=x,
            in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
            scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
        )(x)

    def run(waits):
        with interpret.interpret_mode():  # The kernel runs after it, with JAX as it was.
            lowered = jax.jit(functools.partial(copy_out, waits)).lower()
        return lowered.compile()().block_until_ready()

    with pytest.raises(Exception, match=r"(?i)race"), interpreting("tpu"):
        run(waits=False)
        run(waits=True)
    with interpreting("tpu"):
        assert (run(waits=True) == 1).all()

"""Overflow, NaN and impossible lengths give the right result or NaN, and stay where they are."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.nn.helpers import normal, numpy_init

KINDS = ["MLA", "Attention", "NSA"]
HIDDEN, PAGE = 12, 4

call = jax.jit(lambda layer, x: layer(x))


@functools.cache
def layer_of(kind, dtype="float32", **options):
    options |= {"rngs": nnx.Rngs(0), "kernel_init": numpy_init, "param_dtype": dtype}
    if kind == "MoE":
        return mj.nn.MoE(HIDDEN, 5, 2, 2, num_shared=1, **options)
    if kind == "MLA":
        return mj.nn.MLA(HIDDEN, 2, kv_rank=7, nope_dim=3, rope_dim=4, v_dim=5, **options)
    if kind == "NSA":
        options |= {"block": 2, "stride": 2, "select_block": 2, "num_selected": 3, "window": 3}
    return getattr(mj.nn, kind)(HIDDEN, 2, **options)


@functools.partial(jax.jit, static_argnames="max_q_len")
def step(layer, x, cache, table, kv_lens, q_lens, max_q_len=None):
    return layer.step(x, cache, table, kv_lens, q_lens=q_lens, max_q_len=max_q_len)


def prefill(layer, x):
    lens = np.array([len(x)])
    return step(layer, x, layer.init_cache(2, PAGE), np.array([[1, 0]]), lens, lens)[0]


def scaled(layer, factors):
    """A copy in which each weight at a dotted path is multiplied by its factor."""
    layer = jax.tree.map(np.asarray, layer)
    for path, factor in factors.items():
        weight = functools.reduce(getattr, path.split("."), layer)
        weight.set_value((weight[...] * np.float32(factor)).astype(weight.dtype))
    return layer


def columns(width, chosen, factor):
    return np.where(np.isin(np.arange(width), chosen), factor, 1)


def assert_is_rounded(actual, wanted):
    assert actual.dtype == jnp.float16 and np.isfinite(wanted).all()
    np.testing.assert_allclose(np.float32(actual), wanted, atol=np.abs(wanted).max() / 200)


def in_float32(kind, layer):
    tree = jax.tree.structure(layer_of(kind))
    return tree.unflatten(map(np.float32, jax.tree.leaves(layer)))


@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        pytest.param("MLA", {"q_kv.kernel": 2**4, "w_uk": 2**14}, id="absorbed query"),
        pytest.param("MLA", {"q_kv.kernel": columns(25, range(14, 21), 2**15)}, id="latent"),
        pytest.param(
            "MLA", {"kv_norm.scale": 2**6, "w_uv": 2**14, "out.kernel": 2**-10}, id="values"
        ),
        pytest.param("Attention", {"qkv.kernel": columns(36, range(12), 2**15)}, id="query"),
        pytest.param("NSA", {"qkv_gates.kernel": columns(90, range(12), 2**15)}, id="NSA query"),
    ],
)
def test_float16_attention_does_not_overflow_on_the_way(kind, factors):
    layer, x = scaled(layer_of(kind, "float16"), factors), 4 * normal(6, HIDDEN)
    wanted = np.asarray(call(in_float32(kind, layer), x[None]))[0]
    assert_is_rounded(call(layer, x[None])[0], wanted)
    assert_is_rounded(prefill(layer, x), wanted)


def test_a_key_that_the_float16_cache_cannot_hold_is_not_dropped():
    """The second token's key overflows, with the sign that makes its logit -inf."""
    layer = mj.nn.Attention(2, 1, param_dtype="float16", kernel_init=numpy_init, rngs=nnx.Rngs(0))
    layer.qkv.kernel.set_value(np.float16([[-1e-4, 0, 0, 0, 1, 1], [0, 0, 512, 0, 1, 1]]))
    y = prefill(layer, np.float32([[1, 0], [1, 256], [1, 0]]))
    assert np.isnan(y).all(axis=1).tolist() == [False, True, True]


@pytest.mark.parametrize("has_adapters", [False, True])
def test_float16_experts_do_not_overflow_on_the_way(has_adapters):
    """gate * up is beyond float16, in the routed experts and in the shared one."""
    factors = dict.fromkeys(["gate", "up", "shared.gate_up.kernel"], 2**9)
    layer = scaled(
        layer_of("MoE", "float16"), factors | {"down": 2**-8, "shared.down.kernel": 2**-8}
    )
    x = normal(6, HIDDEN)
    wanted = np.asarray(call(in_float32("MoE", layer), x))
    if has_adapters:
        mj.nn.add_adapters(layer, 2, dense=True, rngs=nnx.Rngs(0))
    assert_is_rounded(call(layer, x), wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_reaches_only_the_tokens_that_see_it(kind):
    """Nor does it reach the gradient of another segment's tokens."""
    layer, x, segments = layer_of(kind), normal(2, 10, HIDDEN), np.arange(10)[None] // 5

    @jax.jit
    def with_gradient(x):
        y, pull_back = jax.vjp(lambda x: layer(x, segment_ids=segments), x)
        return y, pull_back(y)[0]

    clean, clean_gradient = map(np.asarray, with_gradient(x))
    x[0, 9], x[1, 3] = np.nan, np.inf
    is_spoiled = np.zeros((2, 10, 1), bool)
    is_spoiled[0, 9] = is_spoiled[1, 3:5] = True
    y, gradient = map(np.asarray, with_gradient(x))
    np.testing.assert_array_equal(y, np.where(is_spoiled, np.nan, clean))
    np.testing.assert_array_equal(gradient[0, :5], clean_gradient[0, :5])
    np.testing.assert_array_equal(gradient[1, 5:], clean_gradient[1, 5:])


@pytest.mark.parametrize("kind", KINDS)
def test_an_impossible_sequence_gives_nan_and_writes_nothing(kind):
    """The middle one of three. Its unused page is the first sequence's."""
    layer, x = layer_of(kind), normal(12, HIDDEN)
    cache = layer.init_cache(4, PAGE)

    def run(pages, kv_len, q_len):
        table, kv_lens = np.array([[0, -5], pages, [2, 99]]), np.array([3, kv_len, 2])
        return step(layer, x, cache, table, kv_lens, np.array([3, q_len, 2]), max_q_len=5)

    for pages, kv_len, q_len in [
        ([1, 0], 9, 5),
        ([1, 4], 5, 1),
        ([-1, 0], 6, 2),
        ([1, 0], 2, 3),
        ([1, 0], 6, 6),
        ([1, 0], -1, 2),
    ]:
        y, after = run(pages, kv_len, q_len)
        wanted, wanted_cache = jax.tree.map(np.array, run(pages, 0, q_len))
        assert np.all(wanted[3 + q_len : 5 + q_len]) and np.all(wanted[:3])
        wanted[3 : 3 + q_len] = np.nan
        np.testing.assert_array_equal(y, wanted)
        chex.assert_trees_all_equal(after, wanted_cache)


def test_nan_among_the_scores_of_blocks_shows_without_the_compressed_branch():
    layer = scaled(layer_of("NSA", branches=("selected",)), {"compress_keys": np.nan})
    assert np.isnan(call(layer, normal(1, 6, HIDDEN))[0, 1:]).all()

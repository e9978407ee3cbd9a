"""The decoder against transformers' saved logits, and its cached step against its plain call."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from tests.models.helpers import SAVED_TYPES, copy_of, expected, forward, loaded, relative_error


@functools.partial(jax.jit, donate_argnames="cache")
def step(model, tokens, cache, block_table, kv_lens, q_lens=None):
    return model.step(tokens, cache, block_table, kv_lens, q_lens=q_lens)


@pytest.mark.parametrize("name", SAVED_TYPES)
def test_logits_match_transformers(name):
    tokens, logits = expected(name)
    actual = forward(loaded(name), tokens)
    assert actual.dtype == jnp.float32
    assert relative_error(actual, logits) < 1e-5


def test_kimi_k2_is_deepseek_v3_by_another_name(tmp_path):
    tokens, logits = expected("deepseek_v3")
    model = mj.load(copy_of("deepseek_v3", tmp_path, model_type="kimi_k2"))
    assert relative_error(forward(model, tokens), logits) < 1e-5


@pytest.mark.essential
@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3", "granitemoe", "qwen2_moe"])
def test_cached_steps_equal_the_full_pass(name):
    """Ragged chunks with padding, then decoding, in shuffled pages of a cache full of NaN."""
    tokens, logits = expected(name)
    model = loaded(name)
    cache = jax.tree.map(lambda a: jnp.full_like(a, jnp.nan), model.init_cache(16, 4))
    table = np.full((3, 7), -1, np.int32)
    table[::2, :6] = np.random.default_rng(0).permutation(16)[:12].reshape(2, 6)
    lens = np.zeros(3, np.int32)  # Row 1 is an empty sequence.

    def check(actual, rows):
        assert not np.any(actual[1])
        for row in rows:
            assert relative_error(actual[row], logits[row // 2, lens[row] - 1]) < 1e-5

    for first, second in [(9, 2), (0, 11), (7, 1)]:
        chunks = [tokens[0, lens[0] :][:first], tokens[1, lens[2] :][:second]]
        packed = np.concatenate([*chunks, np.full(12 - first - second, -7, np.int32)])
        q_lens = np.array([first, 0, second], np.int32)
        lens = lens + q_lens
        actual, cache = step(model, packed, cache, table, lens, q_lens)
        check(np.asarray(actual), np.flatnonzero(q_lens))
    for _ in range(5):
        new = np.array([tokens[0, lens[0]], 0, tokens[1, lens[2]]], np.int32)
        lens = lens + np.array([1, 0, 1], np.int32)
        actual, cache = step(model, new, cache, table, lens)
        check(np.asarray(actual), [0, 2])


def test_a_step_gives_logits_at_the_tokens_that_are_asked_for():
    tokens, logits = expected("deepseek_v3")
    model = loaded("deepseek_v3")
    # The third sequence is longer than its block table, and the last token is padding.
    packed = np.concatenate([tokens[0, :5], tokens[1, :3], [1, 1, -7]])
    table, kv_lens, q_lens = np.arange(6).reshape(3, 2), np.array([5, 3, 9]), np.array([5, 3, 2])
    at = np.array([6, 0, 3, 3, -1, 10, 11, 8])
    actual, _ = jax.jit(type(model).step)(
        model, packed, model.init_cache(6, 4), table, kv_lens, q_lens=q_lens, logits_at=at
    )
    assert relative_error(actual[:4], logits[[1, 0, 0, 0], [1, 0, 3, 3]]) < 1e-5
    assert not np.any(actual[4:7]) and np.isnan(actual[7]).all()


@pytest.mark.parametrize(
    ("name", "options", "low", "high"),
    [
        ("granitemoe", {"quantize": "int8", "dtype": "bfloat16"}, 1e-3, 0.03),
        ("deepseek_v3", {"quantize": "int8", "group_size": 8}, 1e-3, 0.03),
        ("deepseek_v2", {"quantize": "int4"}, 0.01, 0.2),
        ("glm4_moe_lite", {"dtype": "bfloat16"}, 1e-3, 0.03),
    ],
)
def test_lower_precision_stays_close(name, options, low, high):
    """By the median token, since rounding can flip a token's choice between two close experts."""
    tokens, logits = expected(name)
    model = loaded(name, **options)
    lens = np.arange(1, 10, dtype=np.int32)
    packed = np.concatenate([tokens[0, :length] for length in lens])
    table = np.arange(9, dtype=np.int32)[:, None]
    cached, _ = step(model, packed, model.init_cache(9, 16), table, lens, lens)
    for actual in (np.asarray(forward(model, tokens))[0, :9], np.asarray(cached)):
        assert low < np.median(list(map(relative_error, actual, logits[0]))) < high


@pytest.mark.parametrize("devices", [1, 2])
def test_an_int8_cache_stays_close_to_the_float_one(devices):
    """A chunk and then decoding, in shuffled pages whose unused scales are NaN."""
    tokens, logits = expected("deepseek_v3")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("expert",))
    model = loaded("deepseek_v3", **({"mesh": mesh} if devices > 1 else {}))
    cache = model.init_cache(12, 4, quantize="int8")
    assert all(layer.latent.kind == "int8" for layer in cache)
    cache = jax.tree.map(lambda a: a - 99 if a.dtype == jnp.int8 else a + jnp.nan, cache)
    table = np.random.default_rng(0).permutation(12).reshape(2, 6).astype(np.int32)
    errors = []
    for start, end in itertools.pairwise([0, 5, *range(6, 21)]):
        packed = np.resize(tokens[:, start:end], 10)
        lens = np.full((2, 2), [[end], [end - start]], np.int32)
        actual, cache = step(model, packed, cache, table, *lens)
        errors += map(relative_error, np.asarray(actual), logits[:, end - 1])
    assert np.isfinite(errors).all() and 1e-4 < np.median(errors) < 0.01


def test_an_unknown_token_gives_nan_in_its_own_sequence_only():
    tokens, logits = expected("granitemoe")
    for unknown in (-1, 67):
        tokens[0, -1] = unknown
        actual = np.asarray(forward(loaded("granitemoe"), tokens))
        assert np.isnan(actual[0, -1]).all()
        assert relative_error(actual[1], logits[1]) < 1e-5


def test_gradients_reach_the_norms_through_frozen_quantized_weights():
    tokens, _ = expected("granitemoe")

    @nnx.jit
    @nnx.grad
    def grads(model):
        return -jax.nn.log_softmax(model(tokens))[..., 3].mean()

    quantized = grads(loaded("granitemoe", quantize="int8", num_layers=1))
    exact = grads(loaded("granitemoe", num_layers=1))
    assert set(quantized) == {"blocks", "norm"}
    assert set(quantized["blocks"][0]) == {"attention_norm", "ffn", "ffn_norm"}
    assert set(quantized["blocks"][0]["ffn"]) == {"router"}
    first_norms = (g["blocks"][0]["attention_norm"]["scale"][...] for g in (quantized, exact))
    assert relative_error(*first_norms) < 0.1


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("granite-3.1-1b-a400m", "int8"), ("granite-3.1-1b-a400m", None), ("moonlight", "int8")],
)
def test_a_full_size_decode_step_copies_neither_cache_nor_weights(name, quantize):
    model = abstract_model(name, quantize=quantize, num_layers=2)
    cache = jax.eval_shape(lambda: model.init_cache(512, 64))
    one = np.ones(1, np.int32)
    compiled = step.lower(model, one, cache, np.zeros((1, 512), np.int32), one).compile()
    if "moe_jax" not in compiled.as_text() or jax.default_backend() != "cpu":
        pytest.skip("the bound is for the native CPU kernels")
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == sum(a.size * 2 for a in jax.tree.leaves(cache))
    assert memory.temp_size_in_bytes < 2**20  # Smaller than any matrix or cache array.


def test_wrong_arguments_are_named():
    model = loaded("granitemoe")
    cache, table, lens = model.init_cache(2, 4), np.zeros((2, 1), int), np.ones(2, int)
    for call, message in [
        (lambda: model(np.ones((2, 3))), "tokens must be a non-empty integer array"),
        (lambda: model(np.ones(3, int)), "shape [B, T], got int32[3]"),
        (lambda: model.step(np.ones(3, int), cache, table, lens), "3 tokens for 2 sequences"),
        (lambda: model.step(lens, cache[:1], table, lens), "cache has 1 layers"),
        (lambda: model.step(lens, cache, table[:1], lens), "kv_lens has 2 sequences"),
        (lambda: model.step(lens, cache, table, lens, q_lens=lens / 2), "q_lens must be"),
        (lambda: model.init_cache(0, 4), "num_pages must be a positive integer, got 0"),
        (lambda: model.init_cache(2, 4, quantize="int8"), "only a latent cache can be quantized"),
        (lambda: loaded("deepseek_v3").init_cache(2, 4, quantize="fp8"), "'int8', got 'fp8'"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()

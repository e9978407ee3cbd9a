"""Overflow, NaN and impossible lengths in a whole model: the right logits, or NaN."""

import functools

import chex
import jax
import numpy as np
import pytest

import moe_jax as mj
from tests.models.helpers import copy_of, edit_tensors, expected, forward, loaded, relative_error
from tests.parallel.test_disaggregation import last_logits


@functools.partial(jax.jit, static_argnames="max_q_len")
def step(model, *args, q_lens=None, max_q_len=None):
    return model.step(*args, q_lens=q_lens, max_q_len=max_q_len)


def prefill(model, tokens, cache=None):
    """Each row is a sequence with a page of its own."""
    rows, length = tokens.shape
    cache, lens = cache or model.init_cache(rows, length), np.full(rows, length)
    return step(model, tokens.ravel(), cache, np.arange(rows)[:, None], lens, q_lens=lens)


@pytest.mark.parametrize("route", ["plain", "step", "mesh", "disaggregated"])
def test_float16_gives_the_logits_of_float32(route, tmp_path):
    """Each expert's output fits float16. Times the routed scale, their sum does not."""

    def enlarge(tensors):
        for name, tensor in tensors.items():
            factor = 128 if ".experts." in name and "gate_proj" not in name else 1
            tensors[name] = np.float32(np.float16(tensor * factor))

    folder = copy_of("deepseek_v2", tmp_path, routed_scaling_factor=16)
    edit_tensors(folder, enlarge)
    tokens, options = expected("deepseek_v2")[0][:1, :5], {"num_layers": 2, "dtype": "float16"}
    wanted = forward(mj.load(folder, num_layers=2), tokens)[:, -1]
    if route == "disaggregated":
        first, *others = jax.devices("cpu")[:3]
        engine = mj.DisaggregatedEngine(folder, [first], others, page_size=32, **options)
        actual = last_logits(engine, np.stack([tokens, tokens]))[0]
    elif route == "plain":
        actual = forward(mj.load(folder, **options), tokens)[:, -1]
    else:
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("expert",)) if route == "mesh" else None
        actual, cache = prefill(mj.load(folder, mesh=mesh, **options), tokens)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(cache)} == {"float16"}
    assert relative_error(actual, wanted) < 2e-3


def test_a_bad_id_spoils_only_the_positions_that_see_it():
    tokens, logits = expected("granitemoe")
    packed = np.concatenate([tokens[:, :4], tokens[:, :4]], axis=1)
    packed[0, -1] = packed[1, 2] = -1
    segments, positions = np.divmod(np.arange(8), 4)
    call = jax.jit(lambda model, ids: model(ids, segment_ids=segments, positions=positions))
    wanted = np.concatenate([logits[:, :4], logits[:, :4]], axis=1)
    wanted[0, -1] = wanted[1, 2:4] = np.nan
    np.testing.assert_allclose(call(loaded("granitemoe"), packed), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("pages", "kv_len", "q_len"),
    [
        pytest.param([1, 0], 9, 5, id="beyond the table"),
        pytest.param([1, 0], 2**31 - 1, 1, id="far beyond the table"),
        pytest.param([1, 4], 5, 1, id="page past the cache"),
        pytest.param([-1, 0], 6, 2, id="negative page"),
        pytest.param([1, 0], 2, 3, id="q_lens above kv_lens"),
        pytest.param([1, 0], 6, 6, id="q_lens above max_q_len"),
        pytest.param([1, 0], -(2**31), 2, id="negative kv_lens"),
        pytest.param([1, 0], 3, -2, id="negative q_lens"),
        pytest.param([1, 0], 9, None, id="decoding beyond the table"),
        pytest.param([1, -1], 5, None, id="decoding without a page"),
        pytest.param([1, 0], -1, None, id="decoding at a negative length"),
    ],
)
def test_an_impossible_sequence_gives_nan_and_writes_nothing(pages, kv_len, q_len):
    """The middle one of three. Its unused page is the first sequence's."""
    (tokens, logits), model = expected("granitemoe"), loaded("granitemoe")
    table, cache = np.array([[0, -5], pages, [2, 99]]), model.init_cache(4, 4)
    packed, options = np.array([tokens[0, 0], 0, tokens[1, 0]]), {}
    if q_len is not None:
        packed = np.zeros(8, int)
        packed[[0, 1 + max(q_len, 0)]] = tokens[:2, 0]
        options = {"q_lens": np.array([1, q_len, 1]), "max_q_len": 5}
    actual, after = step(model, packed, cache, table, np.array([1, kv_len, 1]), **options)
    assert np.isnan(actual[1]).all()
    assert relative_error(np.asarray(actual)[::2], logits[:2, 0]) < 1e-5
    _, wanted = step(model, packed, cache, table, np.array([1, 0, 1]), **options)
    chex.assert_trees_all_equal(after, wanted)


@pytest.mark.parametrize("q_len", [4, 2**31 - 1])
def test_sequences_whose_tokens_are_missing_give_nan(q_len):
    (tokens, logits), model = expected("granitemoe"), loaded("granitemoe")
    table, lens = np.array([[0, 1], [2, 0], [3, 0]]), np.array([5, q_len, 1])
    cache = model.init_cache(4, 4)
    actual, after = step(model, tokens[0, :8], cache, table, lens, q_lens=lens, max_q_len=5)
    assert relative_error(actual[0], logits[0, 4]) < 1e-5 and np.isnan(actual[1:]).all()
    assert not any(np.asarray(leaf)[2:].any() for leaf in jax.tree.leaves(after))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_nan_in_any_weight_reaches_the_logits(quantize):
    """One value of each array, or one of each expert's."""
    tokens = expected("deepseek_v3")[0][:1, :3]
    model = jax.tree.map(np.array, loaded("deepseek_v3", quantize=quantize, num_layers=2))
    cache = model.init_cache(1, 3)
    for path, leaf in jax.tree.leaves_with_path(model):
        if leaf.dtype != np.float32:
            continue
        name, kept = jax.tree_util.keystr(path), leaf.copy()
        is_stack = any(f"ffn.{matrix}." in name for matrix in ("gate", "up", "down"))
        leaf.reshape(len(leaf) if is_stack or "embedding" in name else 1, -1)[:, 0] = np.nan
        assert np.isnan(prefill(model, tokens, cache)[0]).any(), name
        leaf[...] = kept
    assert np.isfinite(prefill(model, tokens, cache)[0]).all()

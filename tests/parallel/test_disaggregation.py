"""Attention on some CPU devices and experts on the others, against one device."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.parallel import Placement
from moe_jax.serving.inputs import StepInputs
from tests.models.helpers import (
    CHECKPOINTS,
    expected,
    forward,
    loaded,
    relative_error,
)
from tests.parallel.skew import sharing_model, skewed_copy

V3 = CHECKPOINTS / "deepseek_v3"
LENGTH = 32


def engine_of(folder, num_attention, **options):
    devices = jax.devices("cpu")
    return mj.DisaggregatedEngine(
        folder, devices[:num_attention], devices[num_attention:], page_size=LENGTH, **options
    )


def keep_logits(logits, inputs):
    return logits


def last_logits(engine, tokens):
    """Logits after `tokens[micro-batch, attention device]`, each a sequence of its own."""
    length = np.array([tokens.shape[-1]], np.int32)
    rest = (np.zeros((1, 1), np.int32), length, length, None)
    inputs = [[StepInputs(row, *rest) for row in micro_batch] for micro_batch in tokens]
    caches = [engine._decoder.init_cache(1, LENGTH) for _ in tokens]
    return np.stack(engine._decoder.step(inputs, caches, keep_logits))


def assert_logits_equal(engine, model):
    shape = (2, len(engine._sides.attention), 5)
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, shape, np.int32)
    wanted = np.asarray(forward(model, tokens.reshape(-1, 5)))[:, -1]
    assert relative_error(last_logits(engine, tokens).reshape(wanted.shape), wanted) < 1e-5


@pytest.mark.slow
def test_the_example_gives_the_tokens_of_one_device(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/disaggregated.py")["main"]([])
    assert "3 attention and 5 FFN devices give the tokens" in capsys.readouterr().out


def test_logits_equal_transformers_without_shared_experts_or_dense_layers():
    tokens, logits = expected("granitemoe")
    engine = engine_of(CHECKPOINTS / "granitemoe", 1, micro_batches=3)
    actual = last_logits(engine, np.stack([tokens[:1, :5], tokens[-1:, :5], tokens[:1, :5]]))
    assert relative_error(actual[:, 0], logits[[0, -1, 0], 4]) < 1e-5


def test_int8_with_two_shared_experts_and_replicas():
    options = {"quantize": "int8", "group_size": 16}
    model = loaded("deepseek_v2", **options)
    assert model.config.moes[0].shared_width == 2 * model.config.moes[0].width
    placement = Placement.balanced(np.arange(model.config.moes[0].num_experts), 2, num_redundant=4)
    placements = [placement] * len(model.config.moes)
    engine = engine_of(CHECKPOINTS / "deepseek_v2", 6, placements=placements, **options)
    assert_logits_equal(engine, model)


def test_each_devices_cache_keeps_its_pages_as_it_grows():
    runner = engine_of("tiny", 3, random_weights=True, num_layers=1)._loop.runner
    runner.allocate(2)

    def numbered(pages):
        values = np.arange(pages.size).reshape(pages.shape) % 251
        return jax.device_put(values.astype(pages.dtype), pages.sharding)

    before = runner.cache = jax.tree.map(numbered, runner.cache)
    runner.grow(5)
    for old, new, fresh in zip(
        *map(jax.tree.leaves, (before, runner.cache, runner._new_cache())), strict=True
    ):
        assert (new.shape, new.sharding) == (fresh.shape, fresh.sharding)
        assert np.array_equal(np.reshape(new, (3, 5, -1))[:, :2], np.reshape(old, (3, 2, -1)))


def test_each_side_holds_only_its_own():
    engine = engine_of("tiny", 3, random_weights=True)
    attention, ffn = set(jax.devices("cpu")[:3]), set(jax.devices("cpu")[3:])
    decoder = engine._decoder
    dense = jax.tree.leaves(decoder.model)
    assert all(
        leaf.devices() == attention
        for leaf in dense + jax.tree.leaves(decoder.init_cache(1, 64).layers)
    )
    assert not any(leaf.shape in [(8, 128, 64), (8, 64, 128)] for leaf in dense)
    for matrix in jax.tree.leaves(decoder.experts):
        assert matrix.devices() == ffn
        assert {len(shard.data) for shard in matrix.addressable_shards} == {2}  # Of 8.


def test_one_worker_gets_every_token_and_the_other_none(tmp_path):
    folder = skewed_copy(tmp_path, favoured=range(4))
    assert_logits_equal(engine_of(folder, 6), mj.load(folder))


def assert_tokens_equal(engine, model):
    prompts = [[5], [7], [11]]  # Fewer than there are lanes, and only decoding is compiled.
    options = {"max_tokens": [12, 4, 2], "stop_at_eos": False}
    wanted = mj.Engine(model, max_batch=1).generate(prompts, **options)
    assert engine.generate(prompts, **options) == wanted


@pytest.mark.slow
def test_tokens_equal_one_devices_with_skew_replicas_and_an_idle_worker(tmp_path):
    folder = skewed_copy(tmp_path, favoured=range(4))
    table = [[0, 1, 2], [3, 0, -1], [1, 0, 3], [4, 5, 6], [7, -1, -1]]
    engine = engine_of(folder, 3, placements=[Placement.from_table(table, 8)])
    assert_tokens_equal(engine, mj.load(folder))


@pytest.mark.slow
def test_the_last_turn_leaves_a_cache_with_compressed_entries_as_it_was():
    assert_tokens_equal(engine_of(CHECKPOINTS / "version_2_nsa", 6), loaded("version_2_nsa"))


@pytest.mark.slow
def test_dense_layers_between_and_after_experts_with_two_kinds_of_attention(tmp_path):
    config = json.loads((CHECKPOINTS / "qwen2_moe/config.json").read_text())
    config |= {"num_hidden_layers": 4, "mlp_only_layers": [1, 3], "sliding_window": 2}
    config["layer_types"] = ["sliding_attention", *["full_attention"] * 3]
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert_logits_equal(engine_of(path, 6, random_weights=True), mj.load(path, random_weights=True))


@pytest.mark.slow
def test_layers_share_indices_across_dense_layers_and_turns(tmp_path):
    folder = sharing_model(tmp_path)
    assert_logits_equal(engine_of(folder, 6), mj.load(folder))


def test_prompts_wait_their_turn_and_sample_as_on_one_device():
    devices = jax.devices("cpu")
    engine = mj.DisaggregatedEngine(
        "tiny", devices[:3], devices[3:], num_pages=2, random_weights=True
    )
    prompts = [[token] * (1 + token % 3) for token in range(24)]  # Four in each lane.
    options = {"max_tokens": 3, "temperature": 1.0, "seed": 0}
    streamed = [[] for _ in prompts]
    made = engine.generate(
        prompts, on_token=lambda i, token, _: streamed[i].append(token), **options
    )
    assert made == mj.Engine(mj.load("tiny", random_weights=True)).generate(prompts, **options)
    assert streamed == [completion.tokens for completion in made]
    request = engine.add(prompts[0], **options)
    engine.step()
    assert engine.cancel(request).tokens == made[0].tokens[:1]


@pytest.mark.parametrize(
    ("attention", "ffn", "options", "error"),
    [
        ([], [1], {}, "attention_devices must be a non-empty list"),
        ([0], 1, {}, "ffn_devices must be a non-empty list"),
        ([0, 1], [1, 2], {}, "is twice in"),
        ([0], [1], {"micro_batches": 1}, "at least 2"),
        ([0], [1], {"num_pages": 0}, "num_pages must be"),
        ([0], [1], {"quantize": "int2"}, "quantize must be"),
        ([0], [1], {"placements": []}, "one for each of 1 layers"),
        ([0], [1], {"placements": [Placement.even(8, 2)]}, "8 on 1 devices"),
    ],
)
def test_bad_setups_are_named(attention, ffn, options, error):
    devices = np.array(jax.devices("cpu"))
    with pytest.raises(ValueError, match=error):
        mj.DisaggregatedEngine(V3, devices[attention], devices[ffn], **options)

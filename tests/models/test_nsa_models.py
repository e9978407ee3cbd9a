"""Decoders whose config chooses NSA. tests/nn/test_nsa.py checks the layer's arithmetic."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.models import Decoder
from moe_jax.models.config import read_config
from tests.models.helpers import (
    CHECKPOINTS,
    SAVED_TYPES,
    copy_of,
    expected,
    forward,
    loaded,
    relative_error,
)
from tests.models.test_saving import assert_same_weights
from tests.serving.helpers import assert_greedy

NSA = "version_2_nsa"
SMALL = {"block": 4, "stride": 2, "select_block": 4, "num_selected": 4, "window": 5}
TOKENS, LOGITS = expected(NSA)
LENGTH = TOKENS.shape[1]

step = jax.jit(Decoder.step, donate_argnames="cache")


def test_a_saved_model_keeps_its_logits():
    assert relative_error(forward(loaded(NSA), TOKENS), LOGITS) < 1e-5


def test_saving_it_again_writes_the_same_tensors_under_the_documented_names(tmp_path):
    mj.save(model := loaded(NSA), tmp_path)
    stored, saved = (load_file(f / "model.safetensors") for f in (CHECKPOINTS / NSA, tmp_path))
    np.testing.assert_equal(saved, stored)
    assert read_config(tmp_path / "config.json") == model.config

    def tensor(name):
        return stored[f"model.layers.1.self_attn.{name}.weight"]

    layer, branches = model.blocks[1].attention, ("compressed", "selected", "window")
    names = ["q_proj", *(f"{branch}.{x}_proj" for x in "kvg" for branch in branches)]
    np.testing.assert_array_equal(layer.qkv_gates.kernel[...].T, np.vstack([*map(tensor, names)]))
    np.testing.assert_array_equal(layer.compress_keys[...], tensor("compress_keys"))
    np.testing.assert_array_equal(layer.compress_values[...], tensor("compress_values"))


@pytest.mark.parametrize("name", SAVED_TYPES)
def test_every_type_takes_the_section(name, tmp_path):
    path = copy_of(name, tmp_path, moe_jax_nsa={}) / "config.json"
    usual, sparse = (abstract_model(p).blocks[0] for p in (CHECKPOINTS / name / path.name, path))
    assert isinstance(sparse.attention, mj.nn.NSA)
    for kept in ("num_heads", "rotary", "scale"):
        assert getattr(sparse.attention, kept) == getattr(usual.attention, kept)
    assert sparse.attention.num_kv_heads == getattr(usual.attention, "num_kv_heads", 1)
    assert (sparse.attention.block, sparse.attention.window) == (32, 512)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (True, "moe_jax_nsa must be an object"),
        ({"windows": 4}, "moe_jax_nsa has no key windows, only num_kv_heads, block"),
        ({"window": 0}, "moe_jax_nsa: window must be an integer from 1"),
        ({"num_kv_heads": 4}, "moe_jax_nsa: num_kv_heads must be a divisor of the 6"),
        ({"stride": 5}, "moe_jax_nsa: to score blocks, stride=5 must divide block=32"),
        ({"num_selected": 2}, "moe_jax_nsa: num_selected must be at least 3"),
    ],
)
def test_a_bad_section_is_refused(section, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_config(copy_of("qwen3_moe", tmp_path, moe_jax_nsa=section) / "config.json")


def test_the_section_and_the_tensors_must_agree(tmp_path):
    with pytest.raises(ValueError, match=r"self_attn\..* has no use for it"):
        mj.load(copy_of("mixtral", tmp_path, moe_jax_nsa={}))
    with pytest.raises(ValueError, match=r"self_attn\..* has no use for it"):
        mj.load(copy_of(NSA, tmp_path, moe_jax_nsa=None))


def test_a_save_spells_out_the_section_and_spares_other_models(tmp_path):
    model = mj.load(copy_of("mixtral", tmp_path, moe_jax_nsa={"window": 9}), random_weights=True)
    for _ in range(2):
        mj.save(model, folder := tmp_path / "saved")
    section = json.loads((folder / "config.json").read_text())["moe_jax_nsa"]
    assert (len(section), section["window"], section["stride"]) == (7, 9, 16)
    with pytest.raises(ValueError, match=r"its moe_jax_nsa is \{.*\}, not None"):
        mj.save(loaded("mixtral"), folder)


def test_its_cache_cannot_be_quantized():
    with pytest.raises(ValueError, match="NSA caches keys and values"):
        mj.Engine(loaded(NSA), quantize_cache="int8")


@pytest.mark.slow
def test_padding_anywhere_and_packed_segments_change_no_logit():
    """The second row holds two texts, whose tokens alternate at first."""
    source = np.full((2, 60), -1)
    source[0, 3:20], source[0, 25:48] = 0, 0
    source[1, :30], source[1, 1:10:2], source[1, 32:55] = 0, 1, 1
    mask = source >= 0
    positions = np.where(source == 1, (source == 1).cumsum(1), (source == 0).cumsum(1)) - 1
    tokens = np.where(mask, TOKENS[source, positions], -7)
    call = jax.jit(lambda model, *args, **options: model(*args, **options))
    logits = np.asarray(
        call(loaded(NSA), tokens, positions=positions, segment_ids=source, mask=mask)
    )
    assert relative_error(logits[mask], LOGITS[source, positions][mask]) < 1e-5
    assert not logits[~mask].any()


def all_logits_by_step(model):
    table, lens, at = np.arange(5)[None], np.array([LENGTH]), np.arange(LENGTH)
    return step(model, TOKENS[0], model.init_cache(5, 8), table, lens, q_lens=lens, logits_at=at)[0]


@pytest.mark.slow
def test_on_a_mesh_where_one_device_gets_no_head(tmp_path):
    mesh = jax.make_mesh((3,), ("expert",), devices=jax.devices()[:3])
    model = loaded(NSA, mesh=mesh)
    assert model.blocks[0].attention.num_kv_heads == 1
    assert relative_error(all_logits_by_step(model), LOGITS[0]) < 1e-5
    mj.save(model, tmp_path)
    assert_same_weights(mj.load(tmp_path), loaded(NSA))


@pytest.mark.slow
def test_a_mesh_gives_one_devices_gradients():
    gradient = nnx.jit(nnx.grad(lambda model: (model(TOKENS, mask=TOKENS > 5) * LOGITS).sum()))
    mesh = jax.make_mesh((2,), ("expert",), devices=jax.devices()[:2])
    single, split = (
        gradient(loaded(NSA, num_layers=1, **options)) for options in ({}, {"mesh": mesh})
    )
    wanted, actual = (g.blocks[0].attention.compress_keys[...] for g in (single, split))
    assert relative_error(np.hstack(np.asarray(actual)), wanted) < 1e-4
    wanted, actual = (g.blocks[0].attention_norm.scale[...] for g in (single, split))
    assert relative_error(actual, wanted) < 1e-4


@pytest.mark.slow
def test_quantized_with_adapters(tmp_path):
    model = nnx.clone(loaded(NSA, quantize="int8", group_size=8))
    assert isinstance(model.blocks[0].attention.qkv_gates.kernel.get_value(), mj.QArray)
    mj.save(model, tmp_path)
    assert_same_weights(mj.load(tmp_path), model)

    def median_error(actual, wanted):  # Rounding may give a few tokens another block or expert.
        return np.median(np.linalg.norm(actual - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1))

    mj.nn.add_adapters(model, 2, rngs=nnx.Rngs(0), dense=True)
    assert 1e-4 < median_error(forward(model, TOKENS), LOGITS) < 0.05
    factor = model.blocks[0].attention.qkv_gates.adapter.b
    factor.set_value(jnp.full_like(factor[...], 0.5))
    assert median_error(adapted := forward(model, TOKENS), LOGITS) > 0.1
    assert median_error(all_logits_by_step(model), adapted[0]) < 1e-5


@pytest.mark.slow
def test_trained_saved_and_served(tmp_path):
    model = mj.init(copy_of("qwen3_moe", tmp_path, moe_jax_nsa=SMALL, num_hidden_layers=1))
    np.testing.assert_array_equal(model.blocks[0].attention.compress_keys[...], 1 / SMALL["block"])
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: model.loss(TOKENS))(model)
        optimizer.update(model, gradients)
        return loss

    assert [train(model, optimizer) for _ in range(100)][-1] < 0.05
    assert np.ptp(model.blocks[0].attention.compress_keys[...]) > 0.01
    mj.save(model, tmp_path / "trained")
    engine = mj.Engine(mj.load(tmp_path / "trained"), max_batch=1)
    engine_tokens = engine.generate([TOKENS[0, :9].tolist()], max_tokens=31, stop_at_eos=False)
    assert engine_tokens[0].tokens == TOKENS[0, 9:].tolist()


@pytest.mark.slow
def test_the_engine_grows_its_cache_and_follows_the_plain_call(monkeypatch):
    monkeypatch.setattr("moe_jax.serving.sizing.SMALLEST_CACHE_TOKENS", 16)
    engine, prompts = mj.Engine(loaded(NSA), max_batch=1, page_size=8), [TOKENS[0, :13].tolist()]
    completions = engine.generate(prompts, max_tokens=16, stop_at_eos=False)
    assert engine._loop.runner.num_pages > 2
    assert_greedy(loaded(NSA), prompts, completions, LENGTH)

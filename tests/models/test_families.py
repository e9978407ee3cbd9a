"""Every model type in every way of running it, against transformers' saved logits."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.models.config import read_config
from moe_jax.models.families import FAMILIES
from moe_jax.serving import inputs
from tests.models.helpers import (
    CHECKPOINTS,
    SAVED_TYPES,
    copy_of,
    edit_tensors,
    expected,
    forward,
    loaded,
    relative_error,
)
from tests.models.test_saving import assert_same_weights

# The other tests use the rest. DeepSeek-V3.2 has nothing that GLM-5 lacks.
TYPES = [
    "glm4_moe",
    "glm_moe_dsa",
    "kimi_k25",
    "minimax_m2",
    "mixtral",
    "olmoe",
    "qwen2_moe",
    "qwen3_moe",
]
WITH_OWN_LAYERS = [name for name in TYPES if name != "kimi_k25"]  # Its layers are DeepSeek-V3's.


def test_every_type_has_a_checkpoint():
    assert set(FAMILIES) == {*SAVED_TYPES, "kimi_k2"}


@pytest.mark.parametrize("name", TYPES)
def test_the_engine_draws_from_transformers_logits(name, monkeypatch):
    """A prompt, and then a token at a time on its cached pages, past the end of any window."""
    (text, _), (logits, _) = expected(name)
    seen, sample = [], inputs.sample

    def recorded(logits, *options):
        jax.debug.callback(lambda rows: seen.append(rows[0]), logits)
        return sample(logits, *options)

    monkeypatch.setattr(inputs, "sample", recorded)
    model = nnx.clone(loaded(name))
    model.is_recorded = True  # So that it shares no compiled step with other tests.
    engine = mj.Engine(model, page_size=1, max_batch=1)
    prompts = [text[:length].tolist() for length in range(8, 22)]
    drawn = [completion.tokens[0] for completion in engine.generate(prompts, max_tokens=1)]
    jax.effects_barrier()
    assert relative_error(seen, logits[7:]) < 1e-5
    assert drawn == logits[7:].argmax(-1).tolist()


@pytest.mark.parametrize("name", WITH_OWN_LAYERS)
@pytest.mark.slow
def test_on_a_mesh_that_divides_nothing(name, tmp_path):
    mesh = jax.make_mesh((2,), ("expert",), devices=jax.devices()[:2])
    model, (tokens, logits) = loaded(name, mesh=mesh), expected(name)
    table, lens, at = np.arange(2)[None], np.array([21]), np.arange(21)
    cache = model.init_cache(2, 16)
    step = jax.jit(type(model).step)
    actual, _ = step(model, tokens[0], cache, table, lens, q_lens=lens, logits_at=at)
    assert relative_error(actual, logits[0]) < 1e-5
    mj.save(model, tmp_path)
    assert_same_weights(mj.load(tmp_path), loaded(name))


@pytest.mark.parametrize("name", WITH_OWN_LAYERS)
@pytest.mark.slow
def test_quantized_with_adapters_on_the_native_kernels(name, tmp_path):
    model, (tokens, logits) = nnx.clone(loaded(name, quantize="int8", group_size=8)), expected(name)
    choices = mj.explain(lambda model: model(tokens), model)
    assert {c.implementation for c in choices if c.op == "moe_ffn"} == {"native"}
    mj.save(model, tmp_path / "int8")
    assert_same_weights(mj.load(tmp_path / "int8"), model)

    mj.nn.add_adapters(model, 2, rngs=nnx.Rngs(0), dense=True)
    before = forward(model, tokens)
    # The median, since rounding may give a few tokens another expert.
    errors = np.linalg.norm(before - logits, axis=-1) / np.linalg.norm(logits, axis=-1)
    assert 1e-4 < np.median(errors) < 0.03
    for _, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        factor.set_value(np.asarray(factor[...]) + 0.05)
    mj.nn.save_adapters(model, tmp_path / "adapters")
    mj.nn.load_adapters(reopened := mj.load(tmp_path / "int8"), tmp_path / "adapters")
    reopened.config, reopened.folder = model.config, model.folder  # So as not to compile again.
    reopened.files_digest = model.files_digest
    np.testing.assert_array_equal(after := forward(reopened, tokens), forward(model, tokens))
    assert relative_error(after, before) > 0.01


@pytest.mark.slow
def test_a_norm_across_heads_has_one_devices_gradient_on_a_mesh():
    tokens, logits = expected("olmoe")
    gradient = nnx.jit(nnx.grad(lambda model: (model(tokens) * logits).sum()))
    mesh = jax.make_mesh((2,), ("expert",), devices=jax.devices()[:2])
    single, split = (
        gradient(loaded("olmoe", num_layers=1, **options)) for options in ({}, {"mesh": mesh})
    )
    wanted, actual = (np.asarray(g.blocks[0].attention.k_norm.scale[...]) for g in (single, split))
    assert relative_error(actual[: len(wanted)], wanted) < 1e-4


@pytest.mark.slow
def test_yarn_that_is_added_to_a_config_lengthens_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    short = {"max_position_embeddings": 10, "rope_parameters": ...}
    plain = mj.load(copy_of("qwen3_moe", tmp_path / "plain", **short))
    with pytest.raises(ValueError, match="10"):
        mj.Engine(plain).generate([[1] * 20], max_tokens=4)
    longer = mj.load(
        copy_of("qwen3_moe", tmp_path / "yarn", rope_scaling=yarn, **short), num_layers=1
    )
    (completion,) = mj.Engine(longer).generate([[1] * 20], max_tokens=12, stop_at_eos=False)
    assert len(completion.tokens) == 12 and longer.config.max_length == 32


def test_yarns_factor_can_be_changed_in_a_saved_folder(tmp_path):
    mj.save(loaded("qwen3_moe"), tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    config["rope_scaling"]["factor"] = 4.0
    path.write_text(json.dumps(config))
    assert read_config(path).layers[0].attention.yarn.amplitude == 1 + 0.1 * np.log(4)


def test_added_yarn_that_would_hide_the_models_theta_is_refused(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0}
    with pytest.raises(ValueError, match="hides the rope_theta of rope_parameters"):
        mj.load(copy_of("qwen3_moe", tmp_path, rope_scaling=yarn))


@pytest.mark.parametrize(
    "spellings",
    [
        {".blocks.": ".layers."},  # As Moonshot publishes it.
        {"language_model.model.blocks": "model.language_model.layers", "language_model.lm": "lm"},
    ],
)
def test_kimi_k25_under_other_prefixes(spellings, tmp_path):
    def respell(tensors):
        for old, new in spellings.items():
            names = [name for name in tensors if old in name and "language" in name]
            assert names
            tensors |= {name.replace(old, new): tensors.pop(name) for name in names}

    edit_tensors(folder := copy_of("kimi_k25", tmp_path), respell)
    assert_same_weights(mj.load(folder), loaded("kimi_k25"))

    name = "model.norm.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[f"language_model.{name}"]}))
    with pytest.raises(ValueError, match=r"model\.norm\.weight in .* mean the same"):
        mj.load(folder)


def test_minimax_as_its_publisher_writes_the_rotation(tmp_path):
    folder = copy_of("minimax_m2", tmp_path, rope_parameters=..., rope_theta=100.0, rotary_dim=4)
    config = json.loads((path := folder / "config.json").read_text())
    config.pop("partial_rotary_factor", None)
    path.write_text(json.dumps(config))
    assert read_config(path) == read_config(CHECKPOINTS / "minimax_m2/config.json")

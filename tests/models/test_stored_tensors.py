"""Every stored tensor is used, known to be surplus, or refused."""

import json
import re

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.checkpoints.loading import LoadPlan, abstract_model
from tests.models.helpers import copy_of, edit_tensors, expected, forward, relative_error

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"


def with_tensors(folder, *names, shape=(1,)):
    edit_tensors(folder, lambda t: t.update({name: np.ones(shape, np.float32) for name in names}))
    return folder


def edit_index(folder, edit):
    index = json.loads((folder / INDEX).read_text())
    edit(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def unused(name):
    return pytest.raises(ValueError, match=f"tensor {re.escape(name)}.* has no use for it")


def test_a_tied_head_with_values_of_its_own_is_used(tmp_path):
    folder = copy_of("deepseek_v2", tmp_path, tie_word_embeddings=True)
    model, (tokens, logits) = mj.load(folder), expected("deepseek_v2")
    assert relative_error(forward(model, tokens), logits) < 1e-5
    assert not model.config.tied_head and not abstract_model(folder).config.tied_head


@pytest.mark.parametrize("copy", [dict.get, dict.pop])
def test_a_tied_table_may_be_stored_twice_or_as_the_head(copy, tmp_path):
    folder = copy_of("granitemoe", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({HEAD: copy(tensors, TABLE).copy()}))
    model, (tokens, logits) = mj.load(folder), expected("granitemoe")
    assert model.embedding is None
    assert relative_error(forward(model, tokens), logits) < 1e-5


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.1.mlp.experts.8.up_proj.weight",
        "model.layers.1.mlp.gate.e_score_correction_bias",
        "model.layers.1.self_attn.indexer.wk.weight",
    ],
)
def test_a_tensor_that_would_be_left_out_is_refused(name, tmp_path):
    with unused(name):
        mj.load(with_tensors(copy_of("deepseek_v2", tmp_path), name))


def test_shared_experts_that_the_config_denies_are_refused_unless_empty(tmp_path):
    folder = copy_of("deepseek_v2", tmp_path, n_shared_experts=0)
    names = [f"model.layers.1.mlp.shared_experts.{n}_proj.weight" for n in ("down", "gate", "up")]
    with unused(names[0]):
        mj.load(folder)
    assert LoadPlan(with_tensors(folder, *names, shape=(0, 24))).model.blocks[1].ffn.shared is None


def test_known_surplus_changes_nothing(tmp_path):
    folder = with_tensors(
        copy_of("deepseek_v2", tmp_path),
        "model.layers.0.mlp.up_proj.input_scale",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.1.mlp.experts.gate_up_proj_activation_scale",
        "model.layers.2.eh_proj.weight",
        "mtp.norm.weight",
        "vision_tower.patch_embed.weight",
    )
    tokens, logits = expected("deepseek_v2")
    assert relative_error(forward(mj.load(folder), tokens), logits) < 1e-5


def test_layers_past_the_config_and_its_predictors_are_refused(tmp_path):
    name = "model.layers.3.input_layernorm.weight"
    with pytest.raises(ValueError, match=f"{name}.*num_hidden_layers is 2.*num_layers"):
        mj.load(with_tensors(copy_of("deepseek_v2", tmp_path / "a"), name), num_layers=1)
    folder = with_tensors(copy_of("deepseek_v2", tmp_path / "b", num_nextn_predict_layers=2), name)
    assert len(LoadPlan(folder).model.blocks) == 2


def test_a_shard_that_is_not_read_need_not_be_there(tmp_path):
    folder = copy_of("deepseek_v3", tmp_path)
    edit_index(
        folder, lambda index: index.update({"model.layers.2.enorm.weight": "mtp.safetensors"})
    )
    assert len(LoadPlan(folder).model.blocks) == 2
    edit_index(folder, lambda index: index.update({"lm_head.bias": "mtp.safetensors"}))
    with unused("lm_head.bias"):
        mj.load(folder)


def test_a_tensor_that_the_index_omits_still_counts(tmp_path):
    folder = with_tensors(copy_of("deepseek_v2", tmp_path), "lm_head.bias")
    (folder / "model.safetensors").rename(folder / "all.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {TABLE: "all.safetensors"}}))
    with unused("lm_head.bias"):
        mj.load(folder)

"""PEFT folders, without PEFT. test_peft_parity.py runs it."""

import json
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import moe_jax as mj
from tests.models.helpers import CHECKPOINTS, expected, forward, loaded, relative_error
from tests.models.test_merging import acting_weights, assert_act_alike, trained
from tests.models.test_saving import files_of

PEFT = Path(__file__).parents[1] / "data/peft"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0."
Q_A, Q_B = (f"{LAYER}self_attn.q_proj.lora_{x}.weight" for x in "AB")


def with_adapters(name, path):
    mj.load_adapters(model := nnx.clone(loaded(name)), path)
    return model


def altered(parent, settings=(), tensors=(), name="granitemoe"):
    """A copy of a folder that PEFT wrote. None removes a tensor."""
    folder = Path(shutil.copytree(PEFT / name, parent / name))
    config = json.loads((folder / CONFIG).read_text()) | dict(settings)
    (folder / CONFIG).write_text(json.dumps(config))
    changed = load_file(folder / WEIGHTS) | dict(tensors)
    save_file({k: v for k, v in changed.items() if v is not None}, folder / WEIGHTS)
    return folder


def pair(module, outputs, inputs, rank=2):
    shapes, rng = {"A": (rank, inputs), "B": (outputs, rank)}, np.random.default_rng(len(module))
    return {f"{module}.lora_{x}.weight": rng.random(s, np.float32) for x, s in shapes.items()}


@pytest.mark.parametrize(
    "label", ["granitemoe", "granitemoe-0.18", pytest.param("deepseek_v3", marks=pytest.mark.slow)]
)
def test_a_folder_gives_pefts_logits(label):
    name, logits = label.partition("-")[0], np.load(PEFT / label / "logits.npy")
    tokens, base_logits = expected(name)
    assert relative_error(forward(with_adapters(name, PEFT / label), tokens), logits) < 1e-5
    assert relative_error(base_logits, logits) > 0.01


@pytest.mark.parametrize("name", ["deepseek_v3", "minimax_m2"])
def test_ours_come_back_the_same_with_their_biases(name, tmp_path):
    mj.save_adapters(model := trained(name), tmp_path, format="peft")
    chex.assert_trees_all_equal(with_adapters(name, tmp_path / WEIGHTS), model)


def test_pefts_come_back_with_the_same_tensors(tmp_path):
    mj.save_adapters(with_adapters("granitemoe", PEFT / "granitemoe"), tmp_path, format="peft")
    chex.assert_trees_all_equal(*(load_file(f / WEIGHTS) for f in (tmp_path, PEFT / "granitemoe")))


def test_untrained_adapters_stay_trainable(tmp_path):
    mj.nn.add_adapters(model := nnx.clone(loaded("granitemoe")), 2, rngs=nnx.Rngs(0))
    mj.save_adapters(model, tmp_path, format="peft")
    assert with_adapters("granitemoe", tmp_path).blocks[1].ffn.up_adapter.a[...].all()


def test_single_experts_with_their_own_ranks_in_bfloat16(tmp_path):
    experts = f"{LAYER}block_sparse_moe.experts"
    tensors = pair(f"{experts}.1.w3", 12, 24) | pair(f"{experts}.3.w3", 12, 24, rank=1)
    save_file({k: v.astype(jnp.bfloat16) for k, v in tensors.items()}, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "rank_pattern": {"3.w3": 1}}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    wanted, stored = acting_weights(loaded("mixtral")), load_file(tmp_path / WEIGHTS)
    for expert, scale in ((1, 1.5), (3, 3.0)):
        a, b = (np.float64(stored[f"{experts}.{expert}.w3.lora_{x}.weight"]) for x in "AB")
        wanted["blocks.0.ffn.up_adapter"][expert] += scale * (b @ a).T
    assert_act_alike(acting_weights(with_adapters("mixtral", tmp_path)), wanted)


def test_a_decoder_inside_a_larger_model_has_its_prefix(tmp_path):
    mj.save_adapters(model := trained("kimi_k25"), tmp_path, format="peft")
    tensors = load_file(tmp_path / WEIGHTS)
    longer = {k.replace(".layers.", ".language_model.layers."): v for k, v in tensors.items()}
    save_file(longer, tmp_path / WEIGHTS)
    config = (tmp_path / CONFIG).read_text().replace(".layers.", ".language_model.layers.")
    (tmp_path / CONFIG).write_text(config)
    chex.assert_trees_all_equal(with_adapters("kimi_k25", tmp_path), model)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, 'peft_type must be "LORA"'),
        ({"use_dora": True}, {}, "use_dora must be off"),
        ({"use_new_variant": {"k": 1}}, {}, "use_new_variant must be off"),
        ({"init_lora_weights": "olora"}, {}, "init_lora_weights must be"),
        ({"lora_alpha": "16"}, {}, "lora_alpha must be a positive number"),
        ({"rank_pattern": {"(": 1}}, {}, "no regular expression"),
        ({"r": 4}, {}, "the rank 4 in adapter_config.json"),
        ({"peft_version": None}, {}, "peft_version must be the release"),
        ({"peft_version": "0.19.1.dev0@abc"}, {}, "peft_version must be the release"),
        ({}, {Q_B: None}, "lacks model.layers.0.self_attn.q_proj.lora_B"),
        ({}, {Q_A: np.ones((2, 25), "f")}, r"q_proj has B \(24, 2\) and A \(2, 25\)"),
        ({}, {Q_A: np.ones((2, 24), "i1")}, "is I8"),
        ({}, {f"{LAYER}self_attn.q_proj.base_layer.bias": np.ones(24, "f")}, "no place for .*bias"),
        ({}, pair("base_model.model.lm_head", 67, 24), "no place for lm_head. "),
        ({}, pair(f"{LAYER}block_sparse_moe.router", 6, 24), "no place for .*router"),
        ({}, pair(f"{LAYER}block_sparse_moe.experts.0.up_proj", 12, 24), "under two names"),
        ({}, pair("base_model.model.model.layers.2.self_attn.q_proj", 24, 24), "for .*layers.2"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(settings, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        mj.load_adapters(model := trained("granitemoe"), altered(tmp_path, settings, tensors))
    chex.assert_trees_all_equal(model, trained("granitemoe"))


def test_bad_files_and_arguments(tmp_path):
    pickled, damaged = altered(tmp_path / "pickled"), altered(tmp_path / "damaged")
    (pickled / WEIGHTS).rename(pickled / "adapter_model.bin")
    (damaged / WEIGHTS).write_bytes((damaged / WEIGHTS).read_bytes()[:-4])
    model, extra, out = trained("granitemoe"), trained("granitemoe"), tmp_path / "out"
    extra.head.adapter = nnx.data(nnx.clone(extra.blocks[0].attention.out.adapter))
    for call, message in [
        (lambda: mj.load_adapters(model, pickled), "is a pickle"),
        (lambda: mj.load_adapters(model, pickled / "adapter_model.bin"), "is a pickle"),
        (lambda: mj.load_adapters(model, damaged), "is damaged"),
        (lambda: mj.load_adapters(model, tmp_path), "not a PEFT folder"),
        (lambda: mj.load_adapters(model, out), "no adapter file or PEFT folder"),
        (lambda: mj.load_adapters(model.blocks[0], damaged), "for a whole model"),
        (lambda: mj.nn.load_adapters(model, damaged), "moe_jax.load_adapters also reads"),
        (lambda: mj.save_adapters(model, out, format="gguf"), "format must be"),
        (lambda: mj.save_adapters(model, "", format="peft"), "path is empty"),
        (lambda: mj.save_adapters(extra, out, format="peft"), "no place for head.adapter"),
        (lambda: mj.save_adapters(loaded("granitemoe"), out, format="peft"), "no adapters to save"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not out.exists()


def test_saving_replaces_only_our_own_adapters(tmp_path):
    model = trained("granitemoe")
    before = files_of(theirs := altered(tmp_path))
    with pytest.raises(ValueError, match="that moe-jax did not save"):
        mj.save_adapters(model, theirs, format="peft")
    assert files_of(theirs) == before

    ours = Path(shutil.copytree(PEFT / "ours_v1", tmp_path / "ours"))
    assert_act_alike(
        *(acting_weights(with_adapters("granitemoe", f)) for f in (ours, PEFT / "granitemoe"))
    )
    (ours / "README.md").write_text("mine")
    mj.save_adapters(model, ours, format="peft")
    assert sorted(path.name for path in ours.iterdir()) == ["README.md", CONFIG, WEIGHTS]
    assert (ours / "README.md").read_text() == "mine"
    chex.assert_trees_all_equal(with_adapters("granitemoe", ours), model)


def test_a_new_model_is_not_taken_for_the_checkpoint_beside_its_config(tmp_path):
    model = mj.init(CHECKPOINTS / "granitemoe")
    mj.nn.add_adapters(model, 2, rngs=nnx.Rngs(0))
    mj.save_adapters(model, tmp_path, format="peft")
    assert json.loads((tmp_path / CONFIG).read_text())["base_model_name_or_path"] is None


@pytest.mark.slow
def test_a_model_on_a_mesh_reads_writes_and_merges(tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "expert"), devices=jax.devices()[:4])
    mj.load_adapters(model := mj.load(CHECKPOINTS / "granitemoe", mesh=mesh), PEFT / "granitemoe")
    mj.save_adapters(model, tmp_path / "peft", format="peft")
    chex.assert_trees_all_equal(
        *(load_file(f / WEIGHTS) for f in (tmp_path / "peft", PEFT / "ours_v1"))
    )
    mj.nn.merge_adapters(model)
    mj.save(model, tmp_path / "merged")
    tokens, logits = expected("granitemoe")[0], np.load(PEFT / "granitemoe/logits.npy")
    for merged in (model, mj.load(tmp_path / "merged")):
        assert relative_error(forward(merged, tokens), logits) < 1e-5


def test_a_merged_model_is_not_saved_beside_its_adapters(tmp_path):
    model = trained("granitemoe")
    mj.save_adapters(model, tmp_path, format="peft")
    mj.nn.merge_adapters(model)
    with pytest.raises(ValueError, match="holds PEFT adapters, which transformers would add"):
        mj.save(model, tmp_path, overwrite=True)
    assert set(files_of(tmp_path)) == {CONFIG, WEIGHTS}


def test_adapters_do_not_inherit_the_routing_biases_of_others(tmp_path):
    mj.save_adapters(trained("deepseek_v3"), tmp_path / "biased.safetensors")
    model = with_adapters("deepseek_v3", PEFT / "deepseek_v3")
    mj.load_adapters(model, tmp_path / "biased.safetensors")
    for changed in (model, nnx.clone(model), trained("deepseek_v3")):
        with pytest.raises(ValueError, match="need the base model's routing biases"):
            mj.load_adapters(changed, PEFT / "deepseek_v3")

"""A model saved in format version 1 keeps the meaning that its config had then."""

import dataclasses
import math

import pytest

import moe_jax as mj
from moe_jax.models.config import read_config
from moe_jax.nn import Yarn
from moe_jax.nn.rotary import Rotary
from tests.models.helpers import copy_of, expected, forward, loaded, relative_error

YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 16}


def version_1(name, parent, **changes):
    return copy_of(name, parent, moe_jax_format_version=1, **changes)


# The values are those that the release which wrote version 1 read.
@pytest.mark.parametrize(
    ("name", "changes", "attribute", "value"),
    [
        ("deepseek_v3", {"norm_topk_prob": None}, "moes.0.normalize", True),
        ("deepseek_v3", {"rope_interleave": None}, "layers.0.attention.rope_interleaved", True),
        ("deepseek_v3", {"rms_norm_eps": None}, "norm_eps", 1e-6),
        ("deepseek_v3", {"scoring_func": "softmax"}, "moes.0.scoring", "softmax"),
        ("deepseek_v3", {"topk_method": "group_limited_greedy"}, "moes.0.use_bias", False),
        ("deepseek_v3", {"logits_scaling": 3}, "logits_divisor", 3),
        ("deepseek_v3", {"mlp_layer_types": ["sparse", "dense"]}, "layers.1.moe", None),
        ("deepseek_v3", {"num_local_experts": 4, "is_causal": False}, "moes.0.num_experts", 8),
        ("deepseek_v3", {"rope_scaling": {}}, "layers.0.attention.yarn", None),
        (
            "deepseek_v3",
            {"original_max_position_embeddings": 99},
            "layers.0.attention.yarn.original_length",
            16,
        ),
        ("deepseek_v2", {"rope_interleave": False}, "layers.0.attention.rope_interleaved", False),
        ("deepseek_v2", {"norm_topk_prob": True}, "moes.0.normalize", False),
        (
            "deepseek_v2",
            {"norm_topk_prob": True, "topk_method": "noaux_tc"},
            "moes.0.normalize",
            True,
        ),
        (
            "deepseek_v2",
            {"rope_scaling": {"type": "yarn", "factor": 4}, "max_position_embeddings": ...},
            "layers.0.attention.yarn.original_length",
            4096,
        ),
        ("glm4_moe_lite", {"head_dim": 14}, "layers.0.attention.rope_dim", 8),
        ("granitemoe", {"rope_interleave": True}, "layers.0.attention.rope_interleaved", False),
        (
            "granitemoe",
            {"rope_parameters": YARN | {"mscale": 0.5}},
            "layers.0.attention.yarn.amplitude",
            1 + 0.05 * math.log(40),
        ),
    ],
)
def test_a_key_that_is_now_read_differently(name, changes, attribute, value, tmp_path):
    config = read_config(version_1(name, tmp_path, **changes) / "config.json")
    for name in attribute.split("."):
        config = config[int(name)] if name.isdigit() else getattr(config, name)
    assert config == value


def test_a_ramp_that_runs_backwards_stays_a_step_and_is_refused_in_other_files(tmp_path):
    rope = YARN | {"beta_fast": 0.1, "beta_slow": 32}
    saved = read_config(
        version_1("deepseek_v3", tmp_path / "a", rope_parameters=rope) / "config.json"
    )
    then = Rotary(8, 10_000.0, True, Yarn(40, original_length=16, beta_fast=0.1, beta_slow=32))
    now = dataclasses.replace(then, yarn=saved.layers[0].attention.yarn)
    assert now.frequencies().tolist() == then.frequencies().tolist()
    with pytest.raises(ValueError, match=r"beta_fast, beta_slow.* runs backwards"):
        mj.load(copy_of("deepseek_v3", tmp_path / "b", rope_parameters=rope))


def test_the_meaning_survives_another_save(tmp_path):
    changes = {"logits_scaling": 2, "norm_topk_prob": None, "rope_interleave": None}
    mj.save(mj.load(version_1("deepseek_v3", tmp_path, **changes)), tmp_path / "saved")
    tokens, logits = expected("deepseek_v3")
    assert relative_error(forward(mj.load(tmp_path / "saved"), tokens), logits / 2) < 1e-5


def test_routing_that_transformers_lacks_survives_another_save(tmp_path):
    model = mj.load(version_1("deepseek_v3", tmp_path, scoring_func="softmax"))
    mj.save(model, tmp_path / "saved")
    assert read_config(tmp_path / "saved/config.json").moes == model.config.moes
    assert model.config.moes[0].scoring == "softmax"


def test_a_tied_model_of_version_1_keeps_its_float_table(tmp_path):
    model = mj.load(copy_of("version_1", tmp_path, tie_word_embeddings=True))
    tokens, _ = expected("deepseek_v3")
    assert model.embedding is not None
    assert (forward(model, tokens) == forward(loaded("version_1"), tokens)).all()

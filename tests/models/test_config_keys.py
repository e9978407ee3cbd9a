"""Whatever is done to a key of config.json, the logits are transformers' or the key is refused."""

import dataclasses
import json

import pytest

import moe_jax as mj
from moe_jax.models.config import read_config
from moe_jax.models.families import FAMILIES
from moe_jax.models.fields import Fields
from tests.models.helpers import expected, forward, relative_error

pytest.importorskip("transformers", reason="needs the parity extra")

import torch
import transformers

from tests.models.make_checkpoints import CONFIGS, auto_class, save, yarn

ONE_LAYER = {
    "num_hidden_layers": 1,
    "rope_parameters": yarn(1.3, 0.8, beta_fast=2.0, beta_slow=0.1),
}
# With 16 experts, V3's default groups are possible too.
ROUTED = ONE_LAYER | {"n_routed_experts": 16, "routed_scaling_factor": 4.0}
SETTINGS = {
    "deepseek_v2": ROUTED | {"first_k_dense_replace": 0},
    "deepseek_v3": ROUTED | {"first_k_dense_replace": 0},
    "deepseek_v32": ROUTED | {"first_k_dense_replace": 0},
    "glm_moe_dsa": {"first_k_dense_replace": 0},
    "glm4_moe_lite": ROUTED | {"mlp_layer_types": ["sparse"], "n_group": 4, "topk_group": 2},
    "granitemoe": ONE_LAYER | {"rms_norm_eps": 1e-2},
    "glm4_moe": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "kimi_k25": {"text_config": CONFIGS["kimi_k25"]["text_config"] | {"num_hidden_layers": 1}},
    "minimax_m2": {"num_hidden_layers": 1},
    "mixtral": ONE_LAYER | {"head_dim": 4},
    "olmoe": {"num_hidden_layers": 1},
    "qwen2_moe": {"num_hidden_layers": 1},
    "qwen3_moe": {"num_hidden_layers": 1, "mlp_only_layers": []},
}
# Keys that some type reads and another does not, or that transformers does not write.
ADDED = {
    "attention_multiplier": 0.5,
    "clip_qkv": 0.5,
    "embedding_multiplier": 2.0,
    "first_k_dense_replace": 1,
    "index_skip_topk_offset": 0,
    "index_topk_freq": 2,
    "index_topk_pattern": "FS",
    "indexer_rope_interleave": True,
    "is_causal": False,
    "logits_scaling": 3.0,
    "mlp_bias": True,
    "mlp_layer_types": ["dense"],
    "moe_layer_freq": 2,
    "norm_topk_prob": True,
    "num_experts": 8,
    "num_local_experts": 8,
    "original_max_position_embeddings": 640,
    "partial_rotary_factor": 0.5,
    "per_layer_config": {"0": {"rms_norm_eps": 0.5}},
    "residual_multiplier": 0.5,
    "rope_interleave": False,
    "rope_scaling": {"type": "default"},
    "rope_theta": 50.0,
    "rotary_dim": 2,
    "scoring_func": "softmax",
    "sliding_window": 3,
    "topk_method": "greedy",
    "transformers_weights": "other.safetensors",
    "use_sliding_window": True,
}
ADDED_TO_ROPE = {
    "attention_factor": 1.5,
    "truncate": False,
    "type": "default",
    "full_attention": {},
}
NOT_IN_LOGITS = {"max_length": None, "eos_tokens": (), "dtype": None}


@pytest.fixture(autouse=True)
def one_thread():
    """On arrays this small, PyTorch's threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def one_key_changed(values, added):
    for key in values | added:
        others = {k: v for k, v in values.items() if k != key}
        usual = (added | values)[key]
        if key in values:
            yield key, others
        for value in (None, type(usual)(), added.get(key)):
            yield key, others | {key: value}


def variants(config):
    if "text_config" in config:  # That section is DeepSeek-V3's config.
        yield from one_key_changed(config, {"rope_theta": 50.0, "rms_norm_eps": 0.5})
        return
    yield from one_key_changed(config, ADDED)
    rope = config["rope_parameters"]
    for key, section in one_key_changed(rope, ADDED_TO_ROPE):
        yield key, config | {"rope_parameters": section}
    renamed = {"rope_type": "type", "dtype": "torch_dtype"}
    older = {renamed.get(k, k): v for k, v in config.items() if k != "rope_parameters"}
    older["rope_scaling"] = {renamed.get(k, k): v for k, v in rope.items() if k != "rope_theta"}
    older["rope_theta"] = rope["rope_theta"]
    for key, values in one_key_changed(
        {k: older.pop(k) for k in ("rope_theta", "rope_scaling")}, {"rope_parameters": rope}
    ):
        yield key, older | values


def their_logits(name, folder, tokens):
    model = auto_class(name).from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(input_ids=torch.tensor(tokens), return_dict=True).logits.numpy()


def with_deepseeks_amplitude(values):
    """Spells out the one departure from transformers, which `Family` explains."""
    rope = values.get("rope_parameters") or {}
    if not str(values.get("model_type")).startswith("deepseek") or "factor" not in rope:
        return values
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return values
    gain = transformers.modeling_rope_utils.yarn_get_mscale
    top = gain(rope["factor"], 1 if rope.get("mscale") is None else rope["mscale"])
    bottom = gain(rope["factor"], rope.get("mscale_all_dim") or 0)
    return values | {"rope_parameters": rope | {"attention_factor": top / bottom}}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_key_absent_null_empty_or_respelled(name, tmp_path):
    save(tmp_path, CONFIGS[name] | SETTINGS[name], seed=2)
    path, (tokens, unchanged) = tmp_path / "config.json", expected(tmp_path)
    cases = {json.dumps(values): key for key, values in variants(json.loads(path.read_text()))}
    ours, wrong = {}, []
    for text, key in cases.items():
        path.write_text(text)
        try:
            config = dataclasses.replace(read_config(path), **NOT_IN_LOGITS)
            if config not in ours:
                ours[config] = forward(mj.load(tmp_path), tokens)
        except ValueError as error:
            message = str(error).replace(str(tmp_path), "")
            if not any(
                n in message for n in (key, FAMILIES[name].aliases.get(key, key), "tensor ")
            ):
                wrong.append((key, message))
            continue
        path.write_text(json.dumps(with_deepseeks_amplitude(json.loads(text))))
        try:
            theirs = their_logits(name, tmp_path, tokens)
        except Exception:  # Then the key must be one that has no bearing on the logits.
            theirs = unchanged
        if not relative_error(ours[config], theirs) < 1e-5:
            wrong.append((key, text))
    assert not wrong, "\n".join(map(str, wrong))
    assert len(ours) > (1 if name == "kimi_k25" else 3)


@pytest.mark.parametrize("name", sorted(SETTINGS.keys() - {"kimi_k25"}))
def test_defaults_and_aliases_are_transformers(name):
    family, theirs = FAMILIES[name], transformers.AutoConfig.for_model(name)
    values = theirs.to_dict() | theirs.rope_parameters
    defaults = family.settings(Fields({"num_attention_heads": 1}, name)).values | family.defaults
    # transformers derives these from others.
    shared = defaults.keys() & values.keys() - {"mlp_layer_types", "sliding_window"}
    shared -= {"num_attention_heads", "num_key_value_heads"} - family.defaults.keys()
    assert {"max_position_embeddings", "rms_norm_eps", "rope_theta"} < shared
    assert {key: defaults[key] for key in shared} == {key: values[key] for key in shared}
    aliases = {k: v for k, v in theirs.attribute_map.items() if k != "num_mtp_layers"}
    assert [*map(set, family.aliases.items())] == [*map(set, aliases.items())]

"""PEFT folders, against the installed PEFT."""

import json

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import moe_jax as mj
from tests.models.helpers import CHECKPOINTS, expected, forward, loaded, relative_error
from tests.models.test_merging import trained

pytest.importorskip("torch", reason="needs the parity extra")
transformers = pytest.importorskip("transformers", reason="needs the parity extra")
peft = pytest.importorskip("peft", reason="needs the parity extra")

from tests.models.make_peft import EXPERTS, base_model, logits_of, make  # noqa: E402

# PEFT only warns of tensors that it lacks or cannot place.
pytestmark = pytest.mark.filterwarnings("error:.*(missing|unexpected).*keys")


def assert_gives(logits, name, folder):
    mj.load_adapters(model := nnx.clone(loaded(name)), folder)
    tokens, base_logits = expected(name)
    assert relative_error(forward(model, tokens), logits) < 1e-5
    assert relative_error(base_logits, logits) > 0.01


@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe", "minimax_m2", "qwen2_moe"])
def test_peft_opens_ours(name, tmp_path):
    mj.save_adapters(trained(name), tmp_path, format="peft")
    base = base_model(name)
    logits = logits_of(peft.PeftModel.from_pretrained(base, tmp_path), name)
    assert relative_error(forward(trained(name), expected(name)[0]), logits) < 1e-5
    assert relative_error(expected(name)[1], logits) > 0.01


def test_peft_opens_experts_alone_and_saves_them_for_us(tmp_path):
    model = trained("mixtral", dense=False)
    del model.blocks[0].ffn.down_adapter, model.blocks[1].ffn.gate_adapter
    mj.save_adapters(model, tmp_path / "ours", format="peft")
    theirs = peft.PeftModel.from_pretrained(base_model("mixtral"), tmp_path / "ours")
    logits = logits_of(theirs, "mixtral")
    assert relative_error(forward(model, expected("mixtral")[0]), logits) < 1e-5
    theirs.save_pretrained(tmp_path / "theirs")
    assert_gives(logits, "mixtral", tmp_path / "theirs")


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("deepseek_v2", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("granitemoe", {"target_modules": "all-linear", "target_parameters": EXPERTS}),
        ("mixtral", {"target_modules": ["k_proj", "w2"], "layers_to_transform": [1]}),
        (
            "qwen2_moe",
            {
                "target_modules": ["v_proj"],
                "target_parameters": ["q_proj.weight", EXPERTS[0]],
                "alpha_pattern": {"q_proj.weight": 9},
                "use_rslora": True,
            },
        ),
    ],
)
def test_we_open_pefts(name, config, tmp_path):
    assert_gives(make(name, tmp_path, r=2, lora_alpha=5, **config), name, tmp_path)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("mixtral", ["w1", "w2", "w3"]), ("olmoe", ["gate_proj", "up_proj", "down_proj"])],
)
def test_an_adapter_for_each_expert_as_transformers_4_had_them(name, targets, tmp_path):
    rng, tensors = np.random.default_rng(0), {}
    for key, weight in load_file(CHECKPOINTS / name / "model.safetensors").items():
        if key.split(".")[-2] in targets:
            for x, shape in (("A", (2, weight.shape[1])), ("B", (len(weight), 2))):
                stored = f"base_model.model.{key.removesuffix('weight')}lora_{x}.weight"
                tensors[stored] = rng.normal(0, 0.2, shape).astype(np.float32)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    theirs = peft.PeftModel.from_pretrained(base_model(name), tmp_path)
    assert_gives(logits_of(theirs, name), name, tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target_modules": "all-linear"}, r"no place for .*\.kv_b_proj, .*\.1\.mlp\.gate\. "),
        ({"target_modules": ["lm_head", "embed_tokens"]}, "no place for lm_head, .*embed_tokens"),
        ({"use_dora": True}, "use_dora must be off"),
        ({"lora_bias": True}, "lora_bias must be off"),
        ({"modules_to_save": ["norm"]}, "modules_to_save must be off"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights must be .* got "pissa"'),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_has_no_place_is_named(config, message, tmp_path):
    make("deepseek_v3", tmp_path, **{"r": 2, "target_modules": ["o_proj"]} | config)
    with pytest.raises(ValueError, match=message):
        mj.load_adapters(nnx.clone(loaded("deepseek_v3")), tmp_path)


def test_transformers_opens_a_merged_model(tmp_path):
    model = trained("deepseek_v3")
    wanted = forward(model, expected("deepseek_v3")[0])
    mj.nn.merge_adapters(model)
    mj.save(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits_of(theirs, "deepseek_v3"), wanted) < 1e-5

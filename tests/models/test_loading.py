"""Reading configs and checkpoints: the good, the untidy and the broken."""

import json
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.checkpoints.locate import shipped_configs
from moe_jax.models.config import read_config
from tests.models.helpers import CHECKPOINTS, add_tokenizer, copy_of, edit_tensors, loaded

ROUTER = "model.layers.1.mlp.gate"


def refused(message):
    return pytest.raises(ValueError, match=re.escape(message))


@pytest.mark.parametrize(
    ("name", "softmax_scale", "billions"),
    [
        ("deepseek-v2-lite", 0.114721, 15.7),
        ("deepseek-v2", 0.114721, 236),
        ("deepseek-v3", 0.135234, 671),
        ("deepseek-r1", 0.135234, 671),
        ("deepseek-v3.2", 0.135234, 672),
        ("glm-5", 0.0625, 744),
        ("glm-5.2", 0.0625, 743),
        ("kimi-k2", 0.130861, 1026),
        ("moonlight", 0.072169, 16.0),
        ("glm-4.7-flash", 0.0625, 30.0),
        ("granite-3.1-1b-a400m", 0.015625, 1.335),
        ("qwen3-30b-a3b", 0.088388, 30.5),
        ("glm-4.5-air", 0.088388, 106.9),
    ],
)
def test_shipped_configs_have_the_published_sizes(name, softmax_scale, billions):
    config = read_config(shipped_configs()[name])
    model = abstract_model(name, num_layers=len(config.layers) - len(config.moes) + 1)

    def size(module):
        return sum(leaf.size for leaf in jax.tree.leaves(module))

    total = size(model) + size(model.blocks[-1]) * (len(config.layers) - len(model.blocks))
    assert total / 1e9 == pytest.approx(billions, rel=3e-3)
    assert model.blocks[0].attention.scale == pytest.approx(softmax_scale, abs=1e-6)


def test_the_abstract_model_has_the_loaded_models_shapes():
    real = mj.load("tiny", random_weights=True, quantize="int8")
    abstract = abstract_model("tiny", quantize="int8", dtype=jnp.float32)
    chex.assert_trees_all_equal_shapes_and_dtypes(real, abstract)


def test_quantization_recipe():
    def formats(**options):
        model = abstract_model("deepseek-v2-lite", num_layers=2, **options)
        block = model.blocks[1]
        assert block.ffn.router.kernel.dtype == jnp.float32
        matrices = (block.ffn.up, block.ffn.shared.down.kernel, model.head.kernel)
        assert not any(isinstance(matrix, nnx.Param) for matrix in matrices)
        return [(matrix.get_value().kind, matrix.get_value().group_size) for matrix in matrices]

    assert formats(quantize="int8") == [("int8", 32)] * 3
    assert formats(quantize="int4") == [("int4", 32), ("int8", 32), ("int8", 32)]
    assert formats(quantize="int4", group_size=64) == [("int4", 64), ("int8", 64), ("int8", 64)]


def test_the_routing_bias_stays_float32(tmp_path):
    folder = copy_of("glm4_moe_lite", tmp_path, num_experts_per_tok=1)
    bias = np.array([7.00, 7.01, 0, 0, 0, 0, 0, 0], np.float32)
    edit_tensors(folder, lambda t: t.update({f"{ROUTER}.e_score_correction_bias": bias}))
    router = mj.load(folder, dtype="bfloat16").blocks[1].ffn.router
    assert router(jnp.zeros((1, 24), jnp.bfloat16)).experts.tolist() == [[1]]


def test_dtype_defaults_to_the_checkpoints(tmp_path):
    folder = copy_of("granitemoe", tmp_path, dtype=...)
    edit_tensors(folder, lambda t: t.update({k: v.astype(jnp.bfloat16) for k, v in t.items()}))
    assert mj.load(folder).init_cache(1, 1)[0].keys.dtype == jnp.bfloat16


def test_tensors_past_the_last_layer_are_left_alone(tmp_path):
    """That is where a multi-token-prediction head is stored."""
    model = mj.load(copy_of("deepseek_v2", tmp_path, num_hidden_layers=1))
    chex.assert_trees_all_equal(list(model.blocks), list(loaded("deepseek_v2").blocks)[:1])


def test_both_spellings_of_rope_read_the_same(tmp_path):
    path = CHECKPOINTS / "deepseek_v2/config.json"
    rope = json.loads(path.read_text())["rope_parameters"]
    theta, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    old = copy_of("deepseek_v2", tmp_path, rope_parameters=..., rope_theta=theta, rope_scaling=rope)
    assert read_config(old / "config.json") == read_config(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, tmp_path):
    path = CHECKPOINTS / "granitemoe/config.json"
    (tmp_path / "c.json").write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_config(tmp_path / "c.json") == read_config(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, '"qwen2_moe" or "qwen3_moe", got "llama"'),
        ({"kv_lora_rank": ...}, "has no kv_lora_rank"),
        ({"hidden_size": "24"}, 'hidden_size must be an integer from 1 to 2147483648, got "24"'),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 1 to 1024"),
        ({"n_routed_experts": 10**9}, "n_routed_experts must be an integer from 1 to 8192"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number, got NaN"),
        ({"attention_bias": True}, "attention_bias must be false, got true"),
        ({"hidden_act": "gelu"}, 'got "gelu"'),
        ({"rope_parameters": {"rope_type": "llama3"}}, 'rope_type must be "default" or "yarn"'),
        ({"quantization_config": {"quant_method": "awq"}}, 'or "moe-jax", got "awq"'),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok must be at most 4"),
        ({"n_group": 3}, "n_group must be a number of equal groups"),
        ({"n_group": ...}, "has no n_group"),
        ({"n_shared_experts": None}, "n_shared_experts must not be null"),
        ({"scoring_func": "sigmoid"}, 'scoring_func must be "softmax"'),
        ({"num_hidden_layers": 3}, "tensor model.layers.2.input_layernorm.weight is missing"),
        ({"v_head_dim": 11}, "has shape [48, 14], but config.json implies [51, 14]"),
    ],
)
def test_a_bad_config_is_refused(changes, message, tmp_path):
    with refused(message):
        mj.load(copy_of("deepseek_v2", tmp_path, **changes))


def test_a_missing_tensor_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    folder = copy_of("deepseek_v2", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    with refused(f"tensor {name} is missing"):
        mj.load(folder)


def test_an_integer_tensor_is_refused(tmp_path):
    folder = copy_of("deepseek_v2", tmp_path)
    edit_tensors(folder, lambda t: t.update({f"{ROUTER}.weight": np.ones((8, 24), np.int8)}))
    with refused("has dtype I8"):
        mj.load(folder)


@pytest.mark.parametrize(
    ("keep", "message"),
    [(0, "is truncated"), (100, "is truncated"), (-1, "tensor model.norm.weight is truncated")],
)
def test_a_truncated_file_is_named(keep, message, tmp_path):
    path = copy_of("granitemoe", tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with refused(str(path)) as error:
        mj.load(path.parent)
    assert message in str(error.value)


def test_shards_must_be_present_and_inside_the_folder(tmp_path):
    folder = copy_of("deepseek_v3", tmp_path)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with refused("model-00002-of-00003.safetensors, which holds tensor model."):
        mj.load(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with refused("'../b', which is not a plain file name"):
        mj.load(folder)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("no-such-model", {}, "moonlight, qwen3-30b-a3b, tiny"),
        ("/no/such/folder", {}, "'/no/such/folder' is not a folder"),
        (CHECKPOINTS, {}, "config.json is missing"),
        ("tiny", {}, "ask for random weights"),
        (CHECKPOINTS / "granitemoe", {"revision": "main"}, "revision='main' needs a hub id"),
        ("owner/name", {"revision": 3}, "revision must be a branch, a tag or a commit, got 3"),
        ("tiny", {"quantize": "int3"}, "got 'int3'"),
        ("tiny", {"dtype": jnp.int8}, "dtype must be one of"),
        ("tiny", {"dtype": "bf16"}, "got 'bf16'"),
        ("tiny", {"group_size": 32}, "means nothing without quantize"),
        ("tiny", {"random_weights": True, "num_layers": 3}, "1 to 2 layers to keep, not 3"),
    ],
)
def test_bad_arguments_are_refused(name, options, message):
    with refused(message):
        mj.load(name, **options)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model-00002-of-00003.safetensors",
        "model.safetensors",
        "model.safetensors.index.json",
        "tiktoken.model",
        "tokenizer.json",
    ],
)
def test_a_stand_in_for_a_file_is_explained(name, tmp_path):
    path = copy_of("deepseek_v3", tmp_path) / name
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with refused(f"{name} is a Git LFS pointer"):
        mj.load(path.parent)
    path.unlink()
    path.symlink_to("../../blobs/0a1b")
    with refused(f"{name} is a link to ../../blobs/0a1b, which does not exist"):
        mj.load(path.parent)


def test_an_absent_key_has_transformers_default(tmp_path):
    absent = dict.fromkeys(["n_shared_experts", "n_group", "topk_group"], ...)
    folder = copy_of("deepseek_v3", tmp_path, n_routed_experts=16, **absent)
    moe = read_config(folder / "config.json").moes[0]
    assert (moe.shared_width // moe.width, moe.num_groups, moe.top_groups) == (1, 8, 4)


def test_jit_returns_a_model_with_its_own_files(tmp_path):
    folder, identity = copy_of("granitemoe", tmp_path), jax.jit(lambda model: model)
    for template in ("first", "second"):
        model = mj.load(add_tokenizer(folder, template))
        assert identity(model).config.files == model.config.files


def test_the_progress_bar_fills(capsys):
    mj.load(CHECKPOINTS / "granitemoe", progress=True)
    assert "100%" in capsys.readouterr().err

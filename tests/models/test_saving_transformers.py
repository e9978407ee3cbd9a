"""Saved folders, opened by the installed transformers and compressed-tensors."""

import base64
import json

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.checkpoints.locate import shipped_configs
from moe_jax.nn.basic import Frozen
from tests.models.helpers import (
    CHECKPOINTS,
    SAVED_TYPES,
    copy_of,
    expected,
    forward,
    loaded,
    relative_error,
)
from tests.models.test_quantized_checkpoints import QUANTIZED, dequantized
from tests.models.test_saving import INT4, assert_same_weights, saved

transformers = pytest.importorskip("transformers", reason="needs the parity extra")
torch = pytest.importorskip("torch", reason="needs the parity extra")

TOKENS = expected("deepseek_v3")[0]
SMALL = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 16,
    "moe_intermediate_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "n_routed_experts": 16,
}


def opened(model, folder, **options):
    mj.save(model, folder)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return theirs


def assert_same_logits_once_trained(model, folder):
    noise = np.random.default_rng(0)
    model = jax.tree.map(lambda a: np.asarray(a) + noise.normal(0, 0.1, a.shape).astype("f"), model)
    with torch.no_grad():
        logits = opened(model, folder)(torch.tensor(TOKENS)).logits.numpy()
    assert relative_error(forward(model, TOKENS), logits) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("deepseek_v3", {"tie_word_embeddings": True}, {}),
        ("glm4_moe_lite", {}, {"num_layers": 1}),
        ("glm_moe_dsa", {}, {"num_layers": 1}),
        ("granitemoe", {}, {}),
        ("kimi_k25", {}, {}),
        ("minimax_m2", {}, {}),
        ("qwen2_moe", {}, {"num_layers": 1}),
    ],
)
def test_a_checkpoint(name, changes, options, tmp_path):
    model = mj.load(copy_of(name, tmp_path, **changes), **options)
    assert_same_logits_once_trained(model, tmp_path / "saved")


@pytest.mark.parametrize("name", ["kimi-k2", "deepseek-v2-lite"])
def test_random_weights_from_a_shipped_config(name, tmp_path):
    config = json.loads(shipped_configs()[name].read_text()) | SMALL
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = mj.load(tmp_path / "config.json", random_weights=True, num_layers=2, dtype="float32")
    assert_same_logits_once_trained(model, tmp_path / "saved")


def test_the_dtype_is_the_models(tmp_path):
    model = mj.load(copy_of("granitemoe", tmp_path), dtype="bfloat16", num_layers=1)
    table = opened(model, tmp_path / "saved").get_input_embeddings().weight.detach()
    assert table.dtype == torch.bfloat16
    np.testing.assert_array_equal(table.float(), np.float32(model.head.kernel[...]).T)


def test_a_quantized_bfloat16_model_runs_in_that_dtype(tmp_path):
    config = json.loads(shipped_configs()["qwen3-30b-a3b"].read_text()) | SMALL
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_experts": 16}))
    model = mj.load(tmp_path / "config.json", random_weights=True, num_layers=1, quantize="int4")
    with torch.no_grad():
        logits = opened(model, tmp_path / "saved")(torch.tensor(TOKENS)).logits
    assert logits.dtype == torch.bfloat16
    assert relative_error(forward(dequantized(model), TOKENS), logits.float().numpy()) < 0.05


def assert_same_logits_but_for_activations(model, folder, **options):
    """transformers leaves activations as floats, so ours must too for a tight comparison."""
    with torch.no_grad():
        logits = opened(model, folder, **options)(torch.tensor(TOKENS)).logits.numpy()
    assert relative_error(forward(dequantized(model), TOKENS), logits) < 1e-5
    assert_same_weights(mj.load(folder), model)


def with_quantized(name, matrices, kind, group_size):
    """A float checkpoint, but for the variables that `matrices(block)` lists as attributes."""
    model = nnx.clone(loaded(name))
    quantize = jax.jit(lambda w: mj.pack(mj.quantize(w, kind, axis=-2, group_size=group_size)))
    for owner, attribute in matrices(model.blocks[1]):
        setattr(owner, attribute, Frozen(quantize(getattr(owner, attribute)[...])))
    return model


def experts(block):
    return [(block.ffn, name) for name in ("gate", "up", "down")]


def attention(block):
    return [(block.attention.out, "kernel")]


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3", "glm4_moe_lite"])
def test_a_model_in_int8(name, tmp_path):
    assert_same_logits_but_for_activations(loaded(name, quantize="int8"), tmp_path)


@pytest.mark.parametrize("name", sorted(set(SAVED_TYPES) - {"granitemoe"}))
def test_a_model_in_int4_and_int8(name, tmp_path):
    assert_same_logits_but_for_activations(loaded(name, **INT4), tmp_path)


def test_a_quantized_model_with_a_prediction_layer(tmp_path):
    model = mj.init(CHECKPOINTS / "deepseek_v3", mtp=True)
    model = mj.load(saved(model, tmp_path / "float"), mtp=True, **INT4)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(saved(model, tmp_path / "int4"))
    with torch.no_grad():
        logits = theirs(torch.tensor(TOKENS)).logits.numpy()
    assert relative_error(forward(dequantized(model), TOKENS), logits) < 1e-5


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_quantized_tied_head_and_dequantizing_for_training(tmp_path):
    source = copy_of("deepseek_v3", tmp_path, tie_word_embeddings=True)
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    for options in ({}, {"quantization_config": settings}):
        model = mj.load(source, **INT4)
        assert_same_logits_but_for_activations(model, tmp_path / "saved", **options)


MIXED = {
    "three kinds": lambda: mj.load(QUANTIZED / "mixed"),
    "only experts": lambda: mj.load(QUANTIZED / "int4_experts", dtype="float32"),
    "version 1": lambda: mj.load(CHECKPOINTS / "version_1"),
    "fp8 experts by row": lambda: with_quantized("deepseek_v3", experts, "fp8", None),
    "Granite's float experts": lambda: with_quantized("granitemoe", attention, "int8", 8),
}


@pytest.mark.parametrize("name", MIXED)
def test_mixed_precisions(name, tmp_path):
    assert_same_logits_but_for_activations(MIXED[name](), tmp_path)


def sparse_twice(tmp_path):
    config = json.loads((CHECKPOINTS / "deepseek_v3" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"first_k_dense_replace": 0}))
    int8, int4 = (
        mj.load(tmp_path / "config.json", random_weights=True, quantize=q) for q in ("int8", "int4")
    )
    int8.blocks[1] = int4.blocks[1]
    return int8


OBSTACLES = {
    "Granite's experts": lambda _: loaded("granitemoe", quantize="int8"),
    "FP8 experts only with one scale": lambda _: mj.load(QUANTIZED / "fp8"),
    "float experts beside": lambda _: with_quantized("deepseek_v3", attention, "int8", 8),
    "experts in one precision": sparse_twice,
    "no Native Sparse Attention": lambda _: loaded("version_2_nsa"),
    "scoring_func": lambda tmp: mj.load(
        copy_of("deepseek_v3", tmp, scoring_func="softmax", moe_jax_format_version=1)
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_transformers_cannot_represent_it_refuses(reason, tmp_path):
    mj.save(model := OBSTACLES[reason](tmp_path), folder := tmp_path / "saved")
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    for opener in (transformers.AutoModelForCausalLM, getattr(transformers, architecture)):
        with pytest.raises(ValueError, match=f"Open it with moe-jax: transformers .*{reason}"):
            opener.from_pretrained(folder)
    assert_same_weights(mj.load(folder), model)


@pytest.mark.parametrize("settings", [{}, {"auto_map": {"AutoTokenizer": ["code.Own", None]}}])
def test_a_tiktoken_vocabulary_is_not_read_with_another_models_pattern(settings, tmp_path):
    source = copy_of("deepseek_v3", tmp_path)
    ranks = "".join(f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256))
    (source / "tiktoken.model").write_text(ranks)
    settings = settings | {"tokenizer_class": "TikTokenTokenizer"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    mj.save(mj.load(source), folder := tmp_path / "saved")
    assert (folder / "tiktoken.model").read_text() == ranks
    with pytest.raises(ValueError, match="custom code"):
        transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

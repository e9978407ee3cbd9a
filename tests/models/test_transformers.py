"""Parity with the installed transformers, in variants that the saved checkpoints lack."""

import jax
import pytest

import moe_jax as mj
from tests.models.helpers import expected, forward, relative_error

pytest.importorskip("transformers", reason="needs the parity extra")

import torch

from tests.models.make_checkpoints import CONFIGS, save, yarn
from tests.models.make_quantized import dequantize_fp8, save_fp8
from tests.models.make_version_2_mtp import save_as_published, their_logits
from tests.models.test_mtp_checkpoints import mtp_logits
from tests.models.test_quantized_checkpoints import dequantized

VARIANTS = {
    "deepseek_v2": {
        "topk_method": "greedy",
        "q_lora_rank": 10,
        "first_k_dense_replace": 0,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "rope_interleave": False,
        "norm_topk_prob": False,
        "tie_word_embeddings": True,
        "rope_parameters": yarn(None, None),
    },
    "deepseek_v32": {"index_topk": 11, "mlp_layer_types": ["sparse", "dense"]},
    "glm_moe_dsa": {
        "num_hidden_layers": 5,
        "indexer_types": None,
        "index_topk_freq": 3,
        "index_skip_topk_offset": 1,
        "rope_parameters": yarn(1.0, 0.5),
    },
    "glm4_moe_lite": {"mlp_layer_types": ["sparse", "dense"], "n_group": 2, "topk_group": 1},
    "granitemoe": {"tie_word_embeddings": False, "rope_parameters": yarn(1.0, 0.5)},
    "glm4_moe": {
        "use_qk_norm": False,
        "rope_parameters": yarn(1.0, 0.5, partial_rotary_factor=0.75),
    },
    "kimi_k25": {"tie_word_embeddings": True},
    "minimax_m2": {"rope_parameters": yarn(None, None)},
    "mixtral": {"sliding_window": None, "head_dim": 6},
    "olmoe": {"clip_qkv": None, "norm_topk_prob": True},
    "qwen2_moe": {"decoder_sparse_step": 2, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 5, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_in_both_tensor_layouts(name, tmp_path):
    for original in (True, False):
        folder = tmp_path / "checkpoint"
        save(folder, CONFIGS[name] | VARIANTS[name], seed=1, save_original_format=original)
        tokens, logits = expected(folder)
        assert relative_error(forward(mj.load(folder), tokens), logits) < 1e-5


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_the_prediction_layer_matches_as_published_and_as_saved(name, tmp_path):
    published = save_as_published(tmp_path / name, CONFIGS[name] | {"num_hidden_layers": 1})
    model, (tokens, _) = mj.load(published, mtp=True), expected(published)
    mj.save(model, tmp_path / "saved")
    for folder in (published, tmp_path / "saved"):
        assert relative_error(mtp_logits(model, tokens), their_logits(folder, tokens)[1]) < 1e-5


def test_fp8_with_shared_indices_and_a_prediction_layer(tmp_path):
    """As in the releases, `eh_proj` and `weights_proj` are floats."""
    settings = CONFIGS["glm_moe_dsa"] | {"indexer_types": ["full", "shared", "full"]}
    save_fp8(folder := tmp_path / "fp8", save_as_published(tmp_path / "float", settings), (2, 2))
    model, (tokens, _) = mj.load(folder, mtp=True), expected(tmp_path / "float")
    with torch.no_grad():
        logits = dequantize_fp8(folder)(torch.tensor(tokens)).logits.numpy()
    assert relative_error(forward(model, tokens), logits) < 1e-5
    indexer, floats = model.mtp.block.attention.indexer, mj.load(tmp_path / "float", mtp=True)
    assert {linear.kernel.get_value().kind for linear in (indexer.q, indexer.k)} == {"fp8"}
    pairs = zip(*(jax.tree.leaves(m.mtp) for m in (dequantized(model), floats)), strict=True)
    assert 0 < max(relative_error(*pair) for pair in pairs) < 2**-4  # e4m3's rounding.


def test_fp8_in_blocks_of_128_gives_transformers_logits(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 256}
    latent = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}
    floats = tmp_path / "float"
    for layout in ("original", "stacked"):
        settings = CONFIGS["deepseek_v3"] | sizes | latent
        save(floats, settings, save_original_format=layout == "original")
        save_fp8(tmp_path / layout, floats, (128, 128))
    tokens, _ = expected(floats)
    # transformers drops the scales of stacked experts when it dequantizes, so one serves for both.
    with torch.no_grad():
        logits = dequantize_fp8(tmp_path / "original")(torch.tensor(tokens)).logits.numpy()
    for layout in ("original", "stacked"):
        model = mj.load(tmp_path / layout)
        assert model.blocks[1].ffn.up.get_value().kind == "fp8"
        assert relative_error(forward(model, tokens), logits) < 1e-5

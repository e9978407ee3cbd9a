"""Parity with the installed transformers, in variants that the saved checkpoints lack."""

import pytest

import moe_jax as mj
from tests.models.helpers import expected, forward, relative_error

pytest.importorskip("transformers", reason="needs the parity extra")

from tests.models.make_checkpoints import CONFIGS, save, yarn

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
    "glm4_moe_lite": {"mlp_layer_types": ["sparse", "dense"], "n_group": 2, "topk_group": 1},
    "granitemoe": {"tie_word_embeddings": False, "rope_parameters": yarn(1.0, 0.5)},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_in_both_tensor_layouts(name, tmp_path):
    for original in (True, False):
        folder = tmp_path / "checkpoint"
        save(folder, CONFIGS[name] | VARIANTS[name], seed=1, save_original_format=original)
        tokens, logits = expected(folder)
        assert relative_error(forward(mj.load(folder), tokens), logits) < 1e-5

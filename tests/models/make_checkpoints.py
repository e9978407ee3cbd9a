"""Has transformers save a small random model of each type, and its float32 logits.

`python -m tests.models.make_checkpoints [TYPE...]` rewrites tests/models/checkpoints, so that
the other tests run without PyTorch. It needs the `parity` extra.
"""

import copy
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

VOCAB = 67
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 640,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LATENT = dict(
    COMMON,
    num_key_value_heads=3,
    kv_lora_rank=14,
    qk_nope_head_dim=6,
    qk_rope_head_dim=8,
    v_head_dim=10,
    intermediate_size=20,
    moe_intermediate_size=12,
    n_routed_experts=8,
    rms_norm_eps=1e-2,  # Large enough to show whether the latent norms ignore it.
)


GROUPED = dict(
    COMMON,
    num_attention_heads=6,
    num_key_value_heads=3,
    intermediate_size=12,
    rms_norm_eps=1e-2,
    pad_token_id=None,
)
HALF_ROTATED = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}


def yarn(mscale, mscale_all_dim, **more):
    return dict(
        rope_type="yarn",
        rope_theta=100.0,
        factor=40.0,
        original_max_position_embeddings=16,
        mscale=mscale,
        mscale_all_dim=mscale_all_dim,
        **more,
    )


CONFIGS = {
    "deepseek_v2": dict(
        LATENT,
        model_type="deepseek_v2",
        q_lora_rank=None,
        first_k_dense_replace=1,
        n_shared_experts=2,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        routed_scaling_factor=4.0,
        rope_parameters=yarn(0.707, 0.707),
    ),
    "deepseek_v3": dict(
        LATENT,
        model_type="deepseek_v3",
        q_lora_rank=18,
        first_k_dense_replace=1,
        n_group=4,
        topk_group=2,
        rope_parameters=yarn(1.3, 1.0, beta_fast=2.0),
    ),
    "glm4_moe_lite": dict(LATENT, model_type="glm4_moe_lite", q_lora_rank=18),
    "granitemoe": dict(
        COMMON,
        model_type="granitemoe",
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=12,
        num_local_experts=6,
        attention_multiplier=0.3,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=2.0,
        tie_word_embeddings=True,
    ),
    "glm4_moe": dict(
        GROUPED,
        model_type="glm4_moe",
        head_dim=8,
        attention_bias=True,
        use_qk_norm=True,
        moe_intermediate_size=8,
        n_routed_experts=8,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
        rope_parameters=HALF_ROTATED,
    ),
    "minimax_m2": dict(
        GROUPED,
        model_type="minimax_m2",
        head_dim=8,
        num_local_experts=5,
        rope_parameters=HALF_ROTATED,
    ),
    "mixtral": dict(GROUPED, model_type="mixtral", num_local_experts=5, sliding_window=6),
    "olmoe": dict(GROUPED, model_type="olmoe", num_experts=5, clip_qkv=1.2),
    "qwen2_moe": dict(
        GROUPED,
        model_type="qwen2_moe",
        moe_intermediate_size=8,
        shared_expert_intermediate_size=20,
        num_experts=5,
        use_sliding_window=True,
        sliding_window=6,
    ),
    "qwen3_moe": dict(
        GROUPED,
        model_type="qwen3_moe",
        head_dim=8,
        moe_intermediate_size=8,
        num_experts=5,
        norm_topk_prob=True,
        mlp_only_layers=[0],
        rope_parameters={k: v for k, v in yarn(None, None).items() if v},
    ),
}
# A token scores exactly 0 if no head's ReLU is on, and torch breaks such ties arbitrarily.
INDEXED = {"q_lora_rank": 6, "index_n_heads": 24, "index_head_dim": 10, "index_topk": 5}
CONFIGS["deepseek_v32"] = CONFIGS["deepseek_v3"] | INDEXED | {"model_type": "deepseek_v32"}
CONFIGS["glm_moe_dsa"] = dict(
    LATENT | INDEXED,
    model_type="glm_moe_dsa",
    first_k_dense_replace=1,
    indexer_types=["full", "shared"],
)
CONFIGS["kimi_k25"] = {
    "model_type": "kimi_k25",
    "text_config": CONFIGS["deepseek_v3"] | {"n_group": 1, "topk_group": 1},
    "vision_config": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "patch_size": 2,
        "pos_emb_height": 2,
        "pos_emb_width": 2,
    },
    "projection_hidden_size": 8,
    "tie_word_embeddings": False,
}


def auto_class(model_type):
    is_multimodal = model_type == "kimi_k25"
    return getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )


def save(folder, settings, *, seed=0, **save_options):
    """Saves the checkpoint with expected.npz beside it, and returns the PyTorch model."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = (
        auto_class(config.model_type)
        .from_config(config, attn_implementation="eager", experts_implementation="eager")
        .eval()
    )
    # The default initialization is so small that attention and routing would hardly matter.
    for name, tensor in model.state_dict().items():
        if name.endswith("norm.weight"):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder, **save_options)
    tokens = torch.randint(VOCAB, (2, 21))
    with torch.no_grad():
        logits = model(input_ids=tokens).logits
    np.savez(folder / "expected.npz", tokens=tokens.numpy(), logits=logits.numpy())
    return model


if __name__ == "__main__":
    for name in sys.argv[1:] or CONFIGS:
        folder = Path(__file__).parent / "checkpoints" / name
        shutil.rmtree(folder, ignore_errors=True)
        save(folder, CONFIGS[name], max_shard_size="30KB" if name == "deepseek_v3" else "1GB")

"""DeepSeek-V2 and V2-Lite: MLA, and softmax routing whose weights are not normalized."""

from moe_jax.models.family import Family
from moe_jax.models.layer_keys import deepseek_layers, with_a_key_for_each_head

FAMILY = Family(
    "DeepseekV2ForCausalLM",
    deepseek_layers,
    defaults={
        "first_k_dense_replace": 0,
        "max_position_embeddings": 2048,
        "n_shared_experts": 2,
        "q_lora_rank": 1536,
        "routed_scaling_factor": 1.0,
    },
    nulls={"scoring_func": "softmax"},
    aliases={"num_experts": "n_routed_experts"},
    fixed={"norm_topk_prob": False, "rope_interleave": True},
    supported={"scoring_func": ("softmax",), "topk_method": ("greedy", "group_limited_greedy")},
    rewrite=with_a_key_for_each_head,
    lone_mscale_counts=True,
)

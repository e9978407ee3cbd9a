"""DeepSeek-V3, R1 and Moonlight: MLA, and sigmoid routing in groups with a choosing bias."""

from moe_jax.models import layer_keys
from moe_jax.models.family import Family

FAMILY = Family(
    "DeepseekV3ForCausalLM",
    layer_keys.deepseek_layers,
    defaults={
        "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
        "n_group": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
    },
    nulls={**layer_keys.V3_ROUTING, "norm_topk_prob": False, "rope_interleave": False},
    aliases={"num_local_experts": "n_routed_experts"},
    supported=layer_keys.ONLY_V3_ROUTING,
    rewrite=layer_keys.with_a_key_for_each_head,
    lone_mscale_counts=True,
)

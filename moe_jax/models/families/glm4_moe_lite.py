"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which are dense."""

from moe_jax.models import layer_keys
from moe_jax.models.family import Family

FAMILY = Family(
    "Glm4MoeLiteForCausalLM",
    layer_keys.deepseek_layers,
    defaults={
        "max_position_embeddings": 202_752,
        "mlp_layer_types": None,
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 4,
        "q_lora_rank": 768,
        "rms_norm_eps": 1e-5,
        "rope_interleave": True,
        "routed_scaling_factor": 1.8,
        "topk_group": 1,
    },
    nulls=layer_keys.V3_ROUTING,
    aliases={"num_local_experts": "n_routed_experts", "head_dim": "qk_rope_head_dim"},
    fixed={"first_k_dense_replace": 1},
    supported=layer_keys.ONLY_V3_ROUTING,
    rewrite=layer_keys.with_a_key_for_each_head,
)

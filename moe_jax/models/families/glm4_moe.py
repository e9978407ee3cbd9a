"""GLM-4.5 to 4.7: grouped-query attention that rotates half of a head, and V3's experts."""

from moe_jax.models import layer_keys
from moe_jax.models.family import Family
from moe_jax.models.fields import Fields
from moe_jax.models.specs import LayerSpec


def _layers(settings: Fields) -> list[LayerSpec]:
    attention = layer_keys.grouped_query_attention(
        settings,
        qkv_bias=settings.flag("attention_bias"),
        qk_norm="head" if settings.flag("use_qk_norm") else None,
    )
    return layer_keys.stacked(settings, attention, layer_keys.deepseek_experts(settings))


FAMILY = Family(
    "Glm4MoeForCausalLM",
    _layers,
    defaults={
        "attention_bias": False,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131_072,
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.0,
        "topk_group": 1,
        "use_qk_norm": False,
    },
    nulls=layer_keys.V3_ROUTING,
    aliases={"num_local_experts": "n_routed_experts"},
    supported={**layer_keys.ONLY_V3_ROUTING, "attention_bias": None, "partial_rotary_factor": None},
)

"""Granite 3 MoE: grouped-query attention, softmax routing, and a multiplier at each stage."""

from moe_jax.models.family import FUSED_EXPERTS, SEPARATE_EXPERTS, Family, MoENames
from moe_jax.models.fields import Fields
from moe_jax.models.layer_keys import experts, grouped_query_attention, stacked
from moe_jax.models.specs import LayerSpec


def _layers(settings: Fields) -> list[LayerSpec]:
    attention = grouped_query_attention(settings, scale=settings.number("attention_multiplier"))
    moe = experts(settings, "intermediate_size", "num_local_experts")
    return stacked(settings, attention, moe)


FAMILY = Family(
    "GraniteMoeForCausalLM",
    _layers,
    defaults={
        "attention_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "max_position_embeddings": 2048,
        "num_experts_per_tok": 2,
        "residual_multiplier": 1.0,
    },
    names=MoENames(
        module=["block_sparse_moe"],
        router=["router.layer.weight", "router.weight"],
        # llmcompressor takes the experts apart.
        experts=[("input_linear.weight", "output_linear.weight"), FUSED_EXPERTS, SEPARATE_EXPERTS],
    ),
)

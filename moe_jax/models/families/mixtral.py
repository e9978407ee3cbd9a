"""Mixtral: grouped-query attention with an optional window, and softmax routing."""

from moe_jax.models.family import FUSED_EXPERTS, Family, MoENames
from moe_jax.models.fields import Fields
from moe_jax.models.layer_keys import experts, grouped_query_attention, stacked
from moe_jax.models.specs import LayerSpec


def _layers(settings: Fields) -> list[LayerSpec]:
    attention = grouped_query_attention(settings, window=settings.optional_size("sliding_window"))
    return stacked(settings, attention, experts(settings, "intermediate_size", "num_local_experts"))


FAMILY = Family(
    "MixtralForCausalLM",
    _layers,
    defaults={
        "max_position_embeddings": 131_072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    aliases={"num_experts": "num_local_experts"},
    names=MoENames(
        module=["block_sparse_moe", "mlp"],
        experts=[[f"experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2")], FUSED_EXPERTS],
    ),
)

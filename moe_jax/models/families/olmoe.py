"""OLMoE: norms across all heads, and softmax routing whose weights are not normalized."""

from moe_jax.models.family import Family
from moe_jax.models.fields import Fields
from moe_jax.models.layer_keys import experts, grouped_query_attention, stacked
from moe_jax.models.specs import LayerSpec


def _layers(settings: Fields) -> list[LayerSpec]:
    clip = settings.number("clip_qkv") if settings.has("clip_qkv") else None
    attention = grouped_query_attention(settings, qk_norm="all_heads", clip=clip)
    normalize = settings.flag("norm_topk_prob")
    moe = experts(settings, "intermediate_size", "num_experts", normalize=normalize)
    return stacked(settings, attention, moe)


FAMILY = Family(
    "OlmoeForCausalLM",
    _layers,
    defaults={
        "max_position_embeddings": 4096,
        "norm_topk_prob": False,
        "num_experts_per_tok": 8,
        "rms_norm_eps": 1e-5,
    },
    aliases={"num_local_experts": "num_experts"},
)

"""Qwen3 with experts: a norm on each head's query and key, and softmax routing."""

from moe_jax.models import layer_keys
from moe_jax.models.family import Family
from moe_jax.models.fields import Fields
from moe_jax.models.specs import LayerSpec


def _layers(settings: Fields) -> list[LayerSpec]:
    is_sliding = settings.flag("use_sliding_window")
    window = settings.optional_size("sliding_window") if is_sliding else None
    attention = layer_keys.grouped_query_attention(settings, qk_norm="head", window=window)
    return [LayerSpec(attention, ffn) for ffn in layer_keys.qwen_ffns(settings)]


FAMILY = Family(
    "Qwen3MoeForCausalLM",
    _layers,
    defaults={
        "decoder_sparse_step": 1,
        "max_position_embeddings": 32_768,
        "norm_topk_prob": False,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "use_sliding_window": False,
    },
    aliases={"num_local_experts": "num_experts"},
)

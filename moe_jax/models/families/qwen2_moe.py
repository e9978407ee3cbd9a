"""Qwen1.5 and Qwen2 with experts: biased attention, and a shared expert behind a gate."""

from moe_jax.models import layer_keys
from moe_jax.models.family import Family, MoENames
from moe_jax.models.fields import Fields
from moe_jax.models.specs import LayerSpec


def _layers(settings: Fields) -> list[LayerSpec]:
    shared_width = settings.size("shared_expert_intermediate_size")
    ffns = layer_keys.qwen_ffns(settings, shared_width=shared_width, gated_shared=True)
    bias = settings.flag("qkv_bias")
    return [
        LayerSpec(layer_keys.grouped_query_attention(settings, qkv_bias=bias, window=window), ffn)
        for window, ffn in zip(_windows(settings), ffns, strict=True)
    ]


def _windows(settings: Fields) -> list[int | None]:
    is_allowed = settings.flag("use_sliding_window")
    if settings.has("layer_types"):
        kinds = ("full_attention", "sliding_attention")
        slides = [k != kinds[0] for k in layer_keys.layer_kinds(settings, "layer_types", kinds)]
        if any(slides) and not is_allowed:
            raise settings.refuse("use_sliding_window", "true, since layer_types has such layers")
    else:
        end = settings.size("max_window_layers", low=0) if is_allowed else 0
        slides = [i < end and i % 2 == 0 for i in range(layer_keys.layer_count(settings))]
    return [settings.size("sliding_window") if layer else None for layer in slides]


FAMILY = Family(
    "Qwen2MoeForCausalLM",
    _layers,
    defaults={
        "decoder_sparse_step": 1,
        "max_position_embeddings": 32_768,
        "max_window_layers": 28,
        "norm_topk_prob": False,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "sliding_window": 4096,
        "use_sliding_window": False,
    },
    names=MoENames(shared="shared_expert"),
)

"""Reads the keys that several model types share into layer specs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from moe_jax.models.fields import Fields
from moe_jax.models.rope_keys import rope_keywords
from moe_jax.models.specs import AttentionSpec, LayerSpec, MLASpec, MLPSpec, MoESpec
from moe_jax.nn import Indexer

MAX_LAYERS = 1024
MAX_EXPERTS = 8192
# transformers routes V3 and GLM this way without reading these keys, so another value is ambiguous.
V3_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
ONLY_V3_ROUTING = {key: (value,) for key, value in V3_ROUTING.items()}


def layer_count(settings: Fields) -> int:
    return settings.size("num_hidden_layers", high=MAX_LAYERS)


def layer_kinds(settings: Fields, key: str, kinds: tuple[str, ...]) -> list[str]:
    listed, count = settings.get(key), layer_count(settings)
    if not isinstance(listed, list) or len(listed) < count or any(k not in kinds for k in listed):
        raise settings.refuse(key, f"a list of {count} {' or '.join(map(repr, kinds))}")
    return listed[:count]


def stacked(settings: Fields, attention: MLASpec | AttentionSpec, moe: MoESpec) -> list[LayerSpec]:
    """Layers with one kind of attention, of which the first or the listed ones are dense."""
    if settings.has("mlp_layer_types"):
        kinds = layer_kinds(settings, "mlp_layer_types", ("dense", "sparse"))
    else:
        leading = settings.size("first_k_dense_replace", low=0)
        kinds = ["dense" if i < leading else "sparse" for i in range(layer_count(settings))]
    mlp = MLPSpec(settings.size("intermediate_size"))
    return [LayerSpec(attention, mlp if kind == "dense" else moe) for kind in kinds]


def grouped_query_attention(settings: Fields, **options: Any) -> AttentionSpec:
    heads = settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = settings.size("head_dim", settings.size("hidden_size") // heads)
    rope_dim = int(head_dim * settings.number("partial_rotary_factor"))
    if not 0 < rope_dim <= head_dim or rope_dim % 2:
        wanted = f"a fraction that leaves an even number of head_dim's {head_dim} features"
        raise settings.refuse("partial_rotary_factor", wanted)
    # Unlike MLA's, this scale does not grow with YaRN.
    options = {"scale": head_dim**-0.5} | rope_keywords(settings, rope_dim) | options
    norm_eps = settings.number("rms_norm_eps")
    return AttentionSpec(heads, kv_heads, head_dim, rope_dim, norm_eps=norm_eps, **options)


def experts(settings: Fields, width_key: str, count_key: str, **options: Any) -> MoESpec:
    count = settings.size(count_key, high=MAX_EXPERTS)
    top_k = settings.size("num_experts_per_tok", high=count)
    return MoESpec(settings.size(width_key), count, top_k, **options)


def qwen_ffns(settings: Fields, **options: Any) -> list[MLPSpec | MoESpec]:
    """Every `decoder_sparse_step`th layer has experts, unless `mlp_only_layers` lists it."""
    options["normalize"] = settings.flag("norm_topk_prob")
    moe = experts(settings, "moe_intermediate_size", "num_experts", **options)
    step, dense = settings.size("decoder_sparse_step"), settings.integers("mlp_only_layers")
    return [
        MLPSpec(settings.size("intermediate_size")) if i in dense or (i + 1) % step else moe
        for i in range(layer_count(settings))
    ]


def deepseek_experts(settings: Fields) -> MoESpec:
    method = settings.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"))
    biased = method == "noaux_tc"
    count = settings.size("n_routed_experts", high=MAX_EXPERTS)
    groups = 1 if method == "greedy" else settings.size("n_group")
    top_groups = 1 if method == "greedy" else settings.size("topk_group")
    if top_groups > groups:
        raise settings.refuse("topk_group", f"at most n_group, which is {groups}")
    group_size, left_over = divmod(count, groups)
    # With a bias, a group is ranked by its best two experts.
    if left_over or (biased and top_groups < groups and group_size < 2):
        raise settings.refuse("n_group", f"a number of equal groups that {count} experts can form")
    if (top_k := settings.size("num_experts_per_tok")) > (reachable := top_groups * group_size):
        wanted = f"at most {reachable}, the experts in topk_group of n_group groups"
        raise settings.refuse("num_experts_per_tok", wanted)
    return MoESpec(
        width=(width := settings.size("moe_intermediate_size")),
        num_experts=count,
        top_k=top_k,
        shared_width=settings.size("n_shared_experts", low=0) * width,
        scoring=settings.choice("scoring_func", ("sigmoid", "softmax")),
        num_groups=groups,
        top_groups=top_groups if groups > 1 else None,
        group_score="top2" if biased else "max",
        normalize=settings.flag("norm_topk_prob"),
        scale=settings.number("routed_scaling_factor"),
        use_bias=biased,
    )


def latent_attention(settings: Fields) -> MLASpec:
    rope_dim = settings.size("qk_rope_head_dim")
    return MLASpec(
        num_heads=settings.size("num_attention_heads"),
        q_rank=settings.size("q_lora_rank", 0, low=0) or None,
        kv_rank=settings.size("kv_lora_rank"),
        nope_dim=settings.size("qk_nope_head_dim"),
        rope_dim=rope_dim,
        v_dim=settings.size("v_head_dim"),
        **rope_keywords(settings, rope_dim),
    )


def deepseek_layers(settings: Fields) -> list[LayerSpec]:
    return stacked(settings, latent_attention(settings), deepseek_experts(settings))


def indexed_layers(settings: Fields, kinds: Sequence[str]) -> list[LayerSpec]:
    """With DeepSeek Sparse Attention. A "full" layer has an indexer, and a "shared" one none."""
    shared = latent_attention(settings)
    if shared.q_rank is None:
        raise settings.refuse("q_lora_rank", "positive, since the indexer reads that latent")
    if settings.has("layer_types"):
        layer_kinds(settings, "layer_types", ("indexed_attention", "deepseek_sparse_attention"))
    indexer = Indexer(
        top_k=settings.size("index_topk"),
        num_heads=settings.size("index_n_heads"),
        head_dim=settings.size("index_head_dim", low=shared.rope_dim),
        rope_interleaved=settings.flag("indexer_rope_interleave"),
    )
    full = dataclasses.replace(shared, indexer=indexer)
    layers = zip(kinds, stacked(settings, shared, deepseek_experts(settings)), strict=True)
    return [LayerSpec(full, layer.ffn) if kind == "full" else layer for kind, layer in layers]


def with_a_key_for_each_head(config: Fields) -> Fields:
    """MLA has no other form, but transformers needs to be told."""
    return config.with_values(num_key_value_heads=config.size("num_attention_heads"))

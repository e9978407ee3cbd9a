"""MiniMax-M2: norms across all heads, a partial rotation, and sigmoid routing with a bias."""

import dataclasses

from moe_jax.models.families import mixtral
from moe_jax.models.family import Family
from moe_jax.models.fields import Fields
from moe_jax.models.layer_keys import experts, grouped_query_attention, stacked
from moe_jax.models.specs import LayerSpec

_HEAD_DIM = 128


def _layers(settings: Fields) -> list[LayerSpec]:
    attention = grouped_query_attention(settings, qk_norm="all_heads")
    sizes = ("intermediate_size", "num_local_experts")
    return stacked(settings, attention, experts(settings, *sizes, scoring="sigmoid", use_bias=True))


def _with_rotary_factor(config: Fields) -> Fields:
    if "partial_rotary_factor" in config.values or not config.has("rotary_dim"):
        return config
    factor = config.size("rotary_dim") / config.size("head_dim", _HEAD_DIM)
    return config.with_values(partial_rotary_factor=factor)


FAMILY = Family(
    "MiniMaxM2ForCausalLM",
    _layers,
    defaults={
        "head_dim": _HEAD_DIM,
        "max_position_embeddings": 196_608,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 1,
        "rope_theta": 5e6,
    },
    aliases={"num_experts": "num_local_experts"},
    supported={
        "partial_rotary_factor": None,
        # MiniMax's configs have these, and transformers does not read them.
        "qk_norm_type": ("per_layer",),
        "scoring_func": ("sigmoid",),
        "use_qk_norm": (True,),
        "use_routing_bias": (True,),
    },
    rewrite=_with_rotary_factor,
    names=dataclasses.replace(mixtral.FAMILY.names, router_bias="e_score_correction_bias"),
)

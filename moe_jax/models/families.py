"""What the keys of config.json mean for each model type, as in transformers 5.27."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Family:
    """The sizes of tensors have no defaults here: a config that leaves one out is refused.

    Attributes:
        defaults: for a key that is absent.
        nulls: for a key that is null. Any other key that needs a value must not be null.
        aliases: other names of sizes, which win where both are given.
        fixed: keys that the type does not read, and the values that its layers amount to.
        supported: the only values that these keys may have.
        lone_mscale_counts: cosines and sines grow by g(mscale) / g(mscale_all_dim) even if only one
            of the two is given. That is DeepSeek's own formula, which its models were trained with;
            transformers then takes g(1), whatever the one value is.
    """

    defaults: dict[str, Any]
    nulls: dict[str, Any]
    aliases: dict[str, str]
    fixed: dict[str, Any]
    supported: dict[str, tuple[Any, ...]]
    lone_mscale_counts: bool = False


# What the decoder can do, of which each type supports a part.
ROUTING = {
    "scoring_func": ("sigmoid", "softmax"),
    "topk_method": ("greedy", "group_limited_greedy", "noaux_tc"),
}

_DEFAULTS = {
    "attention_bias": False,
    "hidden_act": "silu",
    "is_causal": True,
    "mlp_bias": False,
    "moe_layer_freq": 1,
    "partial_rotary_factor": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
_NULLS = {"mlp_bias": False, "moe_layer_freq": 1, "partial_rotary_factor": 1}
_SUPPORTED = {
    "attention_bias": (False,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "moe_layer_freq": (1,),
    "partial_rotary_factor": (1,),
}
_MULTIPLIERS = {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0}
# transformers routes V3 and GLM this way without reading these keys, so another value is ambiguous.
_V3_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_ONLY_V3_ROUTING = {key: (value,) for key, value in _V3_ROUTING.items()}

_DEEPSEEK_V2 = Family(
    defaults={
        **_DEFAULTS,
        "first_k_dense_replace": 0,
        "max_position_embeddings": 2048,
        "n_shared_experts": 2,
        "q_lora_rank": 1536,
        "routed_scaling_factor": 1.0,
        "scoring_func": "softmax",
        "topk_method": "greedy",
    },
    nulls={**_NULLS, "scoring_func": "softmax"},
    aliases={"num_experts": "n_routed_experts"},
    fixed={
        **_MULTIPLIERS,
        "mlp_layer_types": None,
        "norm_topk_prob": False,
        "rope_interleave": True,
    },
    supported={
        **_SUPPORTED,
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
    },
    lone_mscale_counts=True,
)

_DEEPSEEK_V3 = Family(
    defaults={
        **_DEFAULTS,
        **_V3_ROUTING,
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
    nulls={**_NULLS, **_V3_ROUTING, "norm_topk_prob": False, "rope_interleave": False},
    aliases={"num_local_experts": "n_routed_experts"},
    fixed={**_MULTIPLIERS, "mlp_layer_types": None},
    supported={**_SUPPORTED, **_ONLY_V3_ROUTING},
    lone_mscale_counts=True,
)

_GLM4_MOE_LITE = Family(
    defaults={
        **_DEFAULTS,
        **_V3_ROUTING,
        "max_position_embeddings": 202_752,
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
    nulls={**_NULLS, **_V3_ROUTING},
    aliases={"num_local_experts": "n_routed_experts", "head_dim": "qk_rope_head_dim"},
    fixed={**_MULTIPLIERS, "first_k_dense_replace": 1},
    supported={**_SUPPORTED, **_ONLY_V3_ROUTING},
)

_GRANITEMOE = Family(
    defaults={
        **_DEFAULTS,
        **_MULTIPLIERS,
        "attention_multiplier": 1.0,
        "max_position_embeddings": 2048,
        "num_experts_per_tok": 2,
    },
    nulls=_NULLS,
    aliases={},
    fixed={"first_k_dense_replace": 0, "mlp_layer_types": None, "rope_interleave": False},
    supported=_SUPPORTED,
)

FAMILIES = {
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe_lite": _GLM4_MOE_LITE,
    "granitemoe": _GRANITEMOE,
    "kimi_k2": _DEEPSEEK_V3,  # As transformers reads it inside Kimi-K2.5.
}

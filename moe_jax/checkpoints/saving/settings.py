"""A decoder's shape as the keys of a config.json: `read_config` backwards."""

from typing import Any

from moe_jax.models.config import Config, MLAConfig, MoEConfig
from moe_jax.nn import Yarn

_ARCHITECTURES = {
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}


def settings(config: Config) -> dict[str, Any]:
    """Every key that decides what the tensors compute, so that no reader's default matters."""
    # Kimi K2 is DeepSeek-V3's architecture, and transformers knows it only by that name.
    model_type = "deepseek_v3" if config.model_type == "kimi_k2" else config.model_type
    attention, moe, rope = config.attention, config.moe, config.rope
    values: dict[str, Any] = {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden,
        "num_hidden_layers": len(config.is_dense),
        "intermediate_size": config.dense_width,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": config.norm_eps,
        "num_attention_heads": attention.num_heads,
        "num_experts_per_tok": moe.top_k,
        # The older spelling, which every release of transformers reads.
        "rope_theta": rope.rope_theta,
        "rope_scaling": _yarn(rope.yarn) if rope.yarn else None,
    }
    if not isinstance(attention, MLAConfig):
        return values | {
            "num_key_value_heads": attention.num_kv_heads,
            "head_dim": attention.head_dim,
            "num_local_experts": moe.num_experts,
            "attention_multiplier": attention.scale,
            "embedding_multiplier": config.embedding_multiplier,
            "residual_multiplier": config.residual_multiplier,
            "logits_scaling": config.logits_divisor,
        }
    if model_type == "glm4_moe_lite":
        values["mlp_layer_types"] = ["dense" if dense else "sparse" for dense in config.is_dense]
    return values | {
        "first_k_dense_replace": _leading_dense(config),
        "num_nextn_predict_layers": 0,
        "num_key_value_heads": attention.num_heads,
        "q_lora_rank": attention.q_rank,
        "kv_lora_rank": attention.kv_rank,
        "qk_nope_head_dim": attention.nope_dim,
        "qk_rope_head_dim": attention.rope_dim,
        "v_head_dim": attention.v_dim,
        "rope_interleave": rope.rope_interleaved,
        "moe_intermediate_size": moe.width,
        "n_routed_experts": moe.num_experts,
        "n_shared_experts": moe.num_shared,
        "scoring_func": moe.scoring,
        "topk_method": _topk_method(moe),
        "n_group": moe.num_groups,
        "topk_group": moe.top_groups or moe.num_groups,
        "norm_topk_prob": moe.normalize,
        "routed_scaling_factor": moe.scale,
    }


def settings_obstacle(config: Config) -> str | None:
    """A setting that transformers' class for this model type would ignore, if there is one."""
    if not isinstance(config.attention, MLAConfig):
        return None
    moe, is_v2 = config.moe, config.model_type == "deepseek_v2"
    multipliers = (config.embedding_multiplier, config.residual_multiplier, config.logits_divisor)
    is_ignored = {
        "scoring_func": moe.scoring != ("softmax" if is_v2 else "sigmoid"),
        "topk_method": moe.use_bias == is_v2,
        "norm_topk_prob": is_v2 and moe.normalize,
        "rope_interleave": is_v2 and not config.rope.rope_interleaved,
        "mlp_layer_types": config.model_type != "glm4_moe_lite"
        and any(config.is_dense[_leading_dense(config) :]),
        "multipliers": multipliers != (1, 1, 1),
    }
    keys = [key for key, ignored in is_ignored.items() if ignored]
    return f"would ignore this model's {' and '.join(keys)}" if keys else None


def _leading_dense(config: Config) -> int:
    return (*config.is_dense, False).index(False)


def _topk_method(moe: MoEConfig) -> str:
    if moe.use_bias:
        return "noaux_tc"
    return "greedy" if moe.num_groups == 1 else "group_limited_greedy"


def _yarn(yarn: Yarn) -> dict[str, Any]:
    values = {
        "type": "yarn",
        "factor": yarn.factor,
        "original_max_position_embeddings": yarn.original_length,
        "beta_fast": yarn.beta_fast,
        "beta_slow": yarn.beta_slow,
        "mscale": yarn.mscale,
        "mscale_all_dim": yarn.mscale_all_dim,
    }
    # Unless both are positive, transformers takes the two to be 1 and 0 for the amplitude.
    mscales = (yarn.mscale, yarn.mscale_all_dim)
    if yarn.attention_factor is not None or not (all(mscales) or mscales == (1, 0)):
        values["attention_factor"] = yarn.amplitude
    return values

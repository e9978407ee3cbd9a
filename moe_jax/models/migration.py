"""Rewrites the config of a model saved in format version 1, so that it keeps its meaning.

That version copied most keys from the source checkpoint, and read some unlike transformers.
"""

import math
from typing import Any

from moe_jax.models.family import OVERRIDES, Family
from moe_jax.models.fields import Fields
from moe_jax.nn import Yarn

_VERSION = "moe_jax_format_version"
_UNREAD = (
    _VERSION,
    "configuration_files",
    "is_causal",
    "original_max_position_embeddings",
    "per_layer_config",
)


def migrated(config: Fields, family: Family) -> Fields:
    """The same object, unless it is of version 1."""
    if config.values.get(_VERSION) != 1:
        return config
    model_type, unread = config.get("model_type"), {*_UNREAD, *family.aliases}
    if model_type == "granitemoe":
        unread.add("rope_interleave")
    if model_type == "deepseek_v2" and config.get("topk_method", "greedy") != "noaux_tc":
        unread.add("norm_topk_prob")
    if model_type == "glm4_moe_lite":
        unread.add("first_k_dense_replace")
    # A null counted as an absent key.
    values = {k: v for k, v in config.values.items() if k not in unread and v is not None}
    if "q_lora_rank" in family.defaults:
        values.setdefault("q_lora_rank", None)
    values["rope_parameters"] = _rope(config)
    values.pop("rope_scaling", None)

    # These were read for every type.
    usual = {key: (value,) for key, value in family.unread.items()}
    usual |= {key: options for key, options in family.supported.items() if options}
    unusual = [key for key in usual if key in values and values[key] not in usual[key]]
    if unusual:
        values[OVERRIDES] = {key: values.pop(key) for key in unusual}
    return Fields(values, config.where)


def _rope(config: Fields) -> dict[str, Any]:
    rope = config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "yarn":
        return {"rope_type": kind, "rope_theta": theta}
    longest = config.size("max_position_embeddings", 4096)
    length = rope.size("original_max_position_embeddings", longest)
    # A ramp that ran backwards acted as a step at its start. So do these, and others are unchanged.
    turns = length / (2 * math.pi)
    beta_fast = max(rope.number("beta_fast", 32.0), turns / theta)
    beta_slow = min(rope.number("beta_slow", 1.0), beta_fast, turns)
    scales: dict[str, Any] = {
        "factor": rope.number("factor"),
        "mscale": rope.number("mscale", 1.0, zero_ok=True),
        "mscale_all_dim": rope.number("mscale_all_dim", 0.0, zero_ok=True),
    }
    if rope.has("attention_factor") or not all(scales.values()):
        scales["attention_factor"] = rope.number("attention_factor", Yarn(**scales).amplitude)
    return scales | {
        "rope_type": kind,
        "rope_theta": theta,
        "original_max_position_embeddings": length,
        "beta_fast": beta_fast,
        "beta_slow": beta_slow,
    }

"""Kimi-K2 is DeepSeek-V3's architecture. It is saved by that name, which transformers knows."""

import dataclasses

from moe_jax.models.families.deepseek_v3 import FAMILY as V3

FAMILY = dataclasses.replace(
    V3, rewrite=lambda config: V3.rewrite(config).with_values(model_type="deepseek_v3")
)

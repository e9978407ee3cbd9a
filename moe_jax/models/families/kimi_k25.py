"""The text model of Kimi-K2.5, which is Kimi-K2 beside a vision tower. It is saved without that."""

import dataclasses

from moe_jax.models.families.kimi_k2 import FAMILY as K2
from moe_jax.models.fields import Fields
from moe_jax.models.nsa_keys import NSA_KEY

_EITHER_LEVEL = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", NSA_KEY)


def _text_config(config: Fields) -> Fields:
    text = config.section("text_config")
    text.choice("model_type", ("kimi_k2", "deepseek_v3"), "deepseek_v3")
    outer = {key: config.get(key) for key in _EITHER_LEVEL if config.has(key)}
    # The head belongs to the outer model.
    tied = config.flag("tie_word_embeddings", "tie_word_embeddings" not in config.values)
    return K2.rewrite(text.with_values(**outer, tie_word_embeddings=tied))


FAMILY = dataclasses.replace(
    K2,
    rewrite=_text_config,
    prefixes={
        "language_model.model.blocks.": "model.layers.",  # As `save_pretrained` spells it.
        "language_model.": "",
        "model.language_model.": "model.",
    },
)

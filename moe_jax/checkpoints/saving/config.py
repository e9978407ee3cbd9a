"""The config and the other small files of a saved model."""

import json
import re
from typing import Any

from moe_jax.checkpoints.schemes import FORMAT_VERSION
from moe_jax.models.config import Config, MLAConfig
from moe_jax.models.decoder import Decoder

QUANT_METHOD = "moe-jax"

_ARCHITECTURES = {
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}
# They describe code or tensors that are not saved.
_DROPPED = ("auto_map", "quantization_config", "compression_config", "transformers_weights")


def as_json(values: dict[str, Any]) -> bytes:
    return (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()


def config_json(model: Decoder, group_sizes: dict[str, int | None], *, tied: bool) -> bytes:
    """The config that the model came with, brought up to date.

    Args:
        group_sizes: of each quantized matrix, by name.
    """
    config = model.config
    values = {k: v for k, v in _parsed(config, "config.json").items() if k not in _DROPPED}
    # Kimi K2 is DeepSeek-V3's architecture, and transformers knows it only by that name.
    model_type = "deepseek_v3" if config.model_type == "kimi_k2" else config.model_type
    values |= _spelled_out(config) | {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        "dtype": model.dtype.name,
        "torch_dtype": model.dtype.name,
        "num_hidden_layers": len(config.is_dense),
        "tie_word_embeddings": tied,
        "moe_jax_format_version": FORMAT_VERSION,
    }
    for key in ("layer_types", "mlp_layer_types"):
        if isinstance(values.get(key), list):
            values[key] = values[key][: len(config.is_dense)]
    if group_sizes:
        values["quantization_config"] = {
            "quant_method": QUANT_METHOD,
            "format_version": FORMAT_VERSION,
            "group_sizes": _by_pattern(group_sizes),
        }
    return as_json(values)


def companion_files(config: Config) -> dict[str, bytes]:
    """The tokenizer's files and the generation config."""
    files = {name: content for name, content in config.files.items() if name != "config.json"}
    if b'"auto_map"' in files.get("tokenizer_config.json", b""):
        settings = _parsed(config, "tokenizer_config.json")
        settings.pop("auto_map", None)
        files["tokenizer_config.json"] = as_json(settings)
    if "generation_config.json" not in files:
        values = _parsed(config, "config.json")
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        files["generation_config.json"] = as_json({k: values[k] for k in keys if k in values})
    return files


def _parsed(config: Config, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(config.files[name]))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the model's {name} is not a JSON object: {error}") from None


def _spelled_out(config: Config) -> dict[str, Any]:
    """What a config may leave out, and transformers would then take differently."""
    attention, moe = config.attention, config.moe
    if not isinstance(attention, MLAConfig):
        return {}
    values: dict[str, Any] = {
        "n_group": moe.num_groups,
        "topk_group": moe.top_groups or 1,
        "n_shared_experts": moe.num_shared,
        "num_key_value_heads": attention.num_heads,
        "num_nextn_predict_layers": 0,
        "q_lora_rank": attention.q_rank,
        "first_k_dense_replace": (*config.is_dense, False).index(False),
    }
    if config.model_type == "glm4_moe_lite":
        values["mlp_layer_types"] = ["dense" if dense else "sparse" for dense in config.is_dense]
    return values


def _by_pattern(group_sizes: dict[str, int | None]) -> dict[str, int | None]:
    """One entry for all layers and experts, and one more for each matrix that differs."""
    entries: dict[str, int | None] = {}
    for name, size in group_sizes.items():
        if entries.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), size) != size:
            entries[name] = size
    return entries

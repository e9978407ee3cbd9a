"""The config and the other small files of a saved model."""

import json
from collections.abc import Iterable
from typing import Any

from moe_jax.checkpoints.saving.compressed import experts_obstacle, quantization_config
from moe_jax.checkpoints.saving.tensors import Outline
from moe_jax.checkpoints.schemes import FORMAT_VERSION, VERSION_KEY, Scheme
from moe_jax.checkpoints.weights import HEAD
from moe_jax.models.config import TIED_HEAD_KEY, Config
from moe_jax.models.decoder import Decoder
from moe_jax.models.family import OVERRIDES
from moe_jax.models.nsa_keys import NSA_KEY, nsa_section

FILES_KEY = "moe_jax_files"

_TIKTOKEN_CLASS = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
# They describe code or tensors that are not saved.
_DROPPED = (
    "auto_map",
    "compression_config",
    "num_mtp_layers",
    "num_nextn_predict_layers",
    "quantization_config",
    "transformers_weights",
)


def as_json(values: dict[str, Any]) -> bytes:
    return (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()


def saved_settings(config: Config) -> dict[str, Any]:
    """Those of the layers that the model has kept."""
    values = {k: v for k, v in config.settings.values.items() if k not in _DROPPED}
    for key in ("indexer_types", "layer_types", "mlp_layer_types"):
        if isinstance(values.get(key), list):
            values[key] = values[key][: len(config.layers)]
    values |= nsa_section(config.layers)
    mtp = int(config.mtp is not None)
    if mtp and config.settings.has(key := "first_k_dense_replace"):
        # Other programs take the predictor for one more layer, which must not count as dense.
        values[key] = min(config.settings.size(key, low=0), len(config.layers))
    return values | {"num_hidden_layers": len(config.layers), "num_nextn_predict_layers": mtp}


def config_json(
    model: Decoder,
    outlines: dict[str, Outline],
    schemes: dict[str, Scheme],
    companions: Iterable[str],
) -> bytes:
    """The config that the model came with, brought up to date."""
    config = model.config
    values = saved_settings(config) | {
        "architectures": [config.family.architecture],
        "eos_token_id": config.settings.values.get("eos_token_id", [*config.eos_tokens] or None),
        "dtype": model.dtype.name,
        "torch_dtype": model.dtype.name,
        "tie_word_embeddings": config.tied_head and HEAD not in schemes,
        VERSION_KEY: FORMAT_VERSION,
        FILES_KEY: sorted(companions),
    }
    if schemes:
        tied = {TIED_HEAD_KEY: True} if config.tied_head and HEAD in schemes else {}
        values["quantization_config"] = quantization_config(schemes) | tied
    if obstacle := transformers_obstacle(config, outlines, schemes):
        # transformers would only warn, and give wrong logits. This key names its weights' file,
        # and it stops at any value that is not such a name, quoting it.
        values["transformers_weights"] = f"none. Open it with moe-jax: transformers {obstacle}"
    return as_json(values)


def transformers_obstacle(
    config: Config, outlines: dict[str, Outline], schemes: dict[str, Scheme]
) -> str | None:
    if config.settings.has(NSA_KEY):
        return "has no Native Sparse Attention"
    if overrides := config.settings.section(OVERRIDES).values:
        return f"would ignore this model's {' and '.join(overrides)}"
    return experts_obstacle(outlines, schemes)


def companion_files(config: Config) -> dict[str, bytes]:
    """The tokenizer's files and the generation config."""
    files = {name: content for name, content in config.files.items() if name != "config.json"}
    if "tiktoken.model" in files and "tokenizer.json" not in files:
        # That file lacks the pattern that splits text, and transformers would assume GPT-4's.
        # Sent to the publisher's class, which is not saved, it refuses instead.
        own = _parsed(config, "tokenizer_config.json") if "tokenizer_config.json" in files else {}
        if "auto_map" not in own:
            files["tokenizer_config.json"] = as_json(own | {"auto_map": _TIKTOKEN_CLASS})
    elif b'"auto_map"' in files.get("tokenizer_config.json", b""):
        own = _parsed(config, "tokenizer_config.json")
        own.pop("auto_map", None)
        files["tokenizer_config.json"] = as_json(own)
    if "generation_config.json" not in files:
        values = config.settings.values
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        files["generation_config.json"] = as_json({k: values[k] for k in keys if k in values})
    return files


def _parsed(config: Config, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(config.files[name]))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the model's {name} is not a JSON object: {error}") from None

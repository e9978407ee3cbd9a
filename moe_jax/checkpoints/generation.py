"""How a checkpoint's generation_config.json asks to be sampled."""

import json
from collections.abc import Mapping
from typing import Any

from moe_jax.models.fields import Fields

_FILE = "generation_config.json"
# What changes the tokens in transformers and the engine lacks, with the values that change nothing.
_LACKING = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_new_tokens": 0,
    "min_p": 0,
    "typical_p": 1,
    "suppress_tokens": [],
    "bad_words_ids": [],
}


def sampling_defaults(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Keywords of `Engine.add`. As in transformers, it is greedy unless `do_sample` is set."""
    fields, options = _fields(files), dict[str, Any]()
    if fields.has("max_new_tokens"):
        options["max_tokens"] = fields.size("max_new_tokens")
    if fields.flag("do_sample", False):
        options["temperature"] = fields.number("temperature", 1.0, zero_ok=True)
        top_k = fields.size("top_k", 50, low=-1)
        options["top_k"] = top_k if top_k > 0 else None
        options["top_p"] = min(fields.number("top_p", 1.0), 1.0)
    return options


def lacking_settings(files: Mapping[str, bytes]) -> list[str]:
    """The names of those that the file sets and the engine cannot follow."""
    fields = _fields(files)
    return [key for key, neutral in _LACKING.items() if fields.get(key, neutral) != neutral]


def _fields(files: Mapping[str, bytes]) -> Fields:
    return Fields(json.loads(files.get(_FILE, b"{}")), _FILE)

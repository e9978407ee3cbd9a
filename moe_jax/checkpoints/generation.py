"""How a checkpoint's generation_config.json asks to be sampled."""

import json
from collections.abc import Mapping
from typing import Any

from moe_jax.models.fields import Fields

_FILE = "generation_config.json"
# What changes the tokens in transformers and the engine lacks, with the values that change nothing.
_LACKING = {
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "typical_p": 1,
    "suppress_tokens": [],
    "bad_words_ids": [],
}


def sampling_defaults(files: Mapping[str, bytes], *, do_sample: bool = False) -> dict[str, Any]:
    """Keywords of `Engine.add`. `do_sample` applies if the file does not have that key."""
    fields, options = _fields(files), dict[str, Any]()
    if fields.has("max_new_tokens"):
        options["max_tokens"] = fields.size("max_new_tokens")
    if fields.has("min_new_tokens"):
        options["min_tokens"] = fields.size("min_new_tokens", low=0)
    if fields.has("repetition_penalty"):
        options["repetition_penalty"] = fields.number("repetition_penalty")
    if fields.flag("do_sample", do_sample):
        options["temperature"] = fields.number("temperature", 1.0, zero_ok=True)
        # Only a file that asks to be sampled can be counting on transformers' default.
        top_k = fields.size("top_k", 50 if fields.has("do_sample") else 0, low=-1)
        options["top_k"] = top_k if top_k > 0 else None
        options["top_p"] = min(fields.number("top_p", 1.0), 1.0)
        options["min_p"] = min(fields.number("min_p", 0.0, zero_ok=True), 1.0)
    return options


def lacking_settings(files: Mapping[str, bytes]) -> list[str]:
    """The names of those that the file sets and the engine cannot follow."""
    fields = _fields(files)
    return [key for key, neutral in _LACKING.items() if fields.get(key, neutral) != neutral]


def _fields(files: Mapping[str, bytes]) -> Fields:
    return Fields(json.loads(files.get(_FILE, b"{}")), _FILE)

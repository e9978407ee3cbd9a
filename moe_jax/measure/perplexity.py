"""What `evaluate` needs for a perplexity: a text's first tokens, and a float model beside it."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from moe_jax.checkpoints import load
from moe_jax.models import Decoder


def first_tokens(
    prefixes: Iterable[str], encode: Callable[[str, int | None], list[int]], count: int | None
) -> list[int]:
    """From ever longer prefixes of a text. A cut disturbs nearby tokens, so two must agree."""
    tokens: list[int] = []
    for text in prefixes:
        earlier, tokens = tokens, encode(text, count)
        if tokens == earlier and len(tokens) == count:
            break
    return tokens


def was_stored_quantized(model: Decoder) -> bool:
    return bool(json.loads(model.config.files["config.json"]).get("quantization_config"))


def load_reference(name: str, model: Decoder, **options: Any) -> Decoder:
    reference = load(name, dtype="float32", **options)
    if (size := reference.config.vocab_size) != (wanted := model.config.vocab_size):
        raise ValueError(f"{name} has a vocabulary of {size}, and the model one of {wanted}")
    return reference

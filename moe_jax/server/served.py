"""The model as clients see it."""

import copy
import dataclasses
import time

from moe_jax.server.errors import ApiError
from moe_jax.server.spelling import Speller
from moe_jax.serving.defaults import CheckpointDefaults
from moe_jax.text.encoder import TextEncoder


class ServedModel:
    """Its context is the model's, or the cache if that is smaller."""

    def __init__(self, name: str, encoder: TextEncoder, cache_tokens: int):
        config = encoder.config
        self.name, self.tokenizer = name, encoder.tokenizer
        self.context = min(config.max_length or cache_tokens, cache_tokens)
        self.is_cut_by_cache = self.context != config.max_length
        self.encoder = copy.copy(encoder)
        self.encoder.config = dataclasses.replace(config, max_length=self.context)
        self.defaults = CheckpointDefaults(self.encoder, do_sample=True)  # As OpenAI's API does.
        self.speller = Speller(self.tokenizer, config.vocab_size)
        self.card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "moe-jax",
            "max_model_len": self.context,
        }

    def require_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"the model {name!r:.200} does not exist; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

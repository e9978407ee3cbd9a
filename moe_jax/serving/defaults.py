"""The options of a request that leaves them to the checkpoint's generation_config.json."""

from collections.abc import Mapping, Sequence
from typing import Any

from moe_jax.checkpoints.generation import lacking_settings, sampling_defaults
from moe_jax.serving.options import DEFAULT_MAX_TOKENS
from moe_jax.text.encoder import TextEncoder


class CheckpointDefaults:
    def __init__(self, encoder: TextEncoder):
        self._encoder = encoder
        self._options = {"max_tokens": DEFAULT_MAX_TOKENS} | sampling_defaults(encoder.config.files)
        self.not_followed = lacking_settings(encoder.config.files)

    def fill(self, chosen: Mapping[str, Any], prompt: Sequence[int]) -> dict[str, Any]:
        """The user's choices over the checkpoint's. A default length is cut to fit the context."""
        longest = min(self._options["max_tokens"], self._encoder.room_after(prompt))
        options = {**self._options, "max_tokens": longest, **chosen}
        self._encoder.require_room("the prompt", prompt, options["max_tokens"] or 1)
        if "stop" in options:
            self._encoder.require_tokenizer()
        return options

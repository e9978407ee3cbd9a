"""The options of a request that leaves them to the checkpoint's generation_config.json."""

from collections.abc import Mapping, Sequence
from typing import Any

from moe_jax.checkpoints.generation import sampling_defaults
from moe_jax.serving.lengths import default_length, require_room
from moe_jax.serving.options import CONSTRAINTS
from moe_jax.text.encoder import TextEncoder


class CheckpointDefaults:
    """`do_sample` applies if the file does not have that key."""

    def __init__(self, encoder: TextEncoder, *, do_sample: bool = False):
        self._encoder = encoder
        self._options = sampling_defaults(encoder.config.files, do_sample=do_sample)

    def fill(
        self, chosen: Mapping[str, Any], prompt: Sequence[int], max_tokens: int | None = None
    ) -> dict[str, Any]:
        """The user's choices, over the checkpoint's, over `max_tokens`. Defaults are cut to fit."""
        options, room = dict(self._options), self._encoder.room_after(prompt)
        if "min_tokens" in options:
            longest = chosen.get("max_tokens") or min(options.get("max_tokens", room), room)
            options["min_tokens"] = min(options["min_tokens"], longest)
        options |= chosen
        if "max_tokens" not in chosen and (usual := options.get("max_tokens", max_tokens)):
            options["max_tokens"] = default_length(usual, room, options)
        require_room(self._encoder, "the prompt", prompt, options)
        for name in ("stop", *CONSTRAINTS):
            if options.get(name) and self._encoder.tokenizer is None:
                raise ValueError(f"{name} needs a tokenizer, and the model has none")
        return options

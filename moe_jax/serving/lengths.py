"""How long an answer is by default, and whether the context has room for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from moe_jax.text.encoder import TextEncoder


def default_length(usual: int, room: int, options: Mapping[str, Any]) -> int:
    """The `max_tokens` of a request that sets none."""
    return max(min(usual, room), options.get("min_tokens") or 1)


def fewest_tokens(options: Mapping[str, Any]) -> int:
    """The new tokens for which a request must have room."""
    return options.get("max_tokens") or options.get("min_tokens") or 1


def require_room(
    encoder: TextEncoder, name: str, prompt: Sequence[int], options: Mapping[str, Any]
) -> None:
    """A scored prompt may fill the context, since its one new token is never fed back."""
    is_only_scored = options.get("prompt_logprobs") is not None and fewest_tokens(options) == 1
    if not (is_only_scored and len(prompt) == encoder.config.max_length):
        encoder.require_room(name, prompt, fewest_tokens(options))

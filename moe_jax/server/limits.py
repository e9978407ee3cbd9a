"""Refuses a request whose options, prompt or response would be too large."""

from collections.abc import Mapping
from typing import Any

from moe_jax.server import settings
from moe_jax.server.errors import ApiError, bad_field, blaming
from moe_jax.server.served import ServedModel


def check_options(options: Mapping[str, Any]) -> None:
    """Their types have been checked."""
    stop = options.get("stop", [])
    stop = [stop] if isinstance(stop, str) else stop
    for name, size, limit, unit in [
        ("stop", len(stop), settings.MAX_STOP_STRINGS, "strings"),
        ("stop", max(map(len, stop), default=0), settings.MAX_STOP_LENGTH, "characters a string"),
        ("stop_token_ids", len(options.get("stop_token_ids", [])), settings.MAX_STOP_TOKENS, "ids"),
        ("seed", options.get("seed", 0).bit_length(), 64, "bits"),
    ]:
        if size > limit:
            raise bad_field(name, f"is limited to {limit:,} {unit}, got {size:,}")


def check_prompt(model: ServedModel, param: str, prompt: list[int], new_tokens: int) -> None:
    if len(prompt) + new_tokens > model.context:
        message = (
            f"{param} has {len(prompt):,} tokens, and with {new_tokens:,} more for the answer "
            f"exceeds the maximum context length of {model.context:,} tokens"
            + (", which the server's --cache-tokens sets" if model.is_cut_by_cache else "")
        )
        raise ApiError(400, message, param, "context_length_exceeded")
    with blaming(param):
        if not model.encoder.checked_ids("it", prompt):
            raise ValueError("it has no tokens")


def check_response(param: str, tokens: int, top: int) -> None:
    """`tokens` are those of all choices, echoed or new."""
    if (entries := tokens * (top + 1)) > settings.MAX_RESPONSE_ENTRIES:
        problem = (
            f"makes the response too large: choices x (echoed + new tokens) x (top "
            f"log-probabilities + 1) is {entries:,}, and the limit is "
            f"{settings.MAX_RESPONSE_ENTRIES:,}"
        )
        raise bad_field(param, problem)

"""Turns a command's text into token ids, before any weight is downloaded or read."""

import argparse
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_jax.text import Tokenizer


class TextEncoder:
    """The tokenizer of `--model`. With `--random-weights`, a text's bytes are its tokens."""

    def __init__(self, args: argparse.Namespace):
        from moe_jax.checkpoints.loading import model_config

        self._name, self._is_bytes = args.model, args.random_weights
        self.config = model_config(
            args.model, revision=args.revision, random_weights=self._is_bytes
        )

    def prompt(self, text: str) -> list[int]:
        limit = self.config.max_length
        if not self._is_bytes:
            return self._tokenizer.encode(text, limit=limit)
        if limit is not None and len(text) > limit:
            raise ValueError(f"the prompt is longer than the model's context of {limit:,} tokens")
        return self.start(text, None)

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if self._is_bytes:
            return self.prompt("\n".join(str(message.get("content", "")) for message in messages))
        return self._tokenizer.encode_chat(messages, limit=self.config.max_length)

    def start(self, text: str, count: int | None) -> list[int]:
        """The first tokens of a text of any length; all of them for None."""
        if self._is_bytes:
            return [byte % self.config.vocab_size for byte in text.encode()[:count]]
        if count is None:
            return self._tokenizer.encode(text)
        return self._tokenizer.encode_start(text, count)

    def require_tokenizer(self) -> None:
        _ = self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> "Tokenizer":
        from moe_jax.text import Tokenizer

        if (tokenizer := Tokenizer.of(self.config.files, self._name)) is None:
            raise ValueError(
                f"{self._name} has no tokenizer.json or tiktoken.model to read text with"
            )
        return tokenizer

"""Turns text into a model's token ids. It needs the model's config, and none of its weights."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moe_jax.models.config import Config
from moe_jax.text.tokenizer import Tokenizer


class TextEncoder:
    """`source` names the model in messages. With `as_bytes`, a text's bytes are its tokens."""

    def __init__(self, config: Config, source: str, *, as_bytes: bool = False):
        self.config, self._source, self._is_bytes = config, source, as_bytes

    def prompt(self, text: str) -> list[int]:
        limit = self.config.max_length
        if not self._is_bytes:
            return self.require_tokenizer().encode(text, limit=limit)
        if limit is not None and len(text) > limit:
            raise ValueError(f"the prompt is longer than the model's context of {limit:,} tokens")
        return self.start(text, None)

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if self._is_bytes:
            return self.prompt("\n".join(str(message.get("content", "")) for message in messages))
        return self.require_tokenizer().encode_chat(messages, limit=self.config.max_length)

    def start(self, text: str, count: int | None) -> list[int]:
        """The first tokens of a text of any length; all of them for None."""
        if self._is_bytes:
            return [byte % self.config.vocab_size for byte in text.encode()[:count]]
        if count is None:
            return self.require_tokenizer().encode(text)
        return self.require_tokenizer().encode_start(text, count)

    def checked_ids(
        self, name: str, ids: Sequence[int], wanted: str = "a list of token ids"
    ) -> list[int]:
        tokens, size = np.asarray(ids), self.config.vocab_size
        if tokens.shape == (0,):
            return []
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise ValueError(f"{name} must be {wanted}, got {tokens.dtype}{list(tokens.shape)}")
        if len(unknown := tokens[(tokens < 0) | (tokens >= size)]):
            raise ValueError(f"{name} has token id {unknown[0]}, outside the vocabulary of {size}")
        return tokens.tolist()

    def room_after(self, prompt: Sequence[int]) -> int:
        """How many more tokens the model's context holds."""
        return max((self.config.max_length or sys.maxsize) - len(prompt), 0)

    def require_room(self, name: str, prompt: Sequence[int], max_tokens: int) -> None:
        if max_tokens > self.room_after(prompt):
            raise ValueError(
                f"{name} ({len(prompt):,} tokens) with max_tokens={max_tokens} exceeds the "
                f"model's context of {self.config.max_length or sys.maxsize:,} tokens"
            )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.of(self.config.files, self._source)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"{self._source} has no tokenizer.json or tiktoken.model, so it takes only "
                "lists of token ids: give them to an Engine, or to --input as lines such as "
                '{"prompt": [5, 6, 7]}'
            )
        return self.tokenizer

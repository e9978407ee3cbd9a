"""One request: what it asked for, what it has produced, and where it stands in the cache."""

import array
import dataclasses

import numpy as np

from moe_jax.serving.options import Options
from moe_jax.serving.sampling import settings_of
from moe_jax.text.stream import TextStream
from moe_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to one prompt.

    Attributes:
        tokens: the new tokens, including the one that stopped it.
        text: their text, without control tokens and cut before a stop string; None if the model
            has no tokenizer.
        finish_reason: "stop" at an end-of-sequence token or a stop string, "length" at
            `max_tokens`, or "cancelled".
    """

    tokens: list[int]
    text: str | None
    finish_reason: str


@dataclasses.dataclass(frozen=True)
class Update:
    """One new token of one request.

    Attributes:
        request: the number that `Engine.add` returned.
        token: its id.
        text: the text that it adds, which may be empty; None if the model has no tokenizer.
            A request's pieces join to its completion's text.
        completion: None until the request's last token.
    """

    request: int
    token: int
    text: str | None
    completion: Completion | None


class Request:
    """Its prompt and its updates are the record. All the rest can be rebuilt from them."""

    def __init__(
        self,
        number: int,
        prompt: list[int],
        options: Options,
        key: np.ndarray,
        stop_tokens: tuple[int, ...],
        tokenizer: Tokenizer | None,
        mailbox: list[Update],
    ):
        self.number = number
        self.prompt_length = len(prompt)
        self.max_tokens = int(options.max_tokens)
        self.settings = settings_of(options, key)
        self.mailbox = mailbox  # Where its updates wait for the caller, beside other requests'.
        self.tokens = list(prompt)  # Then what has been generated.
        self._stop_tokens = stop_tokens
        self._stop_strings = options.stop_strings
        self._tokenizer = tokenizer
        self._updates: list[Update] = []
        self._text = self._new_text()
        self.leave_cache()

    def leave_cache(self) -> None:
        self.pages = array.array("i")  # Copied into a block table without a Python loop.
        self.cached = 0  # How many of `tokens` the steps scheduled so far put in the cache.
        self.prefix = 0  # The pool's name for the tokens in its full pages.

    @property
    def completion(self) -> Completion | None:
        return self._updates[-1].completion if self._updates else None

    def pages_needed(self, page_size: int) -> int:
        """Enough for its whole life. The last token is never fed back, so it needs no slot."""
        return -(-(self.prompt_length + self.max_tokens - 1) // page_size)

    def accept(self, token: int) -> None:
        """Appends a sampled token and posts its update."""
        text, is_stop = self._text, token in self._stop_tokens
        piece = text.push(token) if text and not is_stop else ""
        self.tokens.append(token)
        completion = None
        if is_stop or (text and text.stopped) or len(self._updates) + 1 == self.max_tokens:
            piece += text.flush() if text else ""
            reason = "stop" if is_stop or (text and text.stopped) else "length"
            completion = self._completion(piece, reason)
        update = Update(self.number, token, piece if text else None, completion)
        self.mailbox.append(update)  # From here on, the token counts.
        self._updates.append(update)

    def cancelled(self) -> Completion:
        return self._completion(self._text.flush() if self._text else "", "cancelled")

    def mend(self) -> None:
        """Finishes or undoes an `accept` that was interrupted."""
        last = self.mailbox[-1] if self.mailbox else None
        is_logged = self._updates and self._updates[-1] is last
        if last and last.request == self.number and not is_logged:
            self._updates.append(last)
        del self.tokens[self.prompt_length + len(self._updates) :]
        self._text = self._new_text()
        if self._text:
            for update in self._updates:
                self._text.push(update.token)

    def _new_text(self) -> TextStream | None:
        return TextStream(self._tokenizer, self._stop_strings) if self._tokenizer else None

    def _completion(self, rest: str, reason: str) -> Completion:
        text = "".join(update.text or "" for update in self._updates) + rest
        return Completion(self.tokens[self.prompt_length :], text if self._text else None, reason)

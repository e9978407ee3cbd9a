"""One request: what it asked for, what it has produced, and where it stands in the cache."""

import array
import dataclasses

import numpy as np

from moe_jax.reference.sampling import NO_TOKEN
from moe_jax.serving.options import Options
from moe_jax.serving.sampling import settings_of
from moe_jax.text import TextStream, Tokenizer


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to one prompt.

    Attributes:
        tokens: the new tokens, including the one that stopped it.
        text: their text, without control tokens and cut before a stop string; None if the model
            has no tokenizer.
        finish_reason: "stop" at an end-of-sequence token or a stop string, "length" at
            `max_tokens`, "cancelled", or "error".
        error: why the request failed; None unless `finish_reason` is "error".
    """

    tokens: list[int]
    text: str | None
    finish_reason: str
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Update:
    """One new token of one request, or the news that it has failed.

    Attributes:
        request: the number that `Engine.add` returned.
        token: its id; None if the request has failed.
        text: the text that it adds, which may be empty; None if the model has no tokenizer.
            A request's pieces join to its completion's text.
        completion: None until the request's last update.
    """

    request: int
    token: int | None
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
        eos_tokens: tuple[int, ...],
        tokenizer: Tokenizer | None,
        mailbox: list[Update],
    ):
        self.number = number
        self.prompt_length = len(prompt)
        self.max_tokens = int(options["max_tokens"])
        self.max_slots = len(prompt) + self.max_tokens - 1  # The last token is never fed back.
        self.settings = settings_of(options, key).tolist()
        self.mailbox = mailbox  # Where its updates wait for the caller, beside other requests'.
        self.tokens = list(prompt)  # Then what has been generated.
        self.draft: list[int] = []  # A guess at the next tokens, for the next step to verify.
        stop = options["stop"]
        self._stop_strings = (stop,) if isinstance(stop, str) else tuple(stop)
        eos_tokens += tokenizer.eos_tokens if tokenizer else ()
        self._stop_tokens = set(eos_tokens if options["stop_at_eos"] else ())
        if tokenizer:  # A control token has no text in which a stop string could be found.
            spelled = map(tokenizer.control_token, self._stop_strings)
            self._stop_tokens |= {token for token in spelled if token is not None}
        elif stop:
            raise ValueError("stop strings need a tokenizer, and the model has none")
        self._tokenizer = tokenizer
        self._updates: list[Update] = []
        self._text = self._new_text()
        self.prompt_pages: frozenset[int] | None = None  # The scheduler's, worked out once.
        self.leave_cache()

    def leave_cache(self) -> None:
        self.pages = array.array("i")  # Copied into a block table without a Python loop.
        self.cached = 0  # How many of `tokens` are in the cache, or are another request's to write.
        self.published = 0  # How many of its pages later requests may find.
        self.prefix = 0  # The pool's name for the tokens in those.

    @property
    def completion(self) -> Completion | None:
        return self._updates[-1].completion if self._updates else None

    def pages_needed(self, page_size: int) -> int:
        """Enough for its whole life."""
        return -(-self.max_slots // page_size)

    def accept(self, drawn: list[int], draft: list[int]) -> None:
        """Appends drawn tokens, up to and including the first that the draft got wrong."""
        self.draft = []
        for index, token in enumerate(drawn):
            if index and (self.completion or draft[index - 1] != drawn[index - 1]):
                break
            self._append(token)

    def _append(self, token: int) -> None:
        if token == NO_TOKEN:
            self.fail(
                f"the model's logits after {len(self.tokens)} tokens are NaN or infinite: a weight "
                "is not finite, or a value overflowed (float16 holds less than bfloat16)"
            )
            return
        text, is_stop = self._text, token in self._stop_tokens
        is_full = len(self._updates) + 1 == self.max_tokens
        try:
            piece = text.push(token) if text and not is_stop else ""
            if text and (is_stop or is_full):
                piece += text.flush()
        except Exception as error:  # A tokenizer's decoder can raise anything.
            self.fail(f"token {token} could not be decoded: {error}")
            return
        self.tokens.append(token)
        is_stop = is_stop or bool(text and text.stopped)
        reason = "stop" if is_stop else "length" if is_full else None
        self._post(token, piece, self._completion(piece, reason) if reason else None)

    def fail(self, error: str) -> None:
        self._post(None, "", self._completion("", "error", error))

    def cancel(self) -> None:
        """One that has already ended keeps its completion."""
        if self.completion:
            return
        try:
            rest = self._text.flush() if self._text else ""
        except Exception as error:
            self.fail(f"its last tokens could not be decoded: {error}")
        else:
            self._post(None, rest, self._completion(rest, "cancelled"))

    def recover(self) -> None:
        """Finishes or undoes an `accept` that was interrupted."""
        last = self.mailbox[-1] if self.mailbox else None
        is_logged = self._updates and self._updates[-1] is last
        if last and last.request == self.number and not is_logged:
            self._updates.append(last)
        if self.completion:
            return
        del self.tokens[self.prompt_length + len(self._updates) :]
        self._text = self._new_text()
        if self._text:
            for token in self.tokens[self.prompt_length :]:
                self._text.push(token)

    def _post(self, token: int | None, piece: str, completion: Completion | None) -> None:
        update = Update(self.number, token, piece if self._text else None, completion)
        self.mailbox.append(update)  # From here on, it counts.
        self._updates.append(update)

    def _new_text(self) -> TextStream | None:
        if self._tokenizer is None:
            return None
        return TextStream(self._tokenizer, self._stop_strings, self.tokens[: self.prompt_length])

    def _completion(self, rest: str, reason: str, error: str | None = None) -> Completion:
        text = "".join(update.text or "" for update in self._updates) + rest
        tokens = self.tokens[self.prompt_length :]
        return Completion(tokens, text if self._text else None, reason, error)

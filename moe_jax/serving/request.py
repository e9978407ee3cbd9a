"""One sequence: what it asked for, what it has produced, and where it stands in the cache."""

import array
import dataclasses

import numpy as np

from moe_jax.reference.sampling import NO_TOKEN
from moe_jax.serving.editor import LogitEditor, edits_logits
from moe_jax.serving.grammar import Matcher
from moe_jax.serving.options import CONSTRAINTS, CheckedOptions
from moe_jax.serving.results import Completion, TokenLogprobs, Update
from moe_jax.serving.sampling import settings_of
from moe_jax.serving.second_pass import NONE_ALLOWED, read_scores
from moe_jax.text import TextStream, Tokenizer


@dataclasses.dataclass(frozen=True)
class RequestGroup:
    """A checked prompt with its options, and what its `n` completions share.

    Attributes:
        end_tokens: those that end it and have no text.
        mailbox: where its updates wait for the caller, beside other requests'.
        prompt_logprobs: of the tokens scored so far, by whichever completion was first.
    """

    number: int
    prompt: list[int]
    options: CheckedOptions
    vocab_size: int
    end_tokens: frozenset[int] = frozenset()
    tokenizer: Tokenizer | None = None
    constraint: Matcher | None = None
    mailbox: list[Update] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs | None] = dataclasses.field(default_factory=lambda: [None])


class Request:
    """One completion of a group. Its updates are the record, from which the rest is rebuilt."""

    def __init__(self, group: RequestGroup, index: int, key: np.ndarray):
        options = group.options
        self.group, self.number, self.index = group, group.number, index
        self.prompt_length = len(group.prompt)
        self.max_tokens = int(options["max_tokens"])
        self.max_slots = self.prompt_length + self.max_tokens - 1  # The last is never fed back.
        self.settings = settings_of(options, key).tolist()
        self.top: int | None = options["logprobs"]
        self.prompt_top: int | None = options["prompt_logprobs"]
        self.tokens = list(group.prompt)  # Then what has been generated.
        self.draft: list[int] = []  # A guess at the next tokens, for the next step to verify.
        self._stop_tokens = group.end_tokens.union(options["stop_token_ids"])
        self.editor: LogitEditor | None = None
        if group.constraint or edits_logits(options):
            self.editor = LogitEditor(
                self.tokens, options, self._stop_tokens, group.constraint, group.vocab_size
            )
        self._updates: list[Update] = []
        self._text = self._new_text()
        self.prompt_pages: frozenset[int] | None = None  # The scheduler's, worked out once.
        self.found_tokens: int | None = None  # How many were in the cache when it first started.
        self.leave_cache()

    def leave_cache(self) -> None:
        self.pages = array.array("i")  # Copied into a block table without a Python loop.
        self.cached = 0  # How many of `tokens` are in the cache, or are another request's to write.
        self.published = 0  # How many of its pages later requests may find.
        self.prefix = 0  # The pool's name for the tokens in those.

    @property
    def completion(self) -> Completion | None:
        return self._updates[-1].completion if self._updates else None

    @property
    def is_scoring(self) -> bool:
        """Whether some of its prompt's log-probabilities are wanted and not yet known."""
        return self.prompt_top is not None and len(self.group.prompt_logprobs) < self.prompt_length

    @property
    def first_output(self) -> int:
        """The first position whose logits it needs. No cached page can stand in from there on."""
        return len(self.group.prompt_logprobs if self.is_scoring else self.tokens) - 1

    @property
    def needs_second_pass(self) -> bool:
        return self.editor is not None or self.top is not None or self.is_scoring

    def pages_needed(self, page_size: int) -> int:
        """Enough for its whole life."""
        return -(-self.max_slots // page_size)

    def accept(
        self, outputs: range, drawn: list[int], scores: np.ndarray | None, draft: list[int]
    ) -> None:
        """Takes a step's results, up to and including the first token that the draft got wrong."""
        self.draft, last = [], len(self.tokens) - 1
        for row, (position, token) in enumerate(zip(outputs, drawn, strict=True)):
            if position > last and draft[position - last - 1] != drawn[row - 1]:
                break
            own = None if scores is None else scores[row]
            if token < 0:
                self.fail(self._why_no_token(token, position))
            elif position >= last:
                self._append(token, _read(own, self.top))
            elif position + 1 == len(self.group.prompt_logprobs):
                self.group.prompt_logprobs.append(_read(own, self.prompt_top))
            if self.completion:
                break

    def _why_no_token(self, drawn: int, position: int) -> str:
        if drawn == NO_TOKEN:
            return (
                f"the model's logits after {position + 1} tokens are NaN or infinite: a weight "
                "is not finite, or a value overflowed (float16 holds less than bfloat16)"
            )
        assert drawn == NONE_ALLOWED
        assert self.editor is not None
        # No other option bans a token.
        given = (name for name in CONSTRAINTS if self.group.options[name] is not None)
        option = next(given, "min_tokens")
        return self.editor.failure or f"{option} allows no token after {position + 1} tokens"

    def _append(self, token: int, logprobs: TokenLogprobs | None) -> None:
        text, count = self._text, len(self._updates) + 1
        self.tokens.append(token)
        try:
            is_stop = token in self._stop_tokens or bool(self.editor and self.editor.is_finished())
        except ValueError as error:
            self.fail(str(error))
            return
        is_full = count == self.max_tokens
        try:
            piece = self._push(text, token, count) if text else ""
            if text and (is_stop or is_full):
                piece += text.flush()
        except Exception as error:  # A tokenizer's decoder can raise anything.
            self.fail(f"token {token} could not be decoded: {error}")
            return
        is_stop = is_stop or bool(text and text.stopped)
        self._post(token, piece, logprobs, "stop" if is_stop else "length" if is_full else None)

    def _push(self, text: TextStream, token: int, count: int) -> str:
        text.may_stop = count > self.group.options["min_tokens"]
        return "" if token in self.group.end_tokens else text.push(token)

    def fail(self, error: str) -> None:
        self._post(None, "", None, "error", error)

    def cancel(self) -> None:
        """One that has already ended keeps its completion."""
        if self.completion:
            return
        try:
            rest = self._text.flush() if self._text else ""
        except Exception as error:
            self.fail(f"its last tokens could not be decoded: {error}")
        else:
            self._post(None, rest, None, "cancelled")

    def recover(self) -> None:
        """Finishes or undoes an `accept` that was interrupted."""
        last = self.group.mailbox[-1] if self.group.mailbox else None
        is_logged = self._updates and self._updates[-1] is last
        if last and (last.request, last.index) == (self.number, self.index) and not is_logged:
            self._updates.append(last)
        if self.completion:
            return
        del self.tokens[self.prompt_length + len(self._updates) :]
        self.draft = []
        if self.editor:
            self.editor.forget()
        self._text = self._new_text()
        if self._text:
            for count, token in enumerate(self.tokens[self.prompt_length :], 1):
                self._push(self._text, token, count)

    def _post(
        self,
        token: int | None,
        piece: str,
        logprobs: TokenLogprobs | None,
        reason: str | None,
        error: str | None = None,
    ) -> None:
        text = piece if self._text else None
        update = Update(self.number, token, text, None, self.index, logprobs)
        if reason:
            completion = self._completion([*self._updates, update], reason, error)
            update = dataclasses.replace(update, completion=completion)
        self.group.mailbox.append(update)  # From here on, it counts.
        self._updates.append(update)

    def _new_text(self) -> TextStream | None:
        if (tokenizer := self.group.tokenizer) is None:
            return None
        return TextStream(tokenizer, self.group.options["stop"], self.group.prompt)

    def _completion(self, updates: list[Update], reason: str, error: str | None) -> Completion:
        return Completion(
            [update.token for update in updates if update.token is not None],
            "".join(update.text or "" for update in updates) if self._text else None,
            reason,
            error,
            None if self.top is None else [u.logprobs for u in updates if u.logprobs],
            None if self.prompt_top is None else self.group.prompt_logprobs.copy(),
            self.found_tokens or 0,
        )


def _read(scores: np.ndarray | None, top: int | None) -> TokenLogprobs | None:
    return None if scores is None or top is None else read_scores(scores, top)

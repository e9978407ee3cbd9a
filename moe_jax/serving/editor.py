"""Works out how a request's options edit its logits, from its tokens so far. Host-side logic."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Int32, UInt32

from moe_jax.serving.grammar import Matcher, mask_words
from moe_jax.serving.options import CheckedOptions
from moe_jax.serving.second_pass import Edits

_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_WIDEST = 1e30  # As a factor or a divisor, it is still a normal float32.


def edits_logits(options: CheckedOptions) -> bool:
    """Apart from any constraint."""
    has_min_p = options["min_p"] and options["temperature"]
    return bool(has_min_p or options["logit_bias"] or options["min_tokens"] or _penalizes(options))


def _penalizes(options: CheckedOptions) -> bool:
    return any(options[name] != neutral for name, neutral in _PENALTIES.items())


class LogitEditor:
    """Follows a request's own list of tokens. Whatever it keeps, it can work out again from that.

    Attributes:
        penalizes: whether it has counts to give.
        failure: why the constraint last failed to give a mask.
    """

    def __init__(
        self,
        tokens: list[int],
        options: CheckedOptions,
        stop_tokens: Collection[int],
        constraint: Matcher | None,
        vocab_size: int,
    ):
        self.penalizes = _penalizes(options)
        self.failure: str | None = None
        self._tokens, self._prompt_length, self._vocab_size = tokens, len(tokens), vocab_size
        self._stop_tokens = [token for token in stop_tokens if 0 <= token < vocab_size]
        self._min_length = len(tokens) + options["min_tokens"]
        self._constraint = constraint  # At its start, and shared with the other completions.
        biases = {int(token): bias for token, bias in (options["logit_bias"] or {}).items()}
        self._biased, self._biases = np.array([*biases], np.int32), np.array([*biases.values()])
        repetition, *others = (options[name] for name in _PENALTIES)
        # After the temperature, min-p keeps the tokens within this of the largest logit.
        min_p, temperature = options["min_p"], min(options["temperature"], _WIDEST)
        gap = -temperature * math.log(min_p) if min_p else math.inf
        self._strengths = [min(max(repetition, 1 / _WIDEST), _WIDEST), *others, gap]
        self.forget()

    def forget(self) -> None:
        """After an interruption or a fault, which may have left anything half done."""
        self._counts: np.ndarray | None = None
        self._matcher: Matcher | None = None
        self._counted = self._matched = self._prompt_length

    def is_finished(self) -> bool:
        """Whether the constraint allows no more text. Raises a ValueError if it has failed."""
        return self._constraint is not None and self._current_matcher().finished

    def count_allowed(self, draft: Sequence[int]) -> int:
        """How much of a draft the constraint allows."""
        try:
            return self._current_matcher().check_draft(draft) if self._constraint else len(draft)
        except ValueError:
            self.forget()
            return 0

    def fill_counts(self, rows: Int32[np.ndarray, "draws vocab"], draft: Sequence[int]) -> None:
        """The first row is for the next token, and each other follows one more of the draft."""
        if self._counts is None:
            self._counts = np.zeros(self._vocab_size, np.int32)
            self._counts[self._tokens[: self._prompt_length]] = 1
        for token in self._tokens[self._counted :]:
            _count(self._counts, token)
        self._counted = len(self._tokens)
        rows[:] = self._counts
        for index, token in enumerate(draft, 1):
            _count(rows[index:], token)

    def fill_edits(self, rows: Edits, draft: Sequence[int]) -> None:
        """Likewise, all but `draws`."""
        rows.strengths[:] = self._strengths
        rows.biased_tokens[:, : len(self._biased)] = self._biased
        rows.biases[:, : len(self._biased)] = self._biases
        if self._constraint:
            self._fill_allowed(rows.banned, draft)
            np.invert(rows.banned, out=rows.banned)
        for banned in rows.banned[: max(self._min_length - len(self._tokens), 0)]:
            with_stops = banned | self._stop_mask()
            if not self._constraint or (~with_stops).any():  # A constraint outranks min_tokens.
                banned[:] = with_stops

    def _fill_allowed(self, masks: UInt32[np.ndarray, "draws words"], draft: Sequence[int]) -> None:
        """After a fault nothing is allowed, so the request fails only if it gets that far."""
        filled = 0
        try:
            matcher = self._current_matcher()
            for mask in masks:
                if filled:
                    matcher.consume(draft[filled - 1])
                matcher.fill_mask(mask)
                filled += 1
            matcher.roll_back(len(draft))
        except ValueError as error:
            masks[filled:], self.failure = 0, str(error)
            self.forget()

    def _current_matcher(self) -> Matcher:
        assert self._constraint is not None
        if self._matcher is None:
            self._matcher = self._constraint.copy()
        for token in self._tokens[self._matched :]:
            self._matcher.consume(token)
        self._matched = len(self._tokens)
        return self._matcher

    def _stop_mask(self) -> UInt32[np.ndarray, " words"]:
        is_stop = np.zeros(32 * mask_words(self._vocab_size), bool)
        is_stop[self._stop_tokens] = True
        return np.packbits(is_stop, bitorder="little").view("<u4")


def _count(counts: Int32[np.ndarray, "... vocab"], token: int) -> None:
    counts[..., token] = np.maximum(counts[..., token], 1) + 1

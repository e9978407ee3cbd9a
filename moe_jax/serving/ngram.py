"""Guesses that a request goes on as it did the last time that it had the same last tokens."""

import itertools
import operator
import sys
from collections.abc import Sequence

from moe_jax.serving.draft_costs import Experts
from moe_jax.serving.drafter import Drafter, Guess
from moe_jax.serving.request import Request
from moe_jax.serving.runner import Runner

# How often the token after a match was right in Granite's answers, by the match's length in bits:
# 1 token, 2 or 3, 4 to 7, and so on.
_PRIOR_CHANCES = (0.15, 0.4, 0.65, 0.85, 0.95)
_PRIOR_WEIGHT = 4  # As many tokens of the request's own.
_MEMORY = 0.95  # What is left of an outcome's weight after each later one.
_LONGEST_MATCH = 1 << len(_PRIOR_CHANCES) - 1


class NgramDrafter(Drafter):
    def __init__(self, runner: Runner):
        self.experts = Experts.of(runner.model.config)  # Their weights may be on other devices.
        self._histories: dict[Request, History] = {}

    def guess(self, requests: Sequence[Request], most: int) -> list[Guess]:
        self._histories = {r: self._histories.get(r) or History(r.tokens) for r in requests}
        return [history.guess(most) for history in self._histories.values()]


class History:
    """Follows a growing list of tokens, and learns how far to trust a match of each length.

    It checks its guess at every token, so it learns as much while no draft is worth verifying.
    """

    def __init__(self, tokens: list[int]):
        self._tokens = tokens
        # A character for each token, since `str` has a fast search and needs no index.
        self._text = "".join(map(_character, tokens))
        self._hits = [0.0] * len(_PRIOR_CHANCES)
        self._trials = [0.0] * len(_PRIOR_CHANCES)
        self._length = self._next = 0  # The match's length, and where the guess starts.
        self._search()

    def guess(self, most: int) -> Guess:
        for token in self._tokens[len(self._text) :]:
            self._take(_character(token))
        if not self._length:
            return Guess([], [])
        # A match that runs into the end is a loop.
        tokens = itertools.cycle(self._tokens[self._next : self._next + most])
        chances = map(self._chance, range(self._length, self._length + most))
        return Guess(
            [*itertools.islice(tokens, most)], [*itertools.accumulate(chances, operator.mul)]
        )

    def _take(self, character: str) -> None:
        is_hit = self._length > 0 and self._text[self._next] == character
        if self._length:
            kind = _kind(self._length)
            self._hits[kind] = _MEMORY * self._hits[kind] + is_hit
            self._trials[kind] = _MEMORY * self._trials[kind] + 1
        self._text += character
        if is_hit:
            self._next, self._length = self._next + 1, self._length + 1
        else:
            self._search()

    def _search(self) -> None:
        """Finds the latest of the longest earlier matches of the text's end."""
        text, self._length = self._text, 0
        self._next = len(text) - 1
        for length in range(1, min(_LONGEST_MATCH + 1, len(text))):
            if (start := text.rfind(text[-length:], 0, self._next)) < 0:
                break
            self._next, self._length = start + length, length

    def _chance(self, length: int) -> float:
        kind = _kind(length)
        hits = self._hits[kind] + _PRIOR_WEIGHT * _PRIOR_CHANCES[kind]
        return hits / (self._trials[kind] + _PRIOR_WEIGHT)


def _kind(length: int) -> int:
    return min(length, _LONGEST_MATCH).bit_length() - 1


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)

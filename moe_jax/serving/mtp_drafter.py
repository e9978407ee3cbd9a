"""Decides how many tokens the multi-token-prediction layer guesses, by how often it was right."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array

from moe_jax.serving.draft_costs import Experts, draft_lengths, guess_cost
from moe_jax.serving.drafter import Drafter, Guess, Work
from moe_jax.serving.inputs import Shape
from moe_jax.serving.mtp_runner import MTPRunner
from moe_jax.serving.request import Request
from moe_jax.serving.scheduler import Scheduler

# That a guess is right if those before it were, by its depth. Layers are trained for the first.
_PRIOR_CHANCES = (0.85, 0.7, 0.6, 0.6)
_PRIOR_WEIGHT = 8  # As many outcomes.
_ENGINE_MEMORY = 0.99  # What is left of an outcome's weight after each later one.
_REQUEST_MEMORY = 0.97  # The same after each step, so that a request gets over a bad patch.
_PROBING_STEPS = 16  # One in so many guesses a token more than pays, to notice when that changes.


class _Record:
    """Weighted counts of guesses, by depth."""

    def __init__(self) -> None:
        self._hits = [0.0] * len(_PRIOR_CHANCES)
        self._trials = [0.0] * len(_PRIOR_CHANCES)

    def add(self, depth: int, is_hit: bool, memory: float = 1.0) -> None:
        self._hits[depth] = memory * self._hits[depth] + is_hit
        self._trials[depth] = memory * self._trials[depth] + 1

    def fade(self, memory: float) -> None:
        self._hits = [memory * hits for hits in self._hits]
        self._trials = [memory * trials for trials in self._trials]

    def rates(self, priors: Sequence[float]) -> list[float]:
        each = zip(self._hits, self._trials, priors, strict=True)
        return [(hits + _PRIOR_WEIGHT * p) / (trials + _PRIOR_WEIGHT) for hits, trials, p in each]


@dataclasses.dataclass
class _Guessed:
    """A request's latest guess, and how its earlier ones fared."""

    start: int = 0  # The position of the first token.
    tokens: list[int] = dataclasses.field(default_factory=list)
    record: _Record = dataclasses.field(default_factory=_Record)


class MTPDrafter(Drafter):
    """Guesses are made on the device right after a step, and come back with its tokens.

    A guess is checked against the tokens that follow, whether or not it was worth verifying.
    """

    is_eager = True

    def __init__(self, runner: MTPRunner):
        self._runner = runner
        self.experts = Experts.weighed(runner.model)
        self._guess_cost = guess_cost(runner.model)
        self._guessed: dict[Request, _Guessed] = {}
        self._record = _Record()  # Of all requests. It is the prior of each one's own.
        self._steps = self._depth = 0

    def guess(self, requests: Sequence[Request], most: int) -> list[Guess]:
        guesses = []
        for request in requests:
            guessed = self._guessed.get(request)
            is_current = guessed and guessed.start == len(request.tokens)
            tokens = guessed.tokens[:most] if guessed and is_current else []
            guesses.append(Guess(tokens, self._chances(request)[: len(tokens)] if tokens else []))
        return guesses

    def prepare(self, lanes: Sequence[Scheduler], work: Work, room: int) -> None:
        drawing = [[chunk for chunk in chunks if chunk.draws] for chunks in work]
        chances = [[self._chances(chunk.request) for chunk in chunks] for chunks in drawing]
        self._depth = self._best_depth(chances, room)
        self.overhead = self._depth * self._guess_cost
        for lane, chunks in zip(lanes, drawing, strict=True):
            for request, start, tokens, _ in chunks:
                lane.lend_pages(request, start + len(tokens) + self._depth - 1)

    def launch(self, shape: Shape, work: Work) -> list[Array]:
        return self._runner.guess(shape, work, self._depth)

    def receive(self, work: Work, results: Sequence[np.ndarray]) -> None:
        earlier, self._guessed = self._guessed, {}
        by_depth = [result.reshape(len(work), -1).tolist() for result in results]
        for lane, chunks in enumerate(work):
            for row, (request, *_) in enumerate(chunks):
                guessed = self._guessed[request] = earlier.get(request) or _Guessed()
                self._check(guessed, request.tokens[guessed.start :] if guessed.tokens else [])
                tokens = (drawn[lane][row] for drawn in by_depth)
                guessed.tokens = [*itertools.takewhile(lambda token: token >= 0, tokens)]
                guessed.start = len(request.tokens)

    def _check(self, guessed: _Guessed, actual: list[int]) -> None:
        guessed.record.fade(_REQUEST_MEMORY)
        for depth, is_hit in enumerate(map(operator.eq, guessed.tokens, actual)):
            guessed.record.add(depth, is_hit)
            self._record.add(depth, is_hit, _ENGINE_MEMORY)
            if not is_hit:
                break

    def _chances(self, request: Request) -> list[float]:
        rates = self._record.rates(_PRIOR_CHANCES)
        if guessed := self._guessed.get(request):
            rates = guessed.record.rates(rates)
        return [*itertools.accumulate(rates, operator.mul)]

    def _best_depth(self, chances: Sequence[Sequence[list[float]]], room: int) -> int:
        """One for all requests in all lanes, since they guess together."""
        if not any(chances):
            return 0

        def speed(depth: int) -> float:
            total, overhead = 0.0, depth * self._guess_cost
            for lane in chances:
                cut = [each[:depth] for each in lane]
                total += len(cut) * draft_lengths(cut, room - len(cut), self.experts, overhead)[1]
            return total

        self._steps += 1
        best = max(range(len(_PRIOR_CHANCES) + 1), key=speed)
        return min(best + (self._steps % _PROBING_STEPS == 0), len(_PRIOR_CHANCES))

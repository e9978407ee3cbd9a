"""Decides how much of each request's guess is worth verifying. Pure host-side logic.

It counts and never times, so all processes of a mesh decide alike. A draft changes no token: each
position's draw depends on the tokens before it and on the request's key alone.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from moe_jax.models.config import Config
from moe_jax.serving.inputs import FEWEST_TOKENS, next_power_of_two
from moe_jax.serving.ngram import Guess, NgramDrafter
from moe_jax.serving.request import Request
from moe_jax.serving.scheduler import Scheduler

# In steps of one token. They are rough figures for Granite on a CPU, and err towards fewer drafts.
_EXPERTS_COST = 0.45  # Of reading one token's experts.
_TOKEN_COST = 0.1  # Of a token's arithmetic.
_SLOT_COST = 0.03  # Of the part of it that padding has too.
_COMPILING_COST = 16  # Of the shapes that drafts need, even from JAX's persistent cache.


class Drafter(Protocol):
    def guess(self, requests: Sequence[Request], most: int) -> list[Guess]:
        """At most this many tokens for each. Before every step, it gets all that are decoding."""


DRAFTERS: dict[str, Callable[[], Drafter]] = {"ngram": NgramDrafter}


class Speculator:
    def __init__(self, name: str, config: Config):
        self._drafter = DRAFTERS[name]()
        self._share = min((moe.top_k / moe.num_experts for moe in config.moes), default=1.0)
        self._missed = 0.0  # The steps that drafts would have saved so far.

    def set_drafts(self, lanes: Sequence[Scheduler], most_outputs: int, is_warm: bool) -> None:
        """No lane's step then has more outputs than this, unless it scores a prompt.

        Without a warm-up, drafting starts only once it would have paid for its compiling.
        """
        decoding = [[r for r in lane.running if r.cached >= r.prompt_length] for lane in lanes]
        requests = [request for each in decoding for request in each]
        guesses = dict(zip(requests, self._drafter.guess(requests, most_outputs - 1), strict=True))
        for lane, own in zip(lanes, decoding, strict=True):
            for request in lane.requests:
                request.draft = []
            chances = [guesses[r].chances[: r.max_slots - len(r.tokens)] for r in own]
            lengths, speedup = draft_lengths(chances, most_outputs - len(lane), self._share)
            if not is_warm and self._missed < _COMPILING_COST:
                self._missed += 1 - 1 / speedup
                continue
            for index, length in lengths.items():
                request = own[index]
                draft = guesses[request].tokens[:length]
                allowed = request.editor.count_allowed(draft) if request.editor else length
                request.draft = draft[:allowed]


def draft_lengths(
    chances: Sequence[Sequence[float]], room: int, share: float
) -> tuple[dict[int, int], float]:
    """The lengths, by request, that promise the most tokens for their cost; and that speed-up.

    Args:
        chances: of each request's guess.
        room: the most tokens in all drafts together.
        share: of the experts, that one token uses.
    """
    if not (count := len(chances)):
        return {}, 1.0
    ranked = sorted((-chance, index) for index, each in enumerate(chances) for chance in each)
    plain_rate = count / step_cost(count, count, share)
    expected, best_rate, best = float(count), plain_rate, 0
    for drafted, (negated, _) in enumerate(ranked[: max(room, 0)], 1):
        expected, tokens = expected - negated, count + drafted
        rate = expected / step_cost(tokens, max(next_power_of_two(tokens), FEWEST_TOKENS), share)
        if rate > best_rate:
            best_rate, best = rate, drafted
    return collections.Counter(index for _, index in ranked[:best]), best_rate / plain_rate


@functools.cache
def step_cost(tokens: int, slots: int, share: float) -> float:
    """Tokens often share experts, so each costs less than the one before."""
    experts = (1 - (1 - share) ** tokens) / share
    return 1 + _EXPERTS_COST * (experts - 1) + _TOKEN_COST * (tokens - 1) + _SLOT_COST * (slots - 1)

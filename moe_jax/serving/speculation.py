"""Gives requests as much of their guesses as is worth verifying. Pure host-side logic.

A draft changes no token: each position's draw depends on the tokens before it and on the request's
key alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moe_jax.serving.draft_costs import draft_lengths
from moe_jax.serving.drafter import Drafter
from moe_jax.serving.mtp_drafter import MTPDrafter
from moe_jax.serving.ngram import NgramDrafter
from moe_jax.serving.runner import Runner
from moe_jax.serving.scheduler import Scheduler

# Of the shapes that drafts need, in steps of one token, even from JAX's persistent cache.
_COMPILING_COST = 16

# Each is made from the engine's runner.
DRAFTERS: dict[str, Callable[[Any], Drafter]] = {"ngram": NgramDrafter, "mtp": MTPDrafter}


class Speculator:
    def __init__(self, name: str, runner: Runner):
        self.drafter = DRAFTERS[name](runner)
        self._missed = 0.0  # The steps that drafts would have saved so far.

    def set_drafts(self, lanes: Sequence[Scheduler], most_outputs: int, is_warm: bool) -> None:
        """No lane's step then has more outputs than this, unless it scores a prompt.

        Without a warm-up, drafting starts only once it would have paid for its compiling.
        """
        decoding = [[r for r in lane.running if r.cached >= r.prompt_length] for lane in lanes]
        drafter, requests = self.drafter, [request for each in decoding for request in each]
        guesses = dict(zip(requests, drafter.guess(requests, most_outputs - 1), strict=True))
        for lane, own in zip(lanes, decoding, strict=True):
            for request in lane.requests:
                request.draft = []
            chances = [guesses[r].chances[: r.max_slots - len(r.tokens)] for r in own]
            room = most_outputs - len(lane)
            lengths, speedup = draft_lengths(chances, room, drafter.experts, drafter.overhead)
            if not (is_warm or drafter.is_eager) and self._missed < _COMPILING_COST:
                self._missed += 1 - 1 / speedup
                continue
            for index, length in lengths.items():
                request = own[index]
                draft = guesses[request].tokens[:length]
                allowed = request.editor.count_allowed(draft) if request.editor else length
                request.draft = draft[:allowed]

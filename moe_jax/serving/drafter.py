"""What the engine asks of whatever guesses tokens."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from moe_jax.serving.draft_costs import Experts
from moe_jax.serving.inputs import Shape
from moe_jax.serving.request import Request
from moe_jax.serving.scheduler import Chunk, Scheduler

Work = Sequence[Sequence[Chunk]]  # A step's chunks, by lane.


class Guess(NamedTuple):
    tokens: list[int]
    chances: list[float]  # That each token and all before it are right.


class Drafter(abc.ABC):
    """One that works on the host needs only `guess`.

    Attributes:
        experts: what it costs to verify its guesses.
        overhead: what its latest guesses cost, as a share of a step without drafts.
        is_eager: whether drafts start at once, even if their steps have yet to be compiled.
    """

    experts: Experts
    overhead = 0.0
    is_eager = False

    @abc.abstractmethod
    def guess(self, requests: Sequence[Request], most: int) -> list[Guess]:
        """At most this many tokens for each. Before every step, it gets all that are decoding."""

    def prepare(self, lanes: Sequence[Scheduler], work: Work, room: int) -> None:  # noqa: B027
        """Before a step, which has `room` for so many outputs, is packed. It may borrow pages."""

    def launch(self, shape: Shape, work: Work) -> list[Array]:
        """Queues its own programs behind the step."""
        return []

    def receive(self, work: Work, results: Sequence[np.ndarray]) -> None:  # noqa: B027
        """Takes the results of `launch`, once the step's chunks are committed."""

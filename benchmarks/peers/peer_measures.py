"""What is measured alike on both sides. Both environments import this, so it needs only NumPy."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Session(Protocol):
    """One sequence and its cache."""

    def feed(self, ids: list[int]) -> np.ndarray:
        """Appends tokens in one step, and returns the logits after the last, on the host."""

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""


def timed_turn(session: Session, start: int, steps: list[list[int]]) -> tuple[float, np.ndarray]:
    """Feeds `steps` after the first `start` tokens. Returns tokens per second, and the logits."""
    session.rewind(start)
    began = time.perf_counter()
    logits = [session.feed(ids) for ids in steps]
    seconds = time.perf_counter() - began
    return sum(map(len, steps)) / seconds, np.stack(logits)


@dataclasses.dataclass(frozen=True)
class Tensor:
    weights: int  # Zero for a second copy of a tied table.
    bytes: int  # With its scales.
    is_routed: bool
    is_looked_up: bool


def sizes(tensors: Sequence[Tensor], share_of_experts: float) -> dict[str, float]:
    """Bits per weight, and the bytes of weights that one decode step reads."""

    def bits(some: Sequence[Tensor]) -> float:
        return 8 * sum(t.bytes for t in some) / sum(t.weights for t in some)

    read = [
        t.bytes * (share_of_experts if t.is_routed else 1) for t in tensors if not t.is_looked_up
    ]
    return {
        "bits_per_weight": bits(tensors),
        "bits_per_expert_weight": bits([t for t in tensors if t.is_routed]),
        "bytes_per_step": round(sum(read)),
    }

"""What a request asks for, checked before any work."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_jax.nn.basic import check_sizes


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `Engine.add`. Making one raises a ValueError for any bad value."""

    max_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_at_eos: bool = True

    def __post_init__(self) -> None:
        check_sizes(max_tokens=self.max_tokens)
        if not _is_number(self.temperature) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {self.temperature!r}")
        if self.top_k is not None:
            check_sizes(top_k=self.top_k)
        if not _is_number(self.top_p) or not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p!r}")
        if self.seed is not None and (not _is_number(self.seed, numbers.Integral) or self.seed < 0):
            raise ValueError(f"seed must be an integer of at least 0, got {self.seed!r}")
        if not isinstance(self.stop, str | list | tuple) or not all(
            isinstance(string, str) and string for string in self.stop_strings
        ):
            raise ValueError(
                f"stop must be a non-empty string or a list of them, got {self.stop!r}"
            )
        if not isinstance(self.stop_at_eos, numbers.Integral | np.bool_):
            raise ValueError(f"stop_at_eos must be True or False, got {self.stop_at_eos!r}")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


def for_each_prompt(count: int, **options: Any) -> list[Options]:
    """Each value is one for all prompts, or a list with one for each."""
    lists = {name: values for name, values in options.items() if _is_list(name, values)}
    if not lists:
        return [Options(**options)] * count
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} values for {count} prompts")
    return [
        Options(**options | {name: values[index] for name, values in lists.items()})
        for index in range(count)
    ]


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_list(name: str, value: Any) -> bool:
    if name == "stop":  # A list of strings is one value.
        return isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value)
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0

"""What a request asks for, checked before any work."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_jax.nn.basic import check_sizes
from moe_jax.text import Tokenizer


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

    def stop_tokens(
        self, eos_tokens: tuple[int, ...], tokenizer: Tokenizer | None
    ) -> tuple[int, ...]:
        """Those that end the request, given the ones that the model's configs name."""
        if tokenizer is None:
            if self.stop_strings:
                raise ValueError("stop strings need a tokenizer, and the model has none")
            return eos_tokens if self.stop_at_eos else ()
        # A control token has no text in which a stop string could be found.
        spelled = [t for t in map(tokenizer.control_token, self.stop_strings) if t is not None]
        return (*spelled, *(eos_tokens + tokenizer.eos_tokens if self.stop_at_eos else ()))


def checked_ids(
    name: str, ids: Sequence[int], vocab_size: int, wanted: str = "a list of token ids"
) -> list[int]:
    tokens = np.asarray(ids)
    if tokens.shape == (0,):
        return []
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(f"{name} must be {wanted}, got {tokens.dtype}{list(tokens.shape)}")
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise ValueError(
            f"{name} has token id {unknown[0]}, outside the vocabulary of {vocab_size}"
        )
    return tokens.tolist()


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

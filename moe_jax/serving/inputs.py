"""A step's inputs: padded to one of a few shapes, and packed into one array for one transfer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_jax.serving.sampling import NUM_SETTINGS
from moe_jax.serving.scheduler import Batch

_MIN_PREFILL_TOKENS = 32


class StepInputs(NamedTuple):
    tokens: Any
    block_table: Any
    kv_lens: Any
    q_lens: Any | None
    settings: Any
    logits_at: Any | None = None


class Shape(NamedTuple):
    """Decoding has a shape for each power of two of rows, and prefill for each of tokens."""

    rows: int
    tokens: int
    is_decoding: bool
    table_width: int

    @classmethod
    def holding(cls, tokens: int, is_decoding: bool, max_batch: int, table_width: int) -> "Shape":
        if is_decoding:
            rows = min(next_power_of_two(tokens), max_batch)
            return cls(rows, rows, True, table_width)
        padded = max(next_power_of_two(tokens), _MIN_PREFILL_TOKENS)
        return cls(max_batch, padded, False, table_width)

    @classmethod
    def of(cls, batches: Sequence[Batch], max_batch: int, table_width: int) -> "Shape":
        """That of the fullest batch."""
        tokens = max(sum(count for _, count in batch) for batch in batches)
        is_decoding = all(count == 1 for batch in batches for _, count in batch)
        return cls.holding(tokens, is_decoding, max_batch, table_width)

    def pack(self, batch: Batch) -> np.ndarray:
        size = self.tokens + self.rows * (2 + NUM_SETTINGS + self.table_width)
        packed = np.zeros(size, np.int32)
        inputs, start = self.unpack(packed), 0
        for row, (request, count) in enumerate(batch):
            end = request.cached
            inputs.tokens[start : start + count] = request.tokens[end - count : end]
            inputs.block_table[row, : len(request.pages)] = memoryview(request.pages)
            inputs.kv_lens[row] = end
            if inputs.q_lens is not None:
                inputs.q_lens[row] = count
            if end == len(request.tokens):  # Inside a prompt, nothing need be drawn.
                inputs.settings[row] = request.settings
            start += count
        return packed

    def unpack(self, packed: Any) -> StepInputs:
        """Views of a NumPy array, or slices of a traced one."""
        rows = packed[self.tokens :].reshape(self.rows, -1)
        return StepInputs(
            tokens=packed[: self.tokens],
            block_table=rows[:, 2 + NUM_SETTINGS :],
            kv_lens=rows[:, 0],
            q_lens=None if self.is_decoding else rows[:, 1],
            settings=rows[:, 2 : 2 + NUM_SETTINGS],
        )


def every_shape(max_batch: int, step_tokens: int, table_width: int) -> list[Shape]:
    shapes = (
        Shape.holding(tokens, is_decoding, max_batch, table_width)
        for is_decoding, most in ((True, max_batch), (False, step_tokens))
        for tokens in range(1, most + 1)
    )
    return list(dict.fromkeys(shapes))


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()

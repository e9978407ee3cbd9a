"""A step's inputs: padded to one of a few shapes, and packed into one array for one transfer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_jax.serving.sampling import NUM_SETTINGS, sample
from moe_jax.serving.scheduler import Chunk

_FEWEST_TOKENS = 4  # So few take as long as two: the time goes to reading the weights.
_DRAW_WIDTH = 2 + NUM_SETTINGS


class StepInputs(NamedTuple):
    tokens: Any
    block_table: Any
    kv_lens: Any
    q_lens: Any | None
    draws: Any  # For each output: its token's index, the position to draw for, and the settings.
    logits_at: Any | None = None


def draw_tokens(logits: Any, inputs: StepInputs) -> Any:
    return sample(logits, inputs.draws[:, 2:], inputs.draws[:, 1])


class Shape(NamedTuple):
    """There is one for each power of two of tokens, with an output for each row or each token.

    Steps in which every sequence has one token and one output have simpler shapes of their own.
    """

    rows: int
    tokens: int
    outputs: int
    is_decoding: bool
    table_width: int

    @classmethod
    def holding(
        cls, tokens: int, outputs: int, is_decoding: bool, max_batch: int, table_width: int
    ) -> "Shape":
        tokens = next_power_of_two(tokens)
        tokens = min(tokens, max_batch) if is_decoding else max(tokens, _FEWEST_TOKENS)
        rows = min(tokens, max_batch)
        return cls(rows, tokens, rows if outputs <= rows else tokens, is_decoding, table_width)

    @classmethod
    def of(cls, lanes: Sequence[Sequence[Chunk]], max_batch: int, table_width: int) -> "Shape":
        """The smallest that holds each lane's chunks."""
        tokens = [sum(len(chunk.tokens) for chunk in lane) for lane in lanes]
        outputs = [sum(len(chunk.outputs) for chunk in lane) for lane in lanes]
        is_decoding = tokens == outputs == [*map(len, lanes)]
        return cls.holding(max(tokens), max(outputs), is_decoding, max_batch, table_width)

    def pack(self, chunks: Sequence[Chunk]) -> np.ndarray:
        size = self.tokens + self.outputs * _DRAW_WIDTH + self.rows * (2 + self.table_width)
        packed = np.zeros(size, np.int32)
        inputs, tokens, draws = self.unpack(packed), list[int](), list[int]()
        for row, (request, start, new_tokens, outputs) in enumerate(chunks):
            for position in outputs:
                draws += len(tokens) + position - start, position + 1, *request.settings
            tokens += new_tokens
            inputs.block_table[row, : len(request.pages)] = memoryview(request.pages)
            inputs.kv_lens[row] = start + len(new_tokens)
            if inputs.q_lens is not None:
                inputs.q_lens[row] = len(new_tokens)
        inputs.tokens[: len(tokens)] = tokens
        inputs.draws[:, 0] = -1  # Padding.
        inputs.draws.ravel()[: len(draws)] = draws
        return packed

    def unpack(self, packed: Any) -> StepInputs:
        """Views of a NumPy array, or slices of a traced one."""
        first_row = self.tokens + self.outputs * _DRAW_WIDTH
        draws = packed[self.tokens : first_row].reshape(self.outputs, -1)
        rows = packed[first_row:].reshape(self.rows, -1)
        q_lens, logits_at = (None, None) if self.is_decoding else (rows[:, 1], draws[:, 0])
        return StepInputs(packed[: self.tokens], rows[:, 2:], rows[:, 0], q_lens, draws, logits_at)


def every_shape(max_batch: int, step_tokens: int, table_width: int) -> list[Shape]:
    """Those of steps with at most one output for each request."""
    shapes = (
        Shape.holding(tokens, 1, is_decoding, max_batch, table_width)
        for is_decoding, most in ((True, max_batch), (False, step_tokens))
        for tokens in range(1, most + 1)
    )
    return list(dict.fromkeys(shapes))


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()

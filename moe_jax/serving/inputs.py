"""A step's inputs: padded to one of a few shapes, and packed into one array for one transfer."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_jax.serving.sampling import NUM_SETTINGS, sample
from moe_jax.serving.scheduler import Chunk

_FEWEST_TOKENS = 4  # So few take as long as two: the time goes to reading the weights.
# Arrays of the standard library fill faster than those of NumPy.
_ZERO, _NO_DRAW = array("i", [0]), array("i", [-1, 0] + [0] * NUM_SETTINGS)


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
        tokens = [sum([len(chunk.tokens) for chunk in lane]) for lane in lanes]
        outputs = [sum([len(chunk.outputs) for chunk in lane]) for lane in lanes]
        is_decoding = tokens == outputs == [*map(len, lanes)]
        return cls.holding(max(tokens), max(outputs), is_decoding, max_batch, table_width)

    def pack(self, chunks: Sequence[Chunk]) -> np.ndarray:
        tokens, draws, lens = array("i"), array("i"), array("i")
        table = _ZERO * (self.rows * self.table_width)
        for row, (request, start, new_tokens, outputs) in enumerate(chunks):
            for position in outputs:
                draws.fromlist([len(tokens) + position - start, position + 1, *request.settings])
            tokens.fromlist(new_tokens)
            lens.fromlist([start + len(new_tokens), len(new_tokens)])
            first = row * self.table_width
            table[first : first + len(request.pages)] = request.pages
        tokens += _ZERO * (self.tokens - len(tokens))
        draws += _NO_DRAW * (self.outputs - len(draws) // len(_NO_DRAW))
        lens += _ZERO * (2 * self.rows - len(lens))
        return np.frombuffer(tokens + draws + lens + table, np.int32)

    def unpack(self, packed: Any) -> StepInputs:
        """Of a NumPy array or a traced one."""
        sizes = [0, self.tokens, self.outputs * len(_NO_DRAW), 2 * self.rows]
        bounds = itertools.pairwise([*itertools.accumulate(sizes), None])
        tokens, draws, lens, table = (packed[start:end] for start, end in bounds)
        draws, table = draws.reshape(self.outputs, -1), table.reshape(self.rows, -1)
        q_lens, logits_at = (None, None) if self.is_decoding else (lens[1::2], draws[:, 0])
        return StepInputs(tokens, table, lens[::2], q_lens, draws, logits_at)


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

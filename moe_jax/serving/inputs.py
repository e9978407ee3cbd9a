"""A step's inputs: padded to one of a few shapes, and packed into one array for one transfer."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_jax.serving.sampling import NUM_SETTINGS, sample
from moe_jax.serving.scheduler import Chunk

FEWEST_TOKENS = 4  # So few take as long as two: the time goes to reading the weights.
_SCORING_TOKENS = 128  # In a step that has logits for every token.
_GREEDY = [0] * NUM_SETTINGS
# Arrays of the standard library fill faster than those of NumPy.
_ZERO, _NO_DRAW = array("i", [0]), array("i", [-1, 0, *_GREEDY])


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
    """The sizes of a step's arrays. If it `is_decoding`, each row has one token and one output."""

    rows: int
    tokens: int
    outputs: int
    is_decoding: bool
    table_width: int

    @property
    def most_draws(self) -> int:
        """Any other outputs score prompts."""
        return min(self.outputs, most_speculated(self.rows))

    def pack(self, chunks: Sequence[Chunk]) -> np.ndarray:
        tokens, draws, lens = array("i"), array("i"), array("i")
        table = _ZERO * (self.rows * self.table_width)
        for row, (request, start, new_tokens, outputs) in enumerate(chunks):
            for position in outputs:
                # The cheapest draw, where all that counts is whether the logits are finite.
                is_unused = request.editor or position + 1 < request.prompt_length
                settings = _GREEDY if is_unused else request.settings
                draws.fromlist([len(tokens) + position - start, position + 1, *settings])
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


class Shapes(NamedTuple):
    """All that an engine compiles: one for each power of two of tokens, and one to score prompts.

    Steps in which every sequence has one token and one output have simpler shapes of their own.
    """

    max_batch: int
    step_tokens: int
    is_speculating: bool
    table_width: int

    @property
    def most_outputs(self) -> int:
        """Of a step that scores no prompt."""
        most = most_speculated(self.max_batch) if self.is_speculating else self.max_batch
        return min(most, self.step_tokens)

    @property
    def scoring_tokens(self) -> int:
        """The most in a step that does."""
        return max(min(_SCORING_TOKENS, self.step_tokens), self.most_outputs)

    def holding(self, tokens: int, outputs: int, is_decoding: bool) -> Shape:
        is_scoring = outputs > self.most_outputs
        tokens = next_power_of_two(max(tokens, self.scoring_tokens) if is_scoring else tokens)
        tokens = min(tokens, self.max_batch) if is_decoding else max(tokens, FEWEST_TOKENS)
        outputs = tokens if is_scoring else min(tokens, self.most_outputs)
        return Shape(min(tokens, self.max_batch), tokens, outputs, is_decoding, self.table_width)

    def of(self, lanes: Sequence[Sequence[Chunk]]) -> Shape:
        """The smallest that holds each lane's chunks."""
        tokens = [sum([len(chunk.tokens) for chunk in lane]) for lane in lanes]
        outputs = [sum([len(chunk.outputs) for chunk in lane]) for lane in lanes]
        return self.holding(max(tokens), max(outputs), tokens == outputs == [*map(len, lanes)])

    def every(self) -> list[Shape]:
        shapes = [
            self.holding(tokens, 1, is_decoding)
            for is_decoding, most in ((True, self.max_batch), (False, self.step_tokens))
            for tokens in range(1, most + 1)
        ]
        scoring = self.holding(self.scoring_tokens, self.scoring_tokens, False)
        return list(dict.fromkeys([*shapes, scoring]))


def most_speculated(requests: int) -> int:
    """How many outputs a step may have for these requests and their drafts."""
    return max(16, 2 * requests)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()

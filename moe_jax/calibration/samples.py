"""Checks calibration texts, and packs their tokens into windows of one length."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from moe_jax.text.encoder import TextEncoder
from moe_jax.text.tokenizer import Tokenizer

MIN_TOKENS, MAX_TOKENS = 512, 65_536
PADDING = -1
_WINDOW = 512


@dataclasses.dataclass(frozen=True)
class Samples:
    """A token attends only within its segment. The last window ends in segment `PADDING`."""

    tokens: Int[np.ndarray, "windows length"]
    segments: Int[np.ndarray, "windows length"]

    @property
    def count(self) -> int:
        return int(np.sum(self.segments != PADDING))


def check_texts(texts: Sequence[str]) -> None:
    if isinstance(texts, str):
        raise ValueError(
            "calibration must be a list of texts, not one string: pass [text], or "
            "[Path(file).read_text()] for a file"
        )
    if not isinstance(texts, Sequence) or isinstance(texts, bytes):
        raise ValueError(f"calibration must be a list of texts, got {type(texts).__name__}")
    if not texts:
        raise ValueError("calibration is empty; give it texts, or pass None to go without")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"calibration[{index}] must be a string, got {type(text).__name__}")


def sample(texts: Sequence[str], encoder: TextEncoder) -> Samples:
    """The texts' first `MAX_TOKENS` tokens. They take turns, so that a long one crowds none out."""
    if encoder.tokenizer is None:
        raise ValueError("calibration needs the model's tokenizer.json or tiktoken.model")
    length = min(_WINDOW, encoder.config.max_length or _WINDOW)
    pieces, count = [], 0
    for piece in _pieces_in_turn(texts, encoder.tokenizer, length):
        pieces.append(encoder.checked_ids("calibration", piece[: MAX_TOKENS - count]))
        if (count := count + len(piece)) >= MAX_TOKENS:
            break
    if count < MIN_TOKENS:
        raise ValueError(
            f"the calibration text has {count} tokens, but at least {MIN_TOKENS} are needed, "
            "and 10,000 or more are better"
        )
    pieces.sort(key=len, reverse=True)  # So that those of full length fill a window each.
    tokens = np.concatenate(pieces, dtype=np.int32)
    segments = np.repeat(np.arange(len(pieces), dtype=np.int32), list(map(len, pieces)))
    spare = (0, -len(tokens) % length)
    tokens, segments = np.pad(tokens, spare), np.pad(segments, spare, constant_values=PADDING)
    return Samples(tokens.reshape(-1, length), segments.reshape(-1, length))


def _pieces_in_turn(texts: Sequence[str], tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    """The first `length` tokens of each text, then the next, and so on. None is encoded early."""
    unfinished: collections.deque[Iterator[int]] = collections.deque()
    fresh = (tokenizer.encode_lazily(text) for text in texts if text and not text.isspace())
    again = iter(lambda: unfinished.popleft() if unfinished else None, None)
    for tokens in itertools.chain(fresh, again):
        if piece := list(itertools.islice(tokens, length)):
            unfinished.append(tokens)
            yield piece

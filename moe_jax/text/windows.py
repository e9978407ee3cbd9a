"""Encodes long text a window at a time, so that memory is bounded and a caller can stop early.

Tokenizers take hundreds of bytes for each byte of text, and abort the process when memory runs out.
A cut disturbs the tokens on both sides of it, so windows overlap, and each takes over from the last
at a token on which they agree.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from moe_jax.text.vocabulary import Vocabulary

WINDOW = 2**16  # Characters.
_OVERLAP_TOKENS = 64
_OVERLAP_CHARACTERS = 512  # At least; longer than any added token.
_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def encode_in_windows(vocabulary: Vocabulary, text: str) -> Iterator[int]:
    # A run of one character is the slowest text to encode, and its windows repeat.
    encode = functools.lru_cache(4)(vocabulary.encode)
    start, end = 0, _window_end(text, 0, WINDOW)
    tokens, done = encode(text[:end]), 0
    while end < len(text):
        for next_start in _restarts(vocabulary, tokens, start, end):
            overlap = encode(text[next_start:end])
            agreed = shared_start(overlap[::-1], tokens[::-1])
            if agreed < len(overlap) / 2:
                continue
            next_end = _window_end(text, end, max(WINDOW, end - next_start))
            following = encode(text[next_start:next_end])
            unsettled = len(overlap) - shared_start(overlap, following)
            if unsettled <= agreed / 2:
                break
        yield from tokens[done : len(tokens) - unsettled]
        done = len(overlap) - min(unsettled, len(tokens) - done)
        start, end, tokens = next_start, next_end, following
    yield from tokens[done:]


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _window_end(text: str, start: int, size: int) -> int:
    """After a word if one ends in the later half, since tokenizers start afresh there."""
    end = start + size
    if end >= len(text):
        return len(text)
    word = _LAST_WORD.match(text, start + size // 2, end)
    return word.end() if word else end


def _restarts(vocabulary: Vocabulary, tokens: list[int], start: int, end: int) -> Iterator[int]:
    """Where the next window might start. The last resort is to lengthen this one."""
    # Within a run, only a window that starts at a token's edge falls in step.
    count = _OVERLAP_TOKENS
    while (size := len(vocabulary.decode(tokens[-count:]))) < _OVERLAP_CHARACTERS:
        if count >= len(tokens):
            size = _OVERLAP_CHARACTERS
            break
        count *= 2
    # Decoding may miss the edge by a little: it drops a first space, or splits a character.
    yield from range(end - size, max(start, end - size - 32), -1)
    yield start

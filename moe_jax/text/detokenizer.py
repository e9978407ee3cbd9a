"""Tokens to text, one at a time."""

import codecs
import operator
from collections.abc import Sequence

from moe_jax.text.vocabulary import Vocabulary


class Detokenizer:
    """Leaves out control tokens and unknown ids, and holds back unfinished characters.

    The libraries' own streams raise if a later byte changes text that they have given out. Here
    bytes that form no character become U+FFFD, and their neighbours stay as they are.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = ()):
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: int | None = None  # The last token of whole characters.
        self._at_start = True
        for token in map(operator.index, reversed(prompt)):
            if self._is_shown(token):
                self._bytes(token)
                break

    def push(self, token: int) -> str:
        token = operator.index(token)
        return self._utf8.decode(self._bytes(token)) if self._is_shown(token) else ""

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _is_shown(self, token: int) -> bool:
        added = self._vocabulary.added.get(token)
        return not added.special if added else token in self._vocabulary

    def _bytes(self, token: int) -> bytes:
        decode = self._vocabulary.decode
        at_start, self._at_start = self._at_start, False
        text = decode([token])
        if "\ufffd" in text and (part := self._vocabulary.token_bytes(token)):
            return part
        if not at_start:  # A token may read differently after another: it keeps its first space.
            previous = token if self._previous is None else self._previous
            text = decode([previous, token])[len(decode([previous])) :]
        self._previous = token
        return text.encode()

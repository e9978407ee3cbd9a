"""What the rest of the package needs of a vocabulary, whichever library reads it."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the text is split. The flags are tokenizer.json's."""

    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class Vocabulary(Protocol):
    added: dict[int, AddedToken]
    before: tuple[int, ...]  # What the vocabulary's file puts around a prompt, such as a BOS.
    after: tuple[int, ...]

    def __contains__(self, token: int) -> bool: ...

    def encode(self, text: str) -> list[int]:
        """Without `before` and `after`."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Control tokens included."""

    def token_bytes(self, token: int) -> bytes | None:
        """The bytes of a token that decodes to U+FFFD; None if it really spells that character."""

    def renamed(self, names: Mapping[str, str]) -> "Vocabulary":
        """The same ids, but these added tokens match their new names and nothing else."""


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the longest of `texts`, as added tokens are matched."""
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"

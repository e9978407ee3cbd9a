"""tiktoken.model, as Kimi-K2 and Moonlight ship it.

The file only ranks byte strings. The split pattern and the numbering of special tokens are those
of the publisher's tokenizer class, which is never run.
"""

import base64
import copy
import dataclasses
import re
from collections.abc import Mapping, Sequence

from moe_jax.text.settings import DamagedFile, Settings, read_bytes
from moe_jax.text.vocabulary import AddedToken, any_of

FILE = "tiktoken.model"
_RESERVED_IDS = 256  # They follow the ranks.

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT_PATTERN = (
    r"\p{Han}+"
    rf"|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TiktokenVocabulary:
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    def __init__(self, files: Mapping[str, bytes], settings: Settings):
        import tiktoken

        ranks = _read_ranks(read_bytes(files, FILE))
        self._size = len(ranks)
        self._encoding = tiktoken.Encoding(
            FILE, pat_str=_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        self.added = _added_tokens(self._size, settings)
        self._match_as({})

    def __contains__(self, token: int) -> bool:
        return 0 <= token < self._size or token in self.added

    def encode(self, text: str) -> list[int]:
        tokens = []
        for index, piece in enumerate(self._any_added.split(text)):
            tokens += [self._ids[piece]] if index % 2 else self._encoding.encode_ordinary(piece)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        if token in self.added:
            return self.added[token].content.encode()
        return self._encoding.decode_single_token_bytes(token)

    def renamed(self, names: Mapping[str, str]) -> "TiktokenVocabulary":
        other = copy.copy(self)
        other._match_as(names)
        return other

    def _match_as(self, names: Mapping[str, str]) -> None:
        self._ids = {names.get(t.content, t.content): id_ for id_, t in self.added.items()}
        self._any_added = re.compile(f"({any_of(self._ids)})")


def _read_ranks(data: bytes) -> dict[bytes, int]:
    """tiktoken's own loader wants a path, and keeps a copy that it would go on reading."""
    try:
        words = data.decode("utf-8-sig").split()
        pairs = zip(words[::2], words[1::2], strict=True)
        ranks = {base64.b64decode(text, validate=True): int(rank) for text, rank in pairs}
    except ValueError:
        raise DamagedFile(f"{FILE} must hold a base64 token and its rank on each line") from None
    # The library would panic at either.
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise DamagedFile(f"{FILE} must use each rank from 0 to {len(ranks) - 1} once")
    if sum(len(token) == 1 for token in ranks) != 256:
        raise DamagedFile(f"{FILE} must have a token for each of the 256 bytes")
    return ranks


def _added_tokens(first: int, settings: Settings) -> dict[int, AddedToken]:
    if min(settings.numbered, default=first) != first:
        raise DamagedFile(
            f"{FILE} has {first} tokens, but the added tokens that should follow them start at "
            f"{min(settings.numbered)}"
        )
    reserved = range(first, first + _RESERVED_IDS)
    tokens = {id_: AddedToken(f"<|reserved_token_{id_}|>", special=True) for id_ in reserved}
    special = {token.content for token in [*settings.named.values(), *settings.unnamed]}
    return tokens | {
        id_: dataclasses.replace(token, special=token.special or token.content in special)
        for id_, token in settings.numbered.items()
    }

"""tokenizer.json, through the tokenizers library."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from moe_jax.text.settings import DamagedFile, Settings, parse_token, read_object
from moe_jax.text.vocabulary import AddedToken
from moe_jax.text.windows import shared_start

FILE = "tokenizer.json"
# Both are in use: a fresh install gets tokenizers 1, and transformers still requires 0.x.
_OLD_API = tokenizers.__version__.startswith("0.")

_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 on.
_INVISIBLE_BYTES = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, start=256))


class JsonVocabulary:
    def __init__(
        self, files: Mapping[str, bytes], settings: Settings, names: Mapping[str, str] | None = None
    ):
        self._files, self._settings = files, settings
        description = read_object(files, FILE)
        try:
            added = _added_tokens(description, settings)
            if names:
                added = _rename(description, added, names)
            self._build(description, added, settings.split_special_tokens and not names)
        except Exception as error:  # The library raises nothing narrower.
            raise DamagedFile(f"{FILE} is not a tokenizer: {error}") from None
        self.added = {self._tokenizer.token_to_id(token.content): token for token in added}
        frame, framed = self._tokenizer.encode("").ids, self._tokenizer.encode("a").ids
        start = shared_start(frame, framed)
        self.before, self.after = tuple(frame[:start]), tuple(frame[start:])

    def __contains__(self, token: int) -> bool:
        return 0 <= token < 2**31 and self._tokenizer.id_to_token(token) is not None

    def encode(self, text: str) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=False, **self._options).ids
        except Exception as error:  # Such as an unknown word, where no token stands for one.
            raise ValueError(f"{FILE} cannot encode the prompt: {error}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes | None:
        spelling = self._tokenizer.id_to_token(token)
        if byte := _FALLBACK_BYTE.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        latin_1 = spelling.translate(_TO_LATIN_1)
        return latin_1.encode("latin-1") if max(latin_1) <= "\xff" else None

    def renamed(self, names: Mapping[str, str]) -> "JsonVocabulary":
        return JsonVocabulary(self._files, self._settings, names)

    def _build(self, description: dict[str, Any], added: list[AddedToken], split: bool) -> None:
        # Settings left over from training would silently cut or pad prompts.
        text = json.dumps(description | {"truncation": None, "padding": None})
        tokenizer: Any = tokenizers.Tokenizer.from_str(text)
        tokenizer.add_tokens([tokenizers.AddedToken(**dataclasses.asdict(t)) for t in added])
        if _OLD_API:
            tokenizer.encode_special_tokens = split
        self._tokenizer = tokenizer if _OLD_API else tokenizer.compile()
        self._options = {} if _OLD_API else {"encode_special_tokens": split}


def _added_tokens(description: dict[str, Any], settings: Settings) -> list[AddedToken]:
    """Those of tokenizer.json, then any others in the order in which transformers adds them."""
    stored = {t["id"]: parse_token(t, "added_tokens") for t in description.get("added_tokens", [])}
    declared = settings.numbered | stored if settings.is_legacy else settings.numbered
    named = {token.content for token in settings.named.values()}
    tokens = {token.content: token for token in stored.values()}
    for _, token in sorted(declared.items()):
        special = token.special or token.content in named
        tokens[token.content] = dataclasses.replace(token, special=special)
    special_tokens = [*settings.named.values(), *settings.unnamed]
    tokens |= {token.content: token for token in special_tokens if token.content not in tokens}
    return [token for token in tokens.values() if token.content]


def _rename(
    description: dict[str, Any], added: list[AddedToken], names: Mapping[str, str]
) -> list[AddedToken]:
    """Edits the model too, since it might reach a token's old name by itself."""
    model = description["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(text, text): id_ for text, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [pair for pair in pairs if not names.keys() & {*pair, "".join(pair)}]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    description["post_processor"] = None
    for stored in description.get("added_tokens", []):
        if stored["content"] in names:
            stored.update(content=names[stored["content"]], normalized=False, single_word=False)
    return [
        dataclasses.replace(token, content=name, normalized=False, single_word=False)
        if (name := names.get(token.content))
        else token
        for token in added
    ]

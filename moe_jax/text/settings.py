"""The special tokens that the files beside a vocabulary declare, by transformers' precedence."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from moe_jax.text.vocabulary import AddedToken

CONFIG = "tokenizer_config.json"
_TOKEN_MAP = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
SETTINGS_FILES = (CONFIG, _TOKEN_MAP, _ADDED_TOKENS)
# In the order in which those that the vocabulary lacks are numbered.
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA, _OLDER_EXTRA = "extra_special_tokens", "additional_special_tokens"


class DamagedFile(ValueError):
    """Its message starts with the file's name, so that a folder can be put in front."""


@dataclasses.dataclass(frozen=True)
class Settings:
    numbered: dict[int, AddedToken]
    named: dict[str, AddedToken]  # By names such as "bos_token", which templates see.
    unnamed: list[AddedToken]
    is_legacy: bool  # `numbered` is from added_tokens.json, which tokenizer.json overrules.
    add_bos: bool
    split_special_tokens: bool


def read_settings(files: Mapping[str, bytes]) -> Settings:
    config = read_object(files, CONFIG)
    named, unnamed = _special_tokens(config, CONFIG)
    if is_legacy := "added_tokens_decoder" not in config:
        token_map = read_object(files, _TOKEN_MAP)
        if unnamed is not None:
            token_map.pop(_OLDER_EXTRA, None)
        mapped, more_unnamed = _special_tokens(token_map, _TOKEN_MAP)
        # The map overrules the config, but only for the standard names.
        standard = {name: mapped.get(name, named.get(name)) for name in _STANDARD_NAMES}
        named, unnamed = mapped | named | standard, (unnamed or []) + (more_unnamed or [])
        numbered = _legacy_tokens(files, [*filter(None, standard.values()), *unnamed])
    else:
        numbered = _numbered_tokens(config["added_tokens_decoder"])
    return Settings(
        numbered,
        {name: token for name in [*_STANDARD_NAMES, *named] if (token := named.get(name))},
        unnamed or [],
        is_legacy,
        add_bos=bool(config.get("add_bos_token")),
        split_special_tokens=bool(config.get("split_special_tokens")),
    )


def read_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The JSON object in a file; empty if there is no such file."""
    try:
        value = json.loads(read_bytes(files, name)) if name in files else {}
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedFile(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DamagedFile(f"{name} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_bytes(files: Mapping[str, bytes], name: str) -> bytes:
    if files[name].startswith(b"version https://git-lfs"):
        raise DamagedFile(f"{name} is a Git LFS pointer; run `git lfs pull` to fetch the file")
    return files[name]


def parse_token(value: Any, where: str, *, special: bool = False) -> AddedToken:
    """A token is stored as a string, or as an object with its flags."""
    stored = value if isinstance(value, dict) else {"content": value}
    if not isinstance(stored.get("content"), str):
        raise DamagedFile(f"{where} must be a token, got {value!r:.60}")
    special = special or bool(stored.get("special"))
    flags = {flag: bool(stored.get(flag)) for flag in ("single_word", "lstrip", "rstrip")}
    normalized = bool(stored.get("normalized", not special))
    return AddedToken(stored["content"], special, normalized, **flags)


def _special_tokens(
    values: dict[str, Any], file: str
) -> tuple[dict[str, AddedToken | None], list[AddedToken] | None]:
    """The tokens with names, and the list of those without if the file has one."""

    def parse(key: str, value: Any) -> AddedToken:
        return parse_token(value, f"{file}: {key}", special=True)

    named = {
        key: value
        for key, value in values.items()
        if key in _STANDARD_NAMES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    extra = values.get(_EXTRA) or values.get(_OLDER_EXTRA, values.get(_EXTRA))
    if isinstance(extra, dict):
        named, extra = named | extra, values.get(_OLDER_EXTRA)
    if not isinstance(extra, list | None):
        raise DamagedFile(f"{file}: the extra special tokens must be a list, got {extra!r:.60}")
    return (
        {key: None if value is None else parse(key, value) for key, value in named.items()},
        None if extra is None else [parse(_EXTRA, value) for value in extra],
    )


def _numbered_tokens(stored: Any) -> dict[int, AddedToken]:
    where = f"{CONFIG}: added_tokens_decoder"
    if not isinstance(stored, dict) or not all(map(str.isdecimal, stored)):
        raise DamagedFile(f"{where} must map ids to tokens, got {stored!r:.60}")
    return {int(key): parse_token(value, f"{where}[{key}]") for key, value in stored.items()}


def _legacy_tokens(files: Mapping[str, bytes], special: list[AddedToken]) -> dict[int, AddedToken]:
    """Each is special if any file says so. transformers overlooks some ways of saying it."""
    ids, contents = read_object(files, _ADDED_TOKENS), {token.content for token in special}
    if not all(isinstance(number, int) for number in ids.values()):
        raise DamagedFile(f"{_ADDED_TOKENS} must map tokens to ids")
    return {ids[text]: parse_token(text, _ADDED_TOKENS, special=text in contents) for text in ids}

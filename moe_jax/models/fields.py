"""Reads a checkpoint's JSON files, with errors that name the file, the key and the cause."""

import json
import math
from pathlib import Path
from typing import Any

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def is_present(path: Path) -> bool:
    """Whether a checkpoint has this file. Something that only stands in for it is refused."""
    if path.is_symlink() and not path.exists():
        raise ValueError(
            f"{path} is a link to {path.readlink()}, which does not exist; copy a folder "
            "out of the Hugging Face cache with `cp -rL`, which follows its links"
        )
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return True


def read_json(path: Path) -> dict[str, Any]:
    """The object that a checkpoint's JSON file holds."""
    if not is_present(path):
        raise ValueError(f"{path} is missing")
    try:
        value = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not valid {error.encoding}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


class Fields:
    """Typed access to a JSON object. A null counts as a missing key; no default means required."""

    def __init__(self, values: dict[str, Any], where: str):
        self.values = values
        self.where = where

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            lack = f": {key} must not be null" if key in self.values else f" has no {key}"
            raise ValueError(f"{self.where}{lack}")
        return default if value is None else value

    def with_values(self, **values: Any) -> "Fields":
        return Fields(self.values | values, self.where)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, wanted: str) -> ValueError:
        value = json.dumps(self.values.get(key), ensure_ascii=False)[:200]
        return ValueError(f"{self.where}: {key} must be {wanted}, got {value}")

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = 2**31) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high or value % 1:
            raise self.refuse(key, f"an integer from {low} to {high}")
        return int(value)

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.has(key) else None

    def number(self, key: str, default: float | None = None, *, zero_ok: bool = False) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or zero_ok):
            raise self.refuse(key, "a positive number")
        return float(value)

    def choice(self, key: str, options: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in options:
            *others, last = map(json.dumps, options)
            raise self.refuse(key, f"{', '.join(others)} or {last}" if others else last)
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self.choice(key, (True, False), default))

    def section(self, key: str) -> "Fields":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.refuse(key, "an object")
        return Fields(values, f"{self.where}: {key}")

    def integers(self, key: str) -> tuple[int, ...]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) not in (int, float) or token % 1 for token in ids):
            raise self.refuse(key, "an integer or a list of them")
        return tuple(map(int, ids))


def read_fields(path: Path) -> Fields:
    return Fields(read_json(path), str(path))

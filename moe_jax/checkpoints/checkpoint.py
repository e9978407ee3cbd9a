"""A folder of safetensors files, read a tensor at a time."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from moe_jax.models.fields import is_present, read_fields
from moe_jax.native import host_memory

_DTYPES = {
    "BF16": jnp.bfloat16,
    "F16": jnp.float16,
    "F32": jnp.float32,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I8": jnp.int8,
    "I32": jnp.int32,
}
DTYPES = {name: np.dtype(dtype) for name, dtype in _DTYPES.items()}
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Checkpoint:
    """Hugging Face safetensors, in one file or sharded.

    A shard is needed only once one of its tensors is. Threads may read at the same time.

    Args:
        fetch: brings the named files into the folder, if they are to be had.
        prefixes: what to call the tensors whose names start with these.
    """

    def __init__(
        self,
        folder: Path,
        fetch: Callable[[Iterable[str]], None] | None = None,
        prefixes: Mapping[str, str] | None = None,
    ):
        self.folder, self._fetch = folder, fetch or (lambda _: None)
        self._prefixes = prefixes or {}
        self._stored_names: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}
        self._opened: set[str] = set()
        self._shard_of: dict[str, str] = {}
        self._fetch([SINGLE, INDEX])
        if is_present(folder / SINGLE):
            self._entries = self._renamed(_entries(folder / SINGLE))
        elif is_present(folder / INDEX):
            self._shard_of = self._renamed(_read_index(folder / INDEX))
        else:
            raise ValueError(f"{folder} has neither {SINGLE} nor {INDEX}")

    def open(self, names: Iterable[str]) -> None:
        """Fetches, all at once, and checks the shards that hold these tensors."""
        shards = {self._shard_of[name]: name for name in names if name in self._shard_of}
        closed = sorted(shards.keys() - self._opened)
        self._fetch(closed)
        for shard in closed:
            if not is_present(path := self.folder / shard):
                raise ValueError(f"{path}, which holds tensor {shards[shard]}, is missing")
            self._entries |= self._renamed(_entries(path))
            self._opened.add(shard)

    def names(self) -> set[str]:
        return self._entries.keys() | self._shard_of.keys()

    def __contains__(self, name: object) -> bool:
        return name in self._entries or name in self._shard_of

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            self.open([name])
        if name not in self._entries:
            raise ValueError(f"tensor {name} is missing from {self.folder}")
        return self._entries[name]

    def read(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> np.ndarray:
        """The tensor in this shape, or only these rows, counted over all axes but the last."""
        entry = self[name]
        shape, skipped = extent(shape, rows)
        values = host_memory.empty(shape, DTYPES[entry.dtype])
        # Mapped pages would stay resident, and count against the process, until the end.
        with open(entry.path, "rb") as file:
            file.seek(entry.offset + skipped * values.itemsize)
            count = file.readinto(values.reshape(-1).view(np.uint8).data)
        if count < values.nbytes:
            raise ValueError(f"tensor {name} in {entry.path} cannot be read: the file ends early")
        return values

    def _renamed(self, tensors: dict[str, Any]) -> dict[str, Any]:
        known = {}
        for stored, value in tensors.items():
            name = renamed(stored, self._prefixes)
            if (other := self._stored_names.setdefault(name, stored)) != stored:
                raise ValueError(f"tensors {other} and {stored} in {self.folder} mean the same")
            known[name] = value
        return known


def renamed(name: str, prefixes: Mapping[str, str]) -> str:
    """With the first of `prefixes` that it starts with replaced."""
    prefix = next(filter(name.startswith, prefixes), "")
    return prefixes.get(prefix, "") + name.removeprefix(prefix)


def extent(shape: tuple[int, ...], rows: range | None) -> tuple[tuple[int, ...], int]:
    """The shape of what is read, and how many values come before it."""
    return (shape, 0) if rows is None else ((len(rows), shape[-1]), rows.start * shape[-1])


def _entries(path: Path) -> dict[str, Entry]:
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            names = file.keys()
    except safetensors.SafetensorError as error:
        cause = _truncated_tensor(path) or error
        raise ValueError(f"{path} is truncated or damaged: {cause}") from None
    header, data_start = _header(path)

    def entry(tensor: dict[str, Any]) -> Entry:
        offset = data_start + tensor["data_offsets"][0]
        return Entry(path, tensor["dtype"], tuple(tensor["shape"]), offset)

    return {name: entry(header[name]) for name in names}


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The file's description of its tensors, and where their data starts."""
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
        return dict(json.loads(header)), file.tell()


def _truncated_tensor(path: Path) -> str | None:
    """Names the tensor in which a file ends early, which safetensors' own error does not."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        entries, data_start = _header(path)
        present = path.stat().st_size - data_start
        for name, entry in entries.items():
            start, end = (0, 0) if name == "__metadata__" else entry["data_offsets"]
            if start <= present < end:
                return f"tensor {name} is truncated to {present - start} of {end - start} bytes"
    return None


def _read_index(index: Path) -> dict[str, str]:
    shard_of = read_fields(index).section("weight_map").values
    for tensor, name in shard_of.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{index} puts {tensor} in {name!r}, which is not a plain file name")
    return shard_of

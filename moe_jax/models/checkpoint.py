"""Sources of tensors: a folder of safetensors files, or random numbers in its place."""

import contextlib
import functools
import json
import math
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from moe_jax.models.config import Fields, read_json

_DTYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class Checkpoint:
    """Hugging Face safetensors, in one file or sharded, read a tensor at a time."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._header = functools.cache(_header)
        self._files: dict[str, tuple[Path, Any]] = {}
        for path in _weight_files(folder):
            try:
                # Mapped pages would stay resident, and count against the process, until the end.
                file = safetensors.safe_open(path, "numpy", backend="pread")
            except safetensors.SafetensorError as error:
                cause = _truncated_tensor(path) or error
                raise ValueError(f"{path} is truncated or damaged: {cause}") from None
            self._files.update(dict.fromkeys(file.keys(), (path, file)))

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        """Requires a float tensor of this shape, without reading it. Returns its dtype."""
        if name not in self:
            raise ValueError(f"tensor {name} is missing from {self.folder}")
        path, file = self._files[name]
        header = file.get_slice(name)
        if header.get_dtype() not in _DTYPES:
            raise ValueError(
                f"tensor {name} in {path} has dtype {header.get_dtype()}; "
                f"only {', '.join(_DTYPES)} checkpoints can be read"
            )
        if tuple(header.get_shape()) != shape:
            raise ValueError(
                f"tensor {name} in {path} has shape {header.get_shape()}, "
                f"but config.json implies {list(shape)}"
            )
        return np.dtype(_DTYPES[header.get_dtype()])

    def read(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> np.ndarray:
        """The tensor, or only these rows, counted over all its axes but the last."""
        dtype, path = self.check(name, shape), self._files[name][0]
        entries, data_start = self._header(path)
        shape, skipped = _extent(shape, rows)
        offset = data_start + entries[name]["data_offsets"][0] + skipped * dtype.itemsize
        values = np.fromfile(path, dtype, math.prod(shape), offset=offset)
        if values.size < math.prod(shape):
            raise ValueError(f"tensor {name} in {path} cannot be read: the file ends early")
        return values.reshape(shape)


def _extent(shape: tuple[int, ...], rows: range | None) -> tuple[tuple[int, ...], int]:
    """The shape of what is read, and how many values come before it."""
    return (shape, 0) if rows is None else ((len(rows), shape[-1]), rows.start * shape[-1])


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


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise ValueError(f"{folder} has neither {single.name} nor {index.name}")
    shards = {}
    for tensor, name in Fields(read_json(index), str(index)).section("weight_map").values.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{index} puts {tensor} in {name!r}, which is not a plain file name")
        shards[folder / name] = tensor
    for path, tensor in shards.items():
        if not path.is_file():
            raise ValueError(f"{path}, which holds tensor {tensor}, is missing")
    return list(shards)


class RandomTensors:
    """Stands in for a checkpoint. A tensor depends only on its name and shape."""

    # Drawing billions of values takes minutes, so tensors repeat a pool of prime length.
    _POOL_SIZE = 1_000_003

    def __init__(self) -> None:
        pool = np.random.default_rng(0).standard_normal(self._POOL_SIZE, np.float32)
        self._pool = (0.02 * pool).astype(jnp.bfloat16)

    def __contains__(self, name: object) -> bool:
        return False

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        return self._pool.dtype

    def read(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> np.ndarray:
        if name.endswith("norm.weight"):
            return np.ones(shape, self._pool.dtype)
        shape, skipped = _extent(shape, rows)
        values = np.roll(self._pool, zlib.crc32(name.encode()) - skipped)
        return np.resize(values[: math.prod(shape)], shape)


Source = Checkpoint | RandomTensors

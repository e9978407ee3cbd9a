"""Loads and saves adapters in either format."""

import os
from pathlib import Path
from typing import Literal

from flax import nnx

from moe_jax import nn
from moe_jax.checkpoints.adapters import peft_config, peft_reading, peft_writing


def load_adapters(model: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Replaces the model's adapters with those of a moe-jax file or a PEFT folder, in place.

    Routing biases that were saved with them replace the model's too.

    Raises:
        ValueError: if the files are damaged, do not fit, or hold something that the model cannot
            represent exactly. The model is then unchanged.
    """
    path = _expanded(path)
    if not path.exists():
        raise ValueError(f"there is no adapter file or PEFT folder at {path}")
    if path.is_dir():
        peft_reading.load(model, path)
    elif path.name in peft_config.FILES and (path.parent / peft_config.CONFIG).exists():
        peft_reading.load(model, path.parent)
    else:
        nn.load_adapters(model, path)


def save_adapters(
    model: nnx.Module,
    path: str | os.PathLike[str],
    *,
    format: Literal["moe-jax", "peft"] = "moe-jax",
) -> None:
    """Writes the adapters and the routing biases, atomically.

    Args:
        format: "moe-jax" is one file, for any module. "peft" is a folder that Hugging Face's PEFT
            opens, for a whole model; the folder's other files are left alone.

    Raises:
        ValueError: if something other than adapters that moe-jax saved is in the way.
    """
    if format not in ("moe-jax", "peft"):
        raise ValueError(f'format must be "moe-jax" or "peft", got {format!r}')
    (peft_writing.save if format == "peft" else nn.save_adapters)(model, _expanded(path))


def _expanded(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):
        raise ValueError("the adapters' path is empty")
    return Path(path).expanduser()

"""Writes a decoder as a Hugging Face checkpoint, a shard at a time."""

import dataclasses
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx
from jaxtyping import Array
from tqdm.auto import tqdm

from moe_jax.checkpoints import conversion, names
from moe_jax.checkpoints.loading import Reading
from moe_jax.checkpoints.names import Weight
from moe_jax.checkpoints.saving.config import as_json, companion_files, config_json
from moe_jax.checkpoints.saving.folder import CONFIG, INDEX, SINGLE, replacing_checkpoint
from moe_jax.checkpoints.saving.tensors import tensors
from moe_jax.models.decoder import Decoder
from moe_jax.quant import QArray

SHARD_BYTES = 2**30


def save(model: Decoder, folder: str | os.PathLike[str], *, progress: bool | None = None) -> None:
    """Writes the model, with its tokenizer, to a folder that `load` opens on any device.

    A float model opens in transformers too. A checkpoint already in the folder is replaced at one
    stroke, so it stays whole if the save is interrupted. Other files there are left alone.

    Args:
        progress: show a progress bar; by default, when standard error is a terminal.

    Raises:
        ValueError: if the model has adapters or lies on other processes' devices, or if a file
            that is no part of a checkpoint is in the way.
        OSError: if the folder cannot be written.
    """
    if not isinstance(model, Decoder) or "config.json" not in model.config.files:
        raise ValueError(f"model must be a decoder from moe_jax.load, got {type(model).__name__}")
    weights = list(names.weights(model, (), quantized=model.embedding is not None))
    _check_variables(model, weights)
    quiet = not (sys.stderr.isatty() if progress is None else progress)
    with tqdm(weights, desc="saving", unit=" weights", disable=quiet) as bar:
        _write(model, ((weight, _variable(weight).get_value()) for weight in bar), folder)


def convert(name: str | os.PathLike[str], folder: str | os.PathLike[str], **options: Any) -> int:
    """`save(load(name, **options), folder)`, a weight at a time. Returns the weights' bytes."""
    reading = Reading(name, **options)
    values = ((w, conversion.on_one_device(w, reading.source, reading.recipe)) for w in reading)
    return _write(reading.model, values, folder)


def _variable(weight: Weight) -> nnx.Variable:
    return getattr(weight.owner, weight.attribute)


def _check_variables(model: Decoder, weights: list[Weight]) -> None:
    if jax.tree.leaves(nnx.state(model, nnx.LoRAParam)):
        raise ValueError(
            "the model has adapters, which a checkpoint cannot hold; save them with "
            "moe_jax.nn.save_adapters, and the model before adding them"
        )
    saved = {id(_variable(weight)) for weight in weights}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and id(node) not in saved and path[-1] != "placement":
            raise ValueError(
                f"a checkpoint has no place for {'.'.join(map(str, path))}, which would be lost"
            )
    for leaf in jax.tree.leaves(model):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise ValueError("the model has no values to save; call save outside jit")
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            raise ValueError(
                "the model lies on devices of several processes, and only one that a single "
                "process holds can be saved; `moe-jax quantize` converts a checkpoint of any size"
            )


def _write(
    model: Decoder, weights: Iterable[tuple[Weight, Array | QArray]], folder: str | os.PathLike[str]
) -> int:
    if not os.fspath(folder):
        raise ValueError('folder is empty; the current directory is "."')
    group_sizes: dict[str, int | None] = {}
    tied = model.config.tied_head

    def with_own_names() -> Iterator[tuple[Weight, Array | QArray]]:
        """A tied head gets a tensor of its own once it is more than the embedding table."""
        nonlocal tied
        for weight, value in weights:
            is_quantized = isinstance(value, QArray)
            if weight.owner is model.head and (is_quantized or model.embedding is not None):
                tied = tied and is_quantized
                head = dataclasses.replace(weight.parts[0], name="lm_head.weight")
                weight = dataclasses.replace(weight, parts=[head])
            yield weight, value

    path = Path(folder).expanduser().resolve()
    with replacing_checkpoint(path, companion_files(model.config)) as new:
        shards = _Shards(new)
        for name, tensor in tensors(with_own_names(), model.sharding):
            if tensor.format is not None:
                group_sizes[name.removesuffix(".weight")] = tensor.format.group_size
            shards.add(tensor.stored(name))
        shards.finish()
        (new / CONFIG).write_bytes(config_json(model, group_sizes, tied=tied))
        for file in new.glob("*.safetensors"):  # The library makes them private, despite the umask.
            shutil.copymode(new / CONFIG, file)
    return shards.total_bytes


class _Shards:
    """Collects tensors, and writes a file whenever the next would not fit in it."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._waiting: dict[str, np.ndarray] = {}
        self._waiting_bytes = self.total_bytes = 0
        self._written: list[list[str]] = []

    def add(self, arrays: dict[str, np.ndarray]) -> None:
        size = sum(array.nbytes for array in arrays.values())
        if self._waiting and self._waiting_bytes + size > SHARD_BYTES:
            self._flush()
        self._waiting |= arrays
        self._waiting_bytes += size
        self.total_bytes += size

    def finish(self) -> None:
        """Names the files, now that their number is known."""
        self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for number, held in enumerate(self._written):
            name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE
            (self._folder / str(number)).rename(self._folder / name)
            weight_map |= dict.fromkeys(held, name)
        if count > 1:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            (self._folder / INDEX).write_bytes(as_json(index))

    def _flush(self) -> None:
        path = self._folder / str(len(self._written))
        try:
            safetensors.numpy.save_file(self._waiting, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write weights to {self._folder}: {error}") from None
        self._written.append(list(self._waiting))
        self._waiting, self._waiting_bytes = {}, 0

"""Writes a decoder as a Hugging Face checkpoint, a shard at a time."""

import os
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

from moe_jax.checkpoints.adapters.planning import AdaptedPlan
from moe_jax.checkpoints.checkpoint import INDEX, SINGLE
from moe_jax.checkpoints.loading import LoadPlan, planned_weights
from moe_jax.checkpoints.saving.compressed import choose_schemes, stored
from moe_jax.checkpoints.saving.config import (
    as_json,
    companion_files,
    config_json,
    transformers_obstacle,
)
from moe_jax.checkpoints.saving.earlier import earlier_files, weight_files
from moe_jax.checkpoints.saving.folder import CONFIG, replacing_checkpoint
from moe_jax.checkpoints.saving.tensors import Outline, outlines, tensors
from moe_jax.checkpoints.weights import HEAD, TABLE, StoredWeight
from moe_jax.models.decoder import Decoder
from moe_jax.quant import QArray

SHARD_BYTES = 2**30


def save(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    progress: bool | None = None,
) -> None:
    """Writes the model, with its tokenizer, to a folder that `load` opens on any device.

    transformers opens it too, or refuses it if it cannot represent the model. Saving is atomic,
    and leaves alone the folder's files that are no part of a checkpoint.

    Args:
        overwrite: replace any checkpoint in the folder. By default, only an earlier save is
            replaced, and only one with the same settings, tensors and precision.
        progress: show a progress bar; by default, when standard error is a terminal.

    Raises:
        ValueError: if the model has adapters or lies on other processes' devices, or if files that
            may not be replaced are in the way. Nothing has been written then.
        OSError: if the folder cannot be written.
    """
    if not isinstance(model, Decoder) or CONFIG not in model.config.files:
        kind = type(model).__name__
        raise ValueError(f"model must be a decoder from moe_jax.load or moe_jax.init, got {kind}")
    weights = _saved_weights(model)
    _check_variables(model, weights)

    def values() -> Iterator[Array | QArray]:
        quiet = not (sys.stderr.isatty() if progress is None else progress)
        with tqdm(weights, desc="saving", unit=" weights", disable=quiet) as bar:
            yield from (weight.variable.get_value() for weight in bar)

    _write(model, weights, values(), _resolved(folder), overwrite)


def convert(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    adapters: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> int:
    """`save(load(name, **options), folder)`, a weight at a time. Returns the weights' bytes.

    Any checkpoint in the folder needs `overwrite`: a conversion is never a later state of it.
    The adapters of the file or folder `adapters` are merged.
    """
    path = _resolved(folder)
    if not overwrite and weight_files(path):
        raise ValueError(f"{path} holds a checkpoint; give another folder, or --overwrite")
    if adapters is None:
        plan = LoadPlan(name, **options)
    else:
        plan = AdaptedPlan(name, adapters, merge=True, **options)
    values = (value for _, value in plan.values())
    return _write(plan.model, _saved_weights(plan.model), values, path, overwrite)


def _resolved(folder: str | os.PathLike[str]) -> Path:
    if not os.fspath(folder):
        raise ValueError('folder is empty; the current directory is "."')
    return Path(folder).expanduser().resolve()


def _saved_weights(model: Decoder) -> list[StoredWeight]:
    """In the order of loading, and under the publishers' names whatever the source called them."""
    return planned_weights(model, ())


def _check_variables(model: Decoder, weights: list[StoredWeight]) -> None:
    if jax.tree.leaves(nnx.state(model, nnx.LoRAParam)):
        raise ValueError(
            "the model has adapters, which a checkpoint cannot hold; merge them with "
            "moe_jax.nn.merge_adapters, or save them alone with moe_jax.save_adapters"
        )
    saved = {id(weight.variable) for weight in weights}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and id(node) not in saved and path[-1] != "exchange":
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
    model: Decoder,
    weights: list[StoredWeight],
    values: Iterable[Array | QArray],
    folder: Path,
    overwrite: bool,
) -> int:
    planned = outlines((weight, weight.variable.get_value()) for weight in weights)
    schemes, companions = choose_schemes(planned), companion_files(model.config)
    is_for_transformers = not transformers_obstacle(model.config, planned, schemes)
    # See `TIED_HEAD_KEY`.
    if needs_table := is_for_transformers and model.config.tied_head and HEAD in planned:
        planned[TABLE] = Outline(planned[HEAD].shape, model.dtype.name)
    files = companions | {CONFIG: config_json(model, planned, schemes, companions)}

    def find_earlier() -> set[str]:
        return earlier_files(folder, model.config, planned, companions, overwrite=overwrite)

    with replacing_checkpoint(folder, find_earlier) as new:
        for name, content in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_bytes(content)
        shards = _Shards(new)
        for name, tensor in tensors(zip(weights, values, strict=True), model.sharding):
            shards.add(stored(name, tensor, schemes.get(name), model.dtype))
            if needs_table and name == HEAD:
                shards.add({TABLE: tensor.dequantized(model.dtype)})
        shards.finish()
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

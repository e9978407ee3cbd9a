"""Builds a decoder from a checkpoint, quantizing and packing each tensor as it is read."""

import dataclasses
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from moe_jax.models import conversion
from moe_jax.models.checkpoint import Checkpoint, RandomTensors, Source
from moe_jax.models.config import FLOAT_DTYPES, Config, Fields, read_config, read_json
from moe_jax.models.conversion import Recipe
from moe_jax.models.decoder import Decoder
from moe_jax.models.locate import find_config, find_weights
from moe_jax.models.names import Weight, weights
from moe_jax.models.narrow_layers import NarrowMoE
from moe_jax.models.sharding import Sharding, Spread
from moe_jax.nn.basic import Frozen, check_sizes
from moe_jax.parallel import Placement
from moe_jax.quant import QArray

QUANTIZATIONS = ("int8", "int4")


def load(
    hub_id_or_folder: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    placements: Sequence[Placement] | None = None,
    num_layers: int | None = None,
    random_weights: bool = False,
    progress: bool | None = None,
) -> Decoder:
    """Loads a Hugging Face checkpoint onto the default device, or across a mesh.

    >>> model = load("tiny", random_weights=True, quantize="int8")
    >>> model(jnp.array([[1, 2, 3]])).shape
    (1, 3, 256)

    Args:
        quantize: "int8" puts the large matrices, and the activations that meet them, in groups of
            128. "int4" is the same but for the routed experts, which go in groups of 32.
        group_size: replaces those group sizes.
        dtype: of activations, the cache and unquantized weights; by default the checkpoint's.
        mesh: splits experts, heads, MLPs and vocabulary over its axis "expert", or over all its
            axes if none has that name. Every process must make the same call.
        placements: for each layer with experts, which device holds which; by default, in order.
        num_layers: keep only the first layers.
        random_weights: read only the config, which may then be a shipped name or a JSON file.
        progress: show progress bars; by default, when standard error is a terminal.

    Raises:
        ValueError: for an unsupported config, or a tensor that is missing, damaged or misshapen.
            All of that is checked before any weight is read.
    """
    if placements is not None and mesh is None:
        raise ValueError("placements mean nothing without mesh")
    reading = Reading(
        hub_id_or_folder,
        quantize=quantize,
        group_size=group_size,
        dtype=dtype,
        mesh=mesh,
        num_layers=num_layers,
        random_weights=random_weights,
        progress=progress,
    )
    model, source, recipe = reading.model, reading.source, reading.recipe
    if sharding := model.sharding:
        for layer, placement in _placed_layers(model, sharding, placements):
            layer.placement = Frozen(conversion.whole(placement, sharding), spread=Spread.WHOLE)
    for weight in reading:
        if sharding:
            value = conversion.on_mesh(weight, source, recipe, sharding)
        else:
            value = conversion.on_one_device(weight, source, recipe)
        # Waiting keeps the tensors that are read but not yet converted from piling up.
        assign(weight, jax.block_until_ready(value), sharding)
    return model


class Reading:
    """A checked checkpoint, and a decoder with shapes for weights. It iterates over the weights."""

    def __init__(
        self,
        hub_id_or_folder: str | os.PathLike[str],
        *,
        quantize: str | None = None,
        group_size: int | None = None,
        dtype: DTypeLike | None = None,
        mesh: Mesh | None = None,
        num_layers: int | None = None,
        random_weights: bool = False,
        progress: bool | None = None,
    ):
        _check_options(quantize, group_size, dtype)
        self._progress = sys.stderr.isatty() if progress is None else progress
        config_path = find_config(hub_id_or_folder, shape_only=random_weights)
        config = read_config(config_path)
        if num_layers is not None:
            config = config.first_layers(num_layers)

        folder = None
        self.source: Source
        if random_weights:
            self.source = RandomTensors()
        else:
            _refuse_quantized(config_path)
            folder = find_weights(hub_id_or_folder, progress=self._progress)
            self.source = Checkpoint(folder)
            config = _with_generation_config(config, folder / "generation_config.json")

        stored = self.source.check("model.embed_tokens.weight", (config.vocab_size, config.hidden))
        dtype = jnp.dtype(dtype if dtype is not None else config.dtype or stored)
        self.recipe = Recipe(dtype, quantize, group_size)
        self.model = _skeleton(config, self.recipe, folder, mesh)
        if mesh is not None and not mesh.local_devices:
            raise ValueError(f"process {jax.process_index()} has none of the mesh's devices")
        self._weights = list(weights(self.model, self.source, quantized=quantize is not None))
        self._sizes = [_stored_bytes(weight, self.source) for weight in self._weights]

    def __iter__(self) -> Iterator[Weight]:
        total, quiet = sum(self._sizes), not self._progress
        with tqdm(desc="loading", total=total, unit="B", unit_scale=True, disable=quiet) as bar:
            for weight, size in zip(self._weights, self._sizes, strict=True):
                yield weight
                bar.update(size)


def abstract_model(
    name: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    num_layers: int | None = None,
    device_kind: str | None = None,
    mesh: Mesh | None = None,
) -> Decoder:
    """What `load` would give on `device_kind`, with a `ShapeDtypeStruct` for every array."""
    _check_options(quantize, group_size, dtype)
    config = read_config(find_config(name, shape_only=True))
    if num_layers is not None:
        config = config.first_layers(num_layers)
    recipe = Recipe(jnp.dtype(dtype), quantize, group_size, device_kind)
    model = _skeleton(config, recipe, None, mesh)
    if sharding := model.sharding:
        for layer, placement in _placed_layers(model, sharding, None):
            shapes = conversion.abstract_from_shares(placement, sharding, Spread.WHOLE)
            layer.placement = Frozen(shapes, spread=Spread.WHOLE)
    for weight in weights(model, (), quantized=quantize is not None):
        assign(weight, conversion.abstract(weight, recipe, sharding), sharding)
    return model


def _check_options(quantize: str | None, group_size: int | None, dtype: DTypeLike | None) -> None:
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise ValueError(f"quantize must be None or one of {QUANTIZATIONS}, got {quantize!r}")
    if group_size is not None:
        check_sizes(group_size=group_size)
        if quantize is None:
            raise ValueError(f"group_size={group_size} means nothing without quantize")
    name = dtype if dtype is None or isinstance(dtype, str) else jnp.dtype(dtype).name
    if name is not None and name not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {FLOAT_DTYPES}, got {dtype!r}")


def _refuse_quantized(config_path: Path) -> None:
    fields = Fields(read_json(config_path), str(config_path))
    if fields.has("quantization_config"):
        raise fields.refuse("quantization_config", "absent (only float checkpoints can be read)")


def _with_generation_config(config: Config, path: Path) -> Config:
    if not path.is_file():
        return config
    eos_tokens = Fields(read_json(path), str(path)).token_ids("eos_token_id")
    return dataclasses.replace(config, eos_tokens=eos_tokens or config.eos_tokens)


def _skeleton(config: Config, recipe: Recipe, folder: Path | None, mesh: Mesh | None) -> Decoder:
    """The decoder with shapes for weights."""
    sharding = None if mesh is None else Sharding.of(config, mesh, recipe.dense_group)
    options: dict[str, Any] = {"dtype": recipe.dtype, "folder": folder, "sharding": sharding}
    zeros = jax.nn.initializers.zeros
    return jax.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), kernel_init=zeros, **options))


def _stored_bytes(weight: Weight, source: Source) -> int:
    """Checks the weight's tensors, and counts the bytes that it takes from them."""
    return sum(
        source.check(part.name, part.shape).itemsize * math.prod(part.view_shape)
        for part in weight.parts
    )


def _placed_layers(
    model: Decoder, sharding: Sharding, placements: Sequence[Placement] | None
) -> Iterator[tuple[NarrowMoE, Placement]]:
    layers = (block.ffn for block in model.blocks if isinstance(block.ffn, NarrowMoE))
    placements = checked_placements(placements, model.config, sharding.num_devices)
    return zip(layers, placements, strict=True)


def checked_placements(
    placements: Sequence[Placement] | None, config: Config, devices: int
) -> Sequence[Placement]:
    """One for each layer with experts; by default even."""
    layers, experts = config.is_dense.count(False), config.moe.num_experts
    if placements is None:
        return [Placement.even(experts, devices)] * layers
    if not isinstance(placements, Sequence) or len(placements) != layers:
        raise ValueError(f"placements must list one for each of {layers} layers with experts")
    for index, placement in enumerate(placements):
        if not isinstance(placement, Placement):
            kind = type(placement).__name__
            raise ValueError(f"placements[{index}] must be a Placement, got {kind}")
        if (placement.num_experts, placement.num_workers) != (experts, devices):
            raise ValueError(
                f"placements[{index}] has {placement.num_experts} experts on "
                f"{placement.num_workers} workers, but there are {experts} on {devices} devices"
            )
    return placements


def assign(weight: Weight, value: Any, sharding: Sharding | None) -> None:
    previous = getattr(weight.owner, weight.attribute)
    kind = Frozen if isinstance(value, QArray) or isinstance(previous, Frozen) else nnx.Param
    metadata: dict[str, Any] = {"spread": weight.spread} if sharding else {}
    setattr(weight.owner, weight.attribute, kind(value, **metadata))

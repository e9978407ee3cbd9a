"""Builds a decoder from a checkpoint, quantizing and packing each tensor as it is read."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from tqdm.auto import tqdm

from moe_jax import ops, quant
from moe_jax.models.checkpoint import Checkpoint, RandomTensors
from moe_jax.models.config import FLOAT_DTYPES, Config, Fields, read_config, read_json
from moe_jax.models.decoder import Decoder
from moe_jax.models.locate import find_config, find_weights
from moe_jax.models.names import Part, Role, Weight, weights
from moe_jax.nn.basic import Frozen, check_sizes
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Kind

QUANTIZATIONS = ("int8", "int4")


def load(
    hub_id_or_folder: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    dtype: DTypeLike | None = None,
    num_layers: int | None = None,
    random_weights: bool = False,
    progress: bool | None = None,
) -> Decoder:
    """Loads a Hugging Face checkpoint onto the default device.

    >>> model = load("tiny", random_weights=True, quantize="int8")
    >>> model(jnp.array([[1, 2, 3]])).shape
    (1, 3, 256)

    Args:
        quantize: "int8" puts the large matrices, and the activations that meet them, in groups of
            128. "int4" is the same but for the routed experts, which go in groups of 32.
        group_size: replaces those group sizes.
        dtype: of activations, the cache and unquantized weights; by default the checkpoint's.
        num_layers: keep only the first layers.
        random_weights: read only the config, which may then be a shipped name or a JSON file.
        progress: show progress bars; by default, when standard error is a terminal.

    Raises:
        ValueError: for an unsupported config, or a tensor that is missing, damaged or misshapen.
            All of that is checked before any weight is read.
    """
    _check_options(quantize, group_size, dtype)
    if progress is None:
        progress = sys.stderr.isatty()
    config_path = find_config(hub_id_or_folder, shape_only=random_weights)
    config = read_config(config_path)
    if num_layers is not None:
        config = config.first_layers(num_layers)

    folder = None
    source: Checkpoint | RandomTensors
    if random_weights:
        source = RandomTensors()
    else:
        _refuse_quantized(config_path)
        folder = find_weights(hub_id_or_folder, progress=progress)
        source = Checkpoint(folder)
        config = _with_generation_config(config, folder / "generation_config.json")

    stored_dtype = source.check("model.embed_tokens.weight", (config.vocab_size, config.hidden))
    dtype = jnp.dtype(dtype if dtype is not None else config.dtype or stored_dtype)
    model = _skeleton(config, dtype, folder)
    plan = list(weights(model, source, quantized=quantize is not None))
    shapes = {part.name: part.shape for weight in plan for part in weight.parts}
    total = sum(source.check(*tensor).itemsize * math.prod(tensor[1]) for tensor in shapes.items())

    recipe = _Recipe(dtype, quantize, group_size)
    with tqdm(desc="loading", total=total, unit="B", unit_scale=True, disable=not progress) as bar:

        @functools.lru_cache(maxsize=1)  # Neighbouring parts may be views of one tensor.
        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            tensor = source.read(name, shape)
            if shapes.pop(name, None):
                bar.update(tensor.nbytes)
            return tensor

        for weight in plan:
            value = _assemble(weight, lambda part: part.view(read(part.name, part.shape)), recipe)
            # Waiting keeps the tensors that are read but not yet converted from piling up.
            _assign(weight, jax.block_until_ready(value))
    return model


def abstract_model(
    name: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    num_layers: int | None = None,
    device_kind: str | None = None,
) -> Decoder:
    """What `load` would give on `device_kind`, with a `ShapeDtypeStruct` for every array."""
    _check_options(quantize, group_size, dtype)
    config = read_config(find_config(name, shape_only=True))
    if num_layers is not None:
        config = config.first_layers(num_layers)
    recipe = _Recipe(jnp.dtype(dtype), quantize, group_size, device_kind)
    model = _skeleton(config, recipe.dtype, None)

    def view_shape(part: Part) -> tuple[int, ...]:
        return part.view(np.broadcast_to(0, part.shape)).shape

    for weight in weights(model, (), quantized=quantize is not None):
        rows, *rest = view_shape(weight.parts[0])
        if weight.role is Role.EXPERTS:
            shape = (len(weight.parts), rows, *rest)
        else:
            shape = (sum(view_shape(part)[0] for part in weight.parts), *rest)
        _assign(
            weight, _convert.eval_shape(jax.ShapeDtypeStruct(shape, dtype), weight.role, recipe)
        )
    return model


@dataclasses.dataclass(frozen=True)
class _Recipe:
    dtype: np.dtype
    quantize: str | None
    group_size: int | None
    device_kind: str | None = None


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


def _skeleton(config: Config, dtype: np.dtype, folder: Path | None) -> Decoder:
    """The decoder with shapes for weights."""
    zeros = jax.nn.initializers.zeros
    return jax.eval_shape(
        lambda: Decoder(config, rngs=nnx.Rngs(0), dtype=dtype, kernel_init=zeros, folder=folder)
    )


def _assemble(
    weight: Weight, read: Callable[[Part], np.ndarray], recipe: _Recipe
) -> Array | QArray:
    if weight.role is Role.EXPERTS:
        return _join([_convert(read(part)[None], weight.role, recipe) for part in weight.parts])
    pieces = [read(part) for part in weight.parts]
    return _convert(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], weight.role, recipe)


@jax.jit
def _join(experts: list[Array | QArray]) -> Array | QArray:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *experts)


@functools.partial(jax.jit, static_argnames=("role", "recipe"))
def _convert(tensor: Array, role: Role, recipe: _Recipe) -> Array | QArray:
    """From the checkpoint's orientation and precision to the decoder's."""
    if role is Role.ROUTER:
        return tensor.astype(jnp.float32)
    if role is Role.PLAIN:
        return tensor.astype(recipe.dtype)
    if recipe.quantize is None:
        return tensor.swapaxes(-1, -2).astype(recipe.dtype)
    is_int4 = recipe.quantize == "int4" and role is Role.EXPERTS
    kind: Kind = "int4" if is_int4 else "int8"
    group = recipe.group_size or (32 if is_int4 else 128)
    # Quantizing rows as they are stored, then transposing the codes, takes half the time.
    rows = jax.lax.optimization_barrier(quant.quantize(tensor, kind, axis=-1, group_size=group))
    codes, scales = rows.codes.swapaxes(-1, -2), rows.scales.swapaxes(-1, -2)
    matrix = QArray.from_codes(codes, scales, kind, axis=-2, group_size=group)
    return ops.pack(matrix, device_kind=recipe.device_kind)


def _assign(weight: Weight, value: Array | QArray) -> None:
    frozen = isinstance(value, QArray) or isinstance(
        getattr(weight.owner, weight.attribute), Frozen
    )
    setattr(weight.owner, weight.attribute, Frozen(value) if frozen else nnx.Param(value))

"""Builds a decoder from a checkpoint or a seed, converting each tensor as it is read."""

import dataclasses
import math
import numbers
import os
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from moe_jax.calibration.samples import sample
from moe_jax.checkpoints import calibrated, conversion
from moe_jax.checkpoints.conversion import Recipe
from moe_jax.checkpoints.locate import Location, locate, shipped_configs
from moe_jax.checkpoints.opening import LocatedTensors, config_with_files
from moe_jax.checkpoints.schemes import Schemes, read_schemes
from moe_jax.checkpoints.sources import DeclaredTensors, InitialTensors, RandomTensors, Source
from moe_jax.checkpoints.weights import StoredWeight, assign, table_name, weights_of
from moe_jax.models.config import FLOAT_DTYPES, Config
from moe_jax.models.decoder import Decoder
from moe_jax.models.distributed.sharding import Partition, Sharding
from moe_jax.models.memory import require_room
from moe_jax.nn.basic import Frozen, check_sizes
from moe_jax.ops import checks
from moe_jax.parallel import Placement
from moe_jax.quant.weight_quantizer import check_quantize
from moe_jax.text.encoder import TextEncoder

_Tensors = Source | DeclaredTensors


def load(
    hub_id_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    calibration: Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    placements: Sequence[Placement] | None = None,
    remat: bool = False,
    num_layers: int | None = None,
    mtp: bool = False,
    random_weights: bool = False,
    progress: bool | None = None,
    check_memory: bool = True,
) -> Decoder:
    """Loads a Hugging Face checkpoint onto the default device, or across a mesh.

    It may hold floats, DeepSeek's FP8, compressed-tensors' int8, int4 or FP8, or what `save` wrote.

    >>> model = load("tiny", random_weights=True, quantize="int8")
    >>> model(jnp.array([[1, 2, 3]])).shape
    (1, 3, 256)

    Args:
        revision: of a hub repository: a branch, a tag or a commit. By default, "main".
        quantize: "int8" puts the large matrices, and the activations that meet them, in groups of
            32. "int4" is the same, but with 4 bits for the routed experts' weights.
            Matrices stored as integers of no more bits stay as they are. None keeps all as stored.
        group_size: replaces that size. Larger groups are faster on long prompts, and less exact.
        calibration: texts like those that the model will meet. With "int4", the experts are then
            rounded so that they err least on them (GPTQ), which takes minutes.
        dtype: of activations and the cache; by default the checkpoint's.
        param_dtype: of unquantized weights; by default `dtype`. To train them, use float32.
        mesh: splits the experts over its axis "expert", or over all its axes if none has that name.
            If it has an axis "data", a call's batch and an engine's requests are split over all
            devices. If not, heads, MLPs and vocabulary are split like the experts. Every process
            must make the same call.
        placements: for each layer with experts, which device holds which; by default, in order.
        remat: compute each layer again in the backward pass, to save memory.
        num_layers: keep only the first layers.
        mtp: also load the multi-token-prediction layer, for `Engine(speculate="mtp")`.
        random_weights: read only the config, which may then be a shipped name or a JSON file.
            The weights repeat one pool of values, for measuring speed. To train, use `init`.
        progress: show progress bars; by default, when standard error is a terminal.
        check_memory: refuse a model whose weights and smallest cache exceed the free memory.

    Raises:
        ValueError: for an unsupported config, a tensor that is missing, damaged, misshapen or
            unused, or too little memory. All of that is checked before any weight is loaded.
    """
    if placements is not None and mesh is None:
        raise ValueError("placements mean nothing without mesh")
    plan = LoadPlan(
        hub_id_or_folder,
        revision=revision,
        quantize=quantize,
        group_size=group_size,
        calibration=calibration,
        dtype=dtype,
        param_dtype=param_dtype,
        mesh=mesh,
        placements=placements,
        remat=remat,
        num_layers=num_layers,
        mtp=mtp,
        random_weights=random_weights,
        progress=progress,
        check_memory=check_memory,
    )
    return plan.fill()


def init(
    config: str | os.PathLike[str],
    *,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = "float32",
    mesh: Mesh | None = None,
    remat: bool = False,
    mtp: bool = False,
) -> Decoder:
    """A new decoder to train from scratch.

    >>> model = init("tiny", dtype="bfloat16")
    >>> model.dtype.name, model.norm.scale.dtype.name
    ('bfloat16', 'float32')

    Matrices are normal, with the config's `initializer_range` (or 0.02) as standard deviation.
    Norms start at one, and biases at zero.

    Args:
        config: a shipped name, a JSON file, a folder or a hub id. The tokenizer beside the config
            comes along, and no weight is read.
        seed: gives the same weights on any device and any mesh.
        dtype: of activations and the cache; by default the config's, or else bfloat16.
        param_dtype: of the weights. Steps below 1/256 of a weight are lost in bfloat16.
        mesh, remat: as in `load`.
        mtp: add a multi-token-prediction layer, whose loss `model.losses` gives.
    """
    if not isinstance(config, str | os.PathLike):
        raise ValueError(f"config must be a name or a path, got {type(config).__name__}")
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"seed must be an integer of at least 0, got {seed!r}")
    options: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "remat": remat}
    return LoadPlan(config, seed=int(seed), mesh=mesh, mtp=mtp, check_memory=True, **options).fill()


class LoadPlan:
    """A checked checkpoint, or with `seed` a new model. It iterates over the weights.

    Attributes:
        model: the decoder that loading gives, with a `ShapeDtypeStruct` for each weight.
    """

    def __init__(
        self,
        hub_id_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        quantize: str | None = None,
        group_size: int | None = None,
        calibration: Sequence[str] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        mesh: Mesh | None = None,
        placements: Sequence[Placement] | None = None,
        remat: bool = False,
        seed: int | None = None,
        num_layers: int | None = None,
        mtp: bool = False,
        random_weights: bool = False,
        progress: bool | None = None,
        check_memory: bool = False,
    ):
        _check_options(quantize, group_size, dtype=dtype, param_dtype=param_dtype)
        checks.one_of("remat", remat, (True, False))
        if calibration is not None:
            calibrated.check_options(calibration, quantize, random_weights, mesh is not None)
        self._progress = sys.stderr.isatty() if progress is None else progress
        is_stored = not random_weights and seed is None
        location = locate(hub_id_or_folder, revision, shape_only=not is_stored)
        location = location if seed is None else _with_folder(location)
        whole = config_with_files(location, config_only=random_weights)
        config = _kept(whole, num_layers, mtp)
        self._samples = None
        if calibration is not None:
            self._samples = sample(calibration, TextEncoder(config, os.fspath(hub_id_or_folder)))
        schemes = read_schemes(config.settings) if is_stored else Schemes()
        if isinstance(mesh, Mesh) and not mesh.local_devices:
            raise ValueError(f"process {jax.process_index()} has none of the mesh's devices")
        device_kind = mesh.local_devices[0].device_kind if isinstance(mesh, Mesh) else None

        def plan(config: Config, tensors: _Tensors) -> tuple[Decoder, Recipe, list[StoredWeight]]:
            computed = _dtype(dtype, config, tensors)
            held = computed if param_dtype is None else jnp.dtype(param_dtype)
            recipe = Recipe(held, quantize, group_size, device_kind)
            folder = None if random_weights else location.folder
            model = _skeleton(config, computed, recipe, schemes, folder, mesh)
            model.remat = bool(remat)
            _place_experts(model, placements, conversion.whole)
            planned = _assign_shapes(model, tensors, recipe)
            if calibration is not None:
                calibrated.check_experts(planned)
            if check_memory:
                require_room(model, hub_id_or_folder, is_new=seed is not None)
            return model, recipe, planned

        self.source: Source
        if random_weights:
            self.source = RandomTensors()
        elif seed is not None:
            self.source = InitialTensors(seed, config.settings.number("initializer_range", 0.02))
            dtype = (config.dtype or "bfloat16") if dtype is None else dtype
        else:
            if check_memory and location.snapshot:
                plan(config, DeclaredTensors(schemes))  # To refuse before the download.
            self.source = LocatedTensors(location, config, schemes, progress=self._progress)
            config = self.source.with_stored_head(config)
        self.model, self.recipe, self._weights = plan(config, self.source)
        if location.snapshot:
            is_whole = is_stored and config.layers == whole.layers
            location.snapshot.keep_for_offline(is_whole=is_whole)

    def __iter__(self) -> Iterator[StoredWeight]:
        if not self._progress:
            yield from self._weights
            return
        sizes = [_stored_bytes(weight, self.source) for weight in self._weights]
        with tqdm(desc="loading", total=sum(sizes), unit="B", unit_scale=True) as bar:
            for weight, size in zip(self._weights, sizes, strict=True):
                yield weight
                bar.update(size)

    def values(self) -> Iterator[tuple[StoredWeight, Any]]:
        """Reads and converts the weights, in order."""
        model, source, recipe, sharding = self.model, self.source, self.recipe, self.model.sharding
        if self._samples is not None:
            yield from calibrated.calibrated(
                model, self._weights, source, recipe, self._samples, progress=self._progress
            )
            return
        for weight in self:
            if sharding:
                value = conversion.on_mesh(weight, source, recipe, sharding)
            else:
                value = conversion.on_one_device(weight, source, recipe)
            # Waiting keeps the tensors that are read but not yet converted from piling up.
            yield weight, jax.block_until_ready(value)

    def fill(self) -> Decoder:
        """Gives `model` its weights."""
        for weight, value in list(self.values()):
            assign(weight, value, self.model.sharding)
        return self.model


def model_config(
    name: str | os.PathLike[str], *, revision: str | None = None, random_weights: bool = False
) -> Config:
    """The config that `load` would give, with the tokenizer's files. No weight is fetched.

    Only the weights can show that a head which the config ties has values of its own.
    """
    location = locate(name, revision, shape_only=random_weights)
    return config_with_files(location, config_only=random_weights)


def abstract_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    dtype: DTypeLike | None = jnp.bfloat16,
    num_layers: int | None = None,
    mtp: bool = False,
    device_kind: str | None = None,
    mesh: Mesh | None = None,
) -> Decoder:
    """What `load` would give on `device_kind`, with a `ShapeDtypeStruct` for every array.

    No weight is downloaded. Unless `name` is a folder that holds them, each matrix is taken to be
    as small as the config's `quantization_config` allows.
    """
    _check_options(quantize, group_size, dtype=dtype)
    location = locate(name, revision, shape_only=True)
    config = _kept(config_with_files(location, config_only=True), num_layers, mtp)
    schemes = read_schemes(config.settings)
    tensors: _Tensors = DeclaredTensors(schemes)
    if location.snapshot:
        location.snapshot.keep_for_offline(is_whole=False)
    elif location.folder and any(location.folder.glob("model*.safetensors")):
        tensors = LocatedTensors(location, config, schemes, progress=False)
        config = tensors.with_stored_head(config)
    recipe = Recipe(_dtype(dtype, config, tensors), quantize, group_size, device_kind)
    model = _skeleton(config, recipe.dtype, recipe, schemes, None, mesh)
    _place_experts(model, None, conversion.abstract_from_shares)
    _assign_shapes(model, tensors, recipe)
    return model


def _check_options(quantize: str | None, group_size: int | None, **dtypes: Any) -> None:
    check_quantize(quantize)
    if group_size is not None:
        check_sizes(group_size=group_size)
        if quantize is None:
            raise ValueError(f"group_size={group_size} means nothing without quantize")
    for keyword, dtype in dtypes.items():
        name = dtype if dtype is None or isinstance(dtype, str) else jnp.dtype(dtype).name
        if name is not None and name not in FLOAT_DTYPES:
            raise ValueError(f"{keyword} must be one of {FLOAT_DTYPES}, got {dtype!r}")


def _kept(whole: Config, num_layers: int | None, mtp: bool) -> Config:
    checks.one_of("mtp", mtp, (True, False))
    return (whole.with_mtp() if mtp else whole).first_layers(num_layers)


def _with_folder(location: Location) -> Location:
    """A user's bare config may have a tokenizer beside it."""
    if location.folder or location.config_path in shipped_configs().values():
        return location
    return dataclasses.replace(location, folder=location.config_path.parent.resolve())


def _dtype(asked: DTypeLike | None, config: Config, tensors: _Tensors) -> jnp.dtype:
    table = tensors.check(table_name(config, tensors), (config.vocab_size, config.hidden))
    return jnp.dtype(asked if asked is not None else config.dtype or table.dtype)


def _skeleton(
    config: Config,
    dtype: DTypeLike,
    recipe: Recipe,
    schemes: Schemes,
    folder: Path | None,
    mesh: Mesh | None,
) -> Decoder:
    """The decoder with shapes for float weights. Only one block of each kind is traced."""
    alignment = math.lcm(recipe.group, schemes.alignment)
    sharding = None if mesh is None else Sharding.of(mesh, alignment)
    kinds = tuple(dict.fromkeys(config.layers))
    short, zeros = dataclasses.replace(config, layers=kinds), jax.nn.initializers.zeros
    options: dict[str, Any] = {"dtype": dtype, "param_dtype": recipe.dtype}
    options |= {"folder": folder, "sharding": sharding}
    model = jax.eval_shape(lambda: Decoder(short, rngs=nnx.Rngs(0), kernel_init=zeros, **options))
    blocks = [model.blocks[kinds.index(kind)] for kind in config.layers]
    model.config = config
    model.blocks = nnx.List(jax.tree.map(lambda leaf: leaf, blocks))
    return model


def planned_weights(model: Decoder, stored: Container[str]) -> list[StoredWeight]:
    """`weights_of`, as they lie on the model's mesh."""
    weights = list(weights_of(model, stored))
    if model.sharding and model.sharding.splits_batch:  # Only the experts are dealt out.
        for weight in weights:
            weight.parts[:] = (dataclasses.replace(part, split=None) for part in weight.parts)
    return weights


def _assign_shapes(model: Decoder, tensors: _Tensors, recipe: Recipe) -> list[StoredWeight]:
    """Checks every tensor, and gives the skeleton the shapes and formats that loading will."""
    planned = planned_weights(model, tensors)
    if isinstance(tensors, LocatedTensors):
        tensors.open(planned, model.config)
    planned = [_checked(weight, tensors) for weight in planned]
    for weight in planned:
        assign(weight, conversion.abstract(weight, recipe, model.sharding), model.sharding)
    return planned


def _checked(weight: StoredWeight, tensors: _Tensors) -> StoredWeight:
    schemes = {tensors.check(part.name, part.shape).scheme for part in weight.parts}
    formats = {scheme.format if scheme else None for scheme in schemes}
    if len(formats) > 1:  # They may differ only in their scales' dtype.
        formats = {f and dataclasses.replace(f, scale_dtype="float32") for f in formats}
    stored, *others = formats
    return dataclasses.replace(
        weight, stored=stored if weight.role.is_product and not others else None
    )


def _stored_bytes(weight: StoredWeight, source: Source) -> int:
    bits = (source.check(p.name, p.shape).bits * math.prod(p.view_shape) for p in weight.parts)
    return sum(bits) // 8


def _place_experts(
    model: Decoder, placements: Sequence[Placement] | None, copy_to_devices: Callable[..., Any]
) -> None:
    if sharding := model.sharding:
        placements = checked_placements(placements, model.config, sharding.num_devices)
        for layer, placement in zip(model.moe_layers, placements, strict=True):
            exchange = copy_to_devices(sharding.exchange(placement), sharding)
            layer.exchange = nnx.data(Frozen(exchange, partition=Partition.WHOLE))


def checked_placements(
    placements: Sequence[Placement] | None, config: Config, devices: int
) -> Sequence[Placement]:
    """One for each layer with experts; by default even."""
    counts = [moe.num_experts for moe in config.moes]
    if placements is None:
        return [Placement.even(experts, devices) for experts in counts]
    if not isinstance(placements, Sequence) or len(placements) != len(counts):
        raise ValueError(f"placements must list one for each of {len(counts)} layers with experts")
    for index, (placement, experts) in enumerate(zip(placements, counts, strict=True)):
        checks.instance(f"placements[{index}]", placement, Placement)
        if (placement.num_experts, placement.num_workers) != (experts, devices):
            raise ValueError(
                f"placements[{index}] has {placement.num_experts} experts on "
                f"{placement.num_workers} workers, but there are {experts} on {devices} devices"
            )
    return placements

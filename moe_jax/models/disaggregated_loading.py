"""Reads a checkpoint straight onto the two sides, so that no device or host holds all of it."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from moe_jax.models import conversion, loading
from moe_jax.models.checkpoint import Checkpoint, RandomTensors, Source
from moe_jax.models.config import Config, read_config
from moe_jax.models.conversion import Recipe
from moe_jax.models.disaggregated import DisaggregatedDecoder
from moe_jax.models.locate import find_config, find_weights
from moe_jax.models.names import Role, Weight, weights
from moe_jax.nn import MoE
from moe_jax.nn.basic import activation_group
from moe_jax.parallel import Placement
from moe_jax.parallel.sides import Side, Sides


def load_disaggregated(
    hub_id_or_folder: str | os.PathLike[str],
    sides: Sides,
    placements: Sequence[Placement] | None = None,
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    dtype: DTypeLike | None = None,
    num_layers: int | None = None,
    random_weights: bool = False,
    progress: bool | None = None,
) -> DisaggregatedDecoder:
    """As `load`. This process reads only the tensors that its devices hold."""
    loading._check_options(quantize, group_size, dtype)
    progress = sys.stderr.isatty() if progress is None else progress
    config_path = find_config(hub_id_or_folder, shape_only=random_weights)
    config = read_config(config_path)
    if num_layers is not None:
        config = config.first_layers(num_layers)
    placements = _checked_placements(placements, config, len(sides.ffn))

    folder = None
    source: Source
    if random_weights:
        source = RandomTensors()
    else:
        loading._refuse_quantized(config_path)
        folder = find_weights(hub_id_or_folder, progress=progress)
        source = Checkpoint(folder)
        config = loading._with_generation_config(config, folder / "generation_config.json")
    stored_dtype = source.check("model.embed_tokens.weight", (config.vocab_size, config.hidden))
    dtype = jnp.dtype(dtype if dtype is not None else config.dtype or stored_dtype)
    recipe = Recipe(dtype, quantize, group_size)
    model = loading._skeleton(config, recipe, folder, None)
    plan = list(weights(model, source, quantized=quantize is not None))
    sizes = [loading._stored_bytes(weight, source) for weight in plan]

    layers = [block.ffn for block in model.blocks if isinstance(block.ffn, MoE)]
    experts: list[dict[str, Any]] = [{} for _ in layers]
    group = None
    with tqdm(
        desc="loading", total=sum(sizes), unit="B", unit_scale=True, disable=not progress
    ) as bar:
        for weight, size in zip(plan, sizes, strict=True):
            if weight.role is Role.EXPERTS:
                layer = layers.index(weight.owner)
                dealt = _dealt(weight, source, recipe, sides.ffn, placements[layer])
                experts[layer][weight.attribute] = jax.block_until_ready(dealt)
                group = activation_group(conversion.abstract(weight, recipe, None))
                setattr(weight.owner, weight.attribute, None)
            elif sides.attention.ranks:
                copies = sides.attention.replicate(
                    _convert(weight, source, recipe, sides.attention)
                )
                loading._assign(weight, jax.block_until_ready(copies), None)
            bar.update(size)
    matrices = [(layer["gate"], layer["up"], layer["down"]) for layer in experts]
    return DisaggregatedDecoder(model, matrices, sides, placements, group)


def _checked_placements(
    placements: Sequence[Placement] | None, config: Config, workers: int
) -> Sequence[Placement]:
    layers, experts = config.is_dense.count(False), config.moe.num_experts
    if placements is None:
        return [Placement.even(experts, workers)] * layers
    if not isinstance(placements, Sequence) or len(placements) != layers:
        raise ValueError(f"placements must list one for each of {layers} layers with experts")
    for index, placement in enumerate(placements):
        if not isinstance(placement, Placement):
            raise ValueError(
                f"placements[{index}] is a {type(placement).__name__}, not a Placement"
            )
        if (placement.num_experts, placement.num_workers) != (experts, workers):
            raise ValueError(
                f"placements[{index}] has {placement.num_experts} experts on "
                f"{placement.num_workers} workers, but there are {experts} on {workers} ffn_devices"
            )
    return placements


def _dealt(weight: Weight, source: Source, recipe: Recipe, side: Side, placement: Placement) -> Any:
    def held_by(rank: int) -> Any:
        # Nothing is routed to a spare place, so it can repeat one of the device's experts.
        held = np.asarray(placement.table)[rank]
        parts = [weight.parts[expert] for expert in np.where(held < 0, max(held.max(), 0), held)]
        return _convert(dataclasses.replace(weight, parts=parts), source, recipe, side)

    return side.put(map(held_by, side.ranks))


def _convert(weight: Weight, source: Source, recipe: Recipe, side: Side) -> Any:
    """One device of the side converts for all, so that each shape is compiled once."""
    with jax.default_device(side.local_devices[0]):
        return conversion.on_one_device(weight, source, recipe)

"""Reads a checkpoint straight onto the two sides, so that no device or host holds all of it."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoints import calibrated, conversion, loading
from moe_jax.checkpoints.conversion import Recipe
from moe_jax.checkpoints.sources import Source
from moe_jax.checkpoints.weights import Role, StoredWeight, assign
from moe_jax.models.distributed.disaggregated import DisaggregatedDecoder
from moe_jax.nn.basic import Frozen, activation_group
from moe_jax.parallel import Placement
from moe_jax.parallel.exchange import Experts
from moe_jax.parallel.sides import Side, Sides
from moe_jax.parallel.workers import FFNWorkers
from moe_jax.quant import is_integer


def load_disaggregated(
    hub_id_or_folder: str | os.PathLike[str],
    sides: Sides,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> DisaggregatedDecoder:
    """As `load`. This process reads only the tensors that its devices hold."""
    if options.get("calibration") is not None:
        raise ValueError(calibrated.ONE_DEVICE)
    if options.get("mtp"):
        raise ValueError(
            "a disaggregated model cannot run a multi-token-prediction layer; load it without mtp, "
            'and draft with speculate="ngram"'
        )
    plan = loading.LoadPlan(hub_id_or_folder, mesh=None, **options)
    model, source, recipe = plan.model, plan.source, plan.recipe
    placements = loading.checked_placements(placements, model.config, len(sides.ffn))
    layers = model.moe_layers
    experts: list[dict[str, Any]] = [{} for _ in layers]
    # Tokens travel as int8 to integer experts. One form of message serves every layer.
    gates = (layer.gate.get_value() for layer in layers)
    group = min((w.group_size for w in gates if is_integer(w) and w.group_size), default=None)
    for weight in plan:
        if weight.role is Role.EXPERTS:
            layer = layers.index(weight.owner)
            held = _on_workers(weight, source, recipe, sides.ffn, placements[layer])
            experts[layer][weight.attribute] = jax.block_until_ready(held)
            setattr(weight.owner, weight.attribute, None)
        elif sides.attention.ranks:
            copies = sides.attention.replicate(_convert(weight, source, recipe, sides.attention))
            assign(weight, jax.block_until_ready(copies), None)
    for moe, placement in zip(layers, placements, strict=True):
        exchange = FFNWorkers(placement, group)
        moe.exchange = nnx.data(Frozen(sides.attention.replicate(exchange)))
    functions = [
        Experts(
            **held, activation_group=group or activation_group(held["gate"]), implementation=None
        )
        for held in experts
    ]
    return DisaggregatedDecoder(model, functions, sides)


def _on_workers(
    weight: StoredWeight, source: Source, recipe: Recipe, side: Side, placement: Placement
) -> Any:
    if not side.ranks:  # This process still compiles the experts' part of each program.
        whole, count = conversion.abstract(weight, recipe, None), placement.table.shape[1]
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), whole)

    def held_by(rank: int) -> Any:
        # Nothing is routed to a spare place, so it can repeat one of the device's experts.
        held = np.asarray(placement.table)[rank]
        parts = [weight.parts[expert] for expert in np.where(held < 0, max(held.max(), 0), held)]
        return _convert(dataclasses.replace(weight, parts=parts), source, recipe, side)

    return side.put(map(held_by, side.ranks))


def _convert(weight: StoredWeight, source: Source, recipe: Recipe, side: Side) -> Any:
    """One device of the side converts for all, so that each shape is compiled once."""
    with jax.default_device(side.local_devices[0]):
        return conversion.on_one_device(weight, source, recipe)

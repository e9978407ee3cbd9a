"""Converts a checkpoint a layer at a time, and calibrates each layer's experts on the way.

A layer is calibrated on what the quantized layers before it give. Then it is let go, so a caller
that saves the weights as they come never holds more than one layer.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array
from tqdm.auto import tqdm

from moe_jax.calibration.experts import ExpertInputs, round_expert
from moe_jax.calibration.samples import Samples, check_texts
from moe_jax.calibration.stream import ResidualStream
from moe_jax.checkpoints import conversion
from moe_jax.checkpoints.conversion import Recipe
from moe_jax.checkpoints.sources import Source
from moe_jax.checkpoints.weights import Role, StoredWeight, assign
from moe_jax.models.decoder import Decoder
from moe_jax.native import host_memory
from moe_jax.quant import QArray, to_layout

ONE_DEVICE = (
    "calibration runs on one device; save the model with `moe-jax quantize --calibration FILE`, "
    "which holds one layer at a time, and load that folder across the devices"
)


def check_options(
    texts: Sequence[str], quantize: str | None, random_weights: bool, is_split: bool
) -> None:
    check_texts(texts)
    if quantize != "int4":
        raise ValueError(f'calibration needs quantize="int4", got {quantize!r}')
    if random_weights:
        raise ValueError("calibration needs a checkpoint's weights, not random ones")
    if is_split:
        raise ValueError(ONE_DEVICE)


def check_experts(weights: Sequence[StoredWeight]) -> None:
    if not (experts := _experts_among(weights)):
        raise ValueError("calibration is for routed experts, and the model's layers have none")
    for weight in experts:
        if weight.stored and weight.stored.kind == "int4":
            raise ValueError(
                f"{weight.parts[0].name} is stored in int4 already, and calibration cannot undo "
                "its rounding; start from a float, FP8 or int8 checkpoint"
            )


def calibrated(
    model: Decoder,
    weights: Sequence[StoredWeight],
    source: Source,
    recipe: Recipe,
    samples: Samples,
    *,
    progress: bool,
) -> Iterator[tuple[StoredWeight, Array | QArray]]:
    """Each weight with its value, in order. `model` has shapes for weights, and keeps them."""

    def convert(weights: Sequence[StoredWeight]) -> None:
        for weight in weights:
            # Experts come last, and `jit` takes a block with None for them, but not with shapes.
            is_later = weight.role is Role.EXPERTS
            value = None if is_later else conversion.on_one_device(weight, source, recipe)
            assign(weight, jax.block_until_ready(value), None)

    stages: list[Any] = [*model.blocks, *filter(None, [model.mtp])]
    ends, *layers = _by_stage(stages, weights)
    total = sum(moe.num_experts for moe in model.config.moes)
    title = f"calibrating on {samples.count:,} tokens"
    with tqdm(desc=title, total=total, unit=" experts", disable=not progress) as bar:
        shapes = [weight.variable for weight in ends]
        convert(ends)
        stream = ResidualStream(model, samples)
        yield from _handed_over(ends, shapes)
        for index, (stage, own) in enumerate(zip(stages, layers, strict=True)):
            shapes, experts = [weight.variable for weight in own], _experts_among(own)
            stacks = [weight.variable.get_value() for weight in experts]
            convert(own)
            if is_mtp := index == len(model.blocks):
                stream.enter(stage)
            stream.attend(block := stage.block if is_mtp else stage)
            if experts:
                _assign_experts(experts, stacks, source, stream.expert_inputs(block), bar.update)
            stream.feed_forward(block)
            if not stream.is_finite():
                raise ValueError(
                    f"layer {index} gives NaN or Inf for the calibration text: a weight is not "
                    "finite, or a value overflowed"
                )
            yield from _handed_over(own, shapes)


def _assign_experts(
    projections: Sequence[StoredWeight],
    shapes: Sequence[QArray],
    source: Source,
    inputs: ExpertInputs,
    on_expert: Callable[[], Any],
) -> None:
    """Rounds gate, up and down an expert at a time, straight into their places in the stacks."""
    stacks = jax.tree.map(lambda leaf: host_memory.empty(leaf.shape, leaf.dtype), list(shapes))
    for expert, parts in enumerate(zip(*(weight.parts for weight in projections), strict=True)):
        floats = (part.read(source) for part in parts)
        matrices = round_expert(inputs, expert, *floats, format=shapes[0].format)
        packed = [to_layout(q, stack.layout) for q, stack in zip(matrices, stacks, strict=True)]
        for stack, leaf in zip(jax.tree.leaves(stacks), jax.tree.leaves(packed), strict=True):
            stack[expert] = np.asarray(leaf)
        on_expert()
    for weight, stack in zip(projections, stacks, strict=True):
        assign(weight, jax.device_put(stack), None)


def _handed_over(
    weights: Sequence[StoredWeight], shapes: Sequence[nnx.Variable]
) -> Iterator[tuple[StoredWeight, Array | QArray]]:
    """Takes each value out of the model, and puts its shape back."""
    for weight, shape in zip(weights, shapes, strict=True):
        value = weight.variable.get_value()
        setattr(weight.owner, weight.attribute, shape)
        yield weight, value


def _by_stage(stages: Sequence[Any], weights: Sequence[StoredWeight]) -> list[list[StoredWeight]]:
    """Those outside the stages, which come first, and then each stage's."""
    layer_of = {
        id(module): index
        for index, stage in enumerate(stages)
        for _, module in nnx.iter_modules(stage)
    }
    return [[*own] for _, own in itertools.groupby(weights, lambda w: layer_of.get(id(w.owner)))]


def _experts_among(weights: Sequence[StoredWeight]) -> list[StoredWeight]:
    return [weight for weight in weights if weight.role is Role.EXPERTS]

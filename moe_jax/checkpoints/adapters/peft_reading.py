"""Gives a decoder the adapters of a PEFT folder.

PEFT has a change for each of transformers' tensors. They are cut and joined as the tensors are.
"""

import collections
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
from flax import nnx

from moe_jax.checkpoints.adapters.factors import Factors, side_by_side, stacked
from moe_jax.checkpoints.adapters.peft_config import CONFIG, PICKLE, PREFIX, WEIGHTS, LoraConfig
from moe_jax.checkpoints.adapters.peft_names import checked_decoder, names_of
from moe_jax.checkpoints.checkpoint import renamed
from moe_jax.checkpoints.sources import FLOATS
from moe_jax.checkpoints.weights import Part, Role, StoredWeight
from moe_jax.models.fields import is_present
from moe_jax.nn.adapters import replace_adapters

# Several parameters of one module are wrapped one inside the other.
_FACTOR = re.compile(r"(?P<wrapper>(?P<module>.+?)(\.base_layer)*)\.lora_[AB]\.weight")
_NAMES_SHOWN = 6


class _Pair(NamedTuple):
    """PEFT's two matrices for one tensor of the base model."""

    wrapper: str
    tensor: str  # As transformers calls it, with any prefix.
    part: Part
    a: np.ndarray
    b: np.ndarray

    @property
    def sides(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


def load(module: nnx.Module, folder: Path) -> None:
    model = checked_decoder(module)
    if not is_present(folder / CONFIG):
        raise ValueError(f"{folder} is not a PEFT folder: it has no {CONFIG}")
    config, tensors, family = LoraConfig(folder), _read(folder), model.config.family
    spellings = [names_of(model, m, e) for m in family.names.module for e in family.names.experts]
    matrices = {(s.name, w.parts[0].name): w for names in spellings for s, w in names.matrices}
    bias_named = {name: bias for names in spellings for name, bias in names.biases.items()}
    misfit = f"{folder} does not fit this model"
    settings = model.config.settings
    if not model.mtp and settings.size("num_nextn_predict_layers", 0, low=0):
        left_out = f"model.layers.{settings.size('num_hidden_layers')}."
        tensors = {name: value for name, value in tensors.items() if left_out not in name}

    biases = []
    for name in list(tensors):
        if (bias := bias_named.get(renamed(name, family.prefixes))) is not None:
            if (values := tensors.pop(name)).shape != bias.shape:
                raise ValueError(f"{misfit}: {name} is {values.shape}, not {bias.shape}")
            biases.append((bias, values))
    pairs = _take_pairs(tensors, matrices.values(), family.prefixes, misfit)
    if tensors:
        raise ValueError(
            f"{misfit}, which has no place for {_summary(tensors)}. If it is the right base model, "
            "merge these adapters with PEFT's merge_and_unload(), and load the result"
        )
    if not pairs:
        raise ValueError(f"{folder / WEIGHTS} holds no adapters")

    changes, adapters = _changes(pairs, config, misfit), {}
    for (site_name, _), weight in matrices.items():
        if change := _change_of(weight, changes):
            if site_name in adapters:
                raise ValueError(f"{folder} adapts {weight.parts[0].name} under two names")
            adapters[site_name] = change.as_adapter()
    replace_adapters(model, adapters, biases)


def _read(folder: Path) -> dict[str, np.ndarray]:
    if not is_present(path := folder / WEIGHTS):
        advice = f". {PICKLE} is a pickle, which is never opened; save it again as safetensors"
        raise ValueError(f"{path} is missing{advice if (folder / PICKLE).exists() else ''}")
    tensors = {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                if (dtype := file.get_slice(name).get_dtype()) not in FLOATS:
                    raise ValueError(f"tensor {name} in {path} is {dtype}, not one of {FLOATS}")
                if (short := name.removeprefix(PREFIX)) in tensors:
                    raise ValueError(f"{path} has {short} twice")
                tensors[short] = file.get_tensor(name).astype(np.float32, copy=False)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a safetensors file: {error}") from None
    return tensors


def _take_pairs(
    tensors: dict[str, np.ndarray],
    weights: Iterable[StoredWeight],
    prefixes: Mapping[str, str],
    misfit: str,
) -> list[_Pair]:
    """Removes from `tensors` those that belong to these weights."""
    by_module: dict[str, dict[str, Part]] = collections.defaultdict(dict)
    for part in (part for weight in weights for part in weight.parts):
        module, _, leaf = part.name.rpartition(".")
        by_module[module][leaf] = part
    pairs = []
    wrappers = {m["wrapper"]: m["module"] for m in map(_FACTOR.fullmatch, tensors) if m}
    for wrapper, module in wrappers.items():
        if not (parts := by_module.get(renamed(module, prefixes))):
            continue
        a, b = (tensors.pop(f"{wrapper}.lora_{x}.weight", None) for x in "AB")
        if a is None or b is None:
            raise ValueError(
                f"{misfit}: it lacks {wrapper}.lora_{'A' if a is None else 'B'}.weight"
            )
        # The name does not say which parameter is meant, but gate_up_proj and down_proj always
        # differ in their sizes.
        sides = sorted((b.shape[0], a.shape[1])) if a.ndim == b.ndim == 2 else None
        parameter = next((p for p, part in parts.items() if sorted(part.shape[-2:]) == sides), None)
        if parameter is None:
            shapes = " or ".join(str(part.shape) for part in parts.values())
            raise ValueError(f"{misfit}: {wrapper} has B {b.shape} and A {a.shape}, for {shapes}")
        pairs.append(_Pair(wrapper, f"{module}.{parameter}", parts[parameter], a, b))
    return pairs


def _changes(pairs: list[_Pair], config: LoraConfig, misfit: str) -> dict[str, Factors]:
    """By the name of the tensor that is changed."""
    stacks = [pair for pair in pairs if len(pair.part.shape) == 3]
    oblong = (p.sides != p.part.shape[1:] for p in stacks if p.sides[0] != p.sides[1])
    if (is_swapped := next(oblong, None)) is None and stacks:
        is_swapped = config.has_swapped_stacks()
    changes = {}
    for wrapper, tensor, part, a, b in pairs:
        *stack, outputs, inputs = part.shape
        rank, scale = config.rank_and_scale(tensor, is_stack=bool(stack))
        if stack and is_swapped:
            outputs, inputs = inputs, outputs
        total = rank * (stack[0] if stack else 1)
        if (found := (b.shape, a.shape)) != (wanted := ((outputs, total), (total, inputs))):
            raise ValueError(
                f"{misfit}: B and A of {wrapper} are {found}, but the model and the rank {rank} "
                f"in {CONFIG} imply {wanted}"
            )
        if part.name in changes:
            raise ValueError(f"{misfit}: it adapts {tensor} twice")
        if stack:  # A's rows go by expert and then by rank, and B's columns the other way.
            a, b = a.reshape(-1, rank, inputs), b.reshape(outputs, rank, -1).transpose(2, 0, 1)
        changes[part.name] = (
            Factors(b, a, scale) if stack and is_swapped else Factors(a.mT, b.mT, scale)
        )
    return changes


def _change_of(weight: StoredWeight, changes: Mapping[str, Factors]) -> Factors | None:
    pieces = [changes.get(part.name) for part in weight.parts]
    if weight.role is Role.MATRIX:
        return side_by_side(pieces, [part.shape[0] for part in weight.parts])
    if (rows := weight.parts[0].rows) is None:
        return stacked(pieces)
    return pieces[0].columns(rows.start, len(rows)) if pieces[0] else None


def _summary(names: Iterable[str]) -> str:
    """One name of each kind, whatever the layer, the expert and the factor."""
    modules = (re.sub(r"\.lora_[AB]\.weight$", "", name) for name in sorted(names, reverse=True))
    kinds = sorted({re.sub(r"\d+", "", name): name for name in modules}.values())
    return ", ".join(kinds[:_NAMES_SHOWN]) + (" and more" if len(kinds) > _NAMES_SHOWN else "")

"""Writes a decoder's adapters as a PEFT folder, for the model as transformers 5 builds it."""

import collections
import os
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from moe_jax.checkpoints.adapters.factors import Factors, side_by_side
from moe_jax.checkpoints.adapters.peft_config import CONFIG, FILES, PREFIX, WEIGHTS, config_json
from moe_jax.checkpoints.adapters.peft_names import Names, checked_decoder, names_of
from moe_jax.checkpoints.saving.folder import replacing_checkpoint
from moe_jax.checkpoints.weights import Role
from moe_jax.models.family import FUSED_EXPERTS

_METADATA = {"format": "pt", "moe_jax_peft_version": "1"}


def save(module: nnx.Module, folder: Path) -> None:
    model = checked_decoder(module)
    names = names_of(model, model.config.family.names.module[-1], FUSED_EXPERTS)
    saved = {id(node) for site, _ in names.matrices for _, node in nnx.iter_graph(site.adapter)}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.LoRAParam) and id(node) not in saved:
            raise ValueError(f"a PEFT folder has no place for {'.'.join(map(str, path))}")
    if not (changes := _changes(names)):
        raise ValueError(f"this {type(model).__name__} has no adapters to save")

    # PEFT has no word for routing biases, but it loads any tensor that the model has a name for.
    tensors = {name: np.asarray(bias[...], np.float32) for name, bias in names.biases.items()}
    stacks = [name for name, change in changes.items() if change.a.ndim == 3]
    for name, (a, b, _) in changes.items():
        wrapper, a, b = name, a.mT, b.mT
        if name in stacks:
            wrapper, _, parameter = name.rpartition(".")
            if parameter == "gate_up_proj" and f"{wrapper}.down_proj" in stacks:
                wrapper += ".base_layer"  # The module's first parameter is wrapped first.
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors |= {f"{wrapper}.lora_A.weight": a, f"{wrapper}.lora_B.weight": b}
    tensors = {PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}

    folder = folder.resolve()
    with replacing_checkpoint(folder, lambda: _earlier_files(folder)) as new:
        (new / CONFIG).write_bytes(config_json(changes, stacks))
        (new / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, _METADATA))


def _changes(names: Names) -> dict[str, Factors]:
    """By what PEFT targets: a linear module, or a parameter that holds all a layer's experts."""
    pieces: dict[str, dict[int, tuple[Factors | None, int]]] = collections.defaultdict(dict)
    for site, weight in names.matrices:
        whole, column = None if site.adapter is None else Factors.of(site.adapter), 0
        for part in weight.parts[:1] if weight.role is Role.EXPERTS else weight.parts:
            rows = part.rows or range(part.shape[0])
            piece = whole.columns(column, len(rows)) if whole else None
            pieces[part.name.removesuffix(".weight")][rows.start] = piece, len(rows)
            column += len(rows)
    changes = {}
    for name, by_row in pieces.items():
        factors, widths = zip(*(by_row[row] for row in sorted(by_row)), strict=True)
        if change := side_by_side(factors, widths):
            changes[name] = change
    return changes


def _earlier_files(folder: Path) -> set[str]:
    present = {name for name in FILES if os.path.lexists(folder / name)}
    if present and not (present <= {CONFIG, WEIGHTS} and _is_ours(folder / WEIGHTS)):
        raise ValueError(
            f"{folder} holds adapters that moe-jax did not save ({', '.join(sorted(present))}); "
            "move them, or save elsewhere"
        )
    return present


def _is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() == _METADATA
    except (OSError, safetensors.SafetensorError):
        return False

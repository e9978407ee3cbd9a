"""Reads the section with which a config of any model type chooses Native Sparse Attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from moe_jax.models.fields import Fields
from moe_jax.models.specs import AttentionSpec, LayerSpec, MLASpec, NSASpec
from moe_jax.ops.sparse_attention import checked_blocks

NSA_KEY = "moe_jax_nsa"

_DEFAULTS = {
    "block": 32,
    "stride": 16,
    "select_block": 64,
    "num_selected": 16,
    "window": 512,
    "max_segments": 64,
}
_KEYS = ("num_kv_heads", *_DEFAULTS)


def with_nsa(layers: Sequence[LayerSpec], settings: Fields) -> tuple[LayerSpec, ...]:
    """The layers with NSA in place of their attention, if the settings ask for it."""
    if not settings.has(NSA_KEY):
        return tuple(layers)
    section = settings.section(NSA_KEY)
    if unknown := section.values.keys() - _KEYS:
        raise ValueError(f"{section.where} has no key {min(unknown)}, only {', '.join(_KEYS)}")
    return tuple(LayerSpec(_nsa(layer.attention, section), layer.ffn) for layer in layers)


def nsa_section(layers: Sequence[LayerSpec]) -> dict[str, Any]:
    """What gives these layers their NSA without relying on a default; empty if they have none."""
    spec = layers[0].attention
    return {NSA_KEY: {key: vars(spec)[key] for key in _KEYS}} if isinstance(spec, NSASpec) else {}


def _nsa(replaced: MLASpec | AttentionSpec | NSASpec, section: Fields) -> NSASpec:
    """It keeps the heads, the softmax scale and the rotation of the attention that it replaces."""
    if isinstance(replaced, MLASpec):  # All heads share the latent, as they would one key head.
        head_dim = replaced.nope_dim + replaced.rope_dim
        implied = {"num_kv_heads": 1, "head_dim": head_dim, "scale": None}
    else:
        implied = {"v_dim": replaced.head_dim}
    values: dict[str, Any] = implied | vars(replaced) | _DEFAULTS
    values |= {key: section.size(key, values[key]) for key in _KEYS}
    spec = NSASpec(**{field.name: values[field.name] for field in dataclasses.fields(NSASpec)})
    if spec.num_heads % spec.num_kv_heads:
        raise section.refuse("num_kv_heads", f"a divisor of the {spec.num_heads} attention heads")
    try:
        checked_blocks(spec.block, spec.stride, spec.select_block, spec.num_selected)
    except ValueError as error:
        raise ValueError(f"{section.where}: {error}") from None
    return spec

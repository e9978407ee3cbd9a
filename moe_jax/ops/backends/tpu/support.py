"""What the bindings share: the chip, tile settings, and operands in the kernels' form."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from moe_jax.ops.backends import Tiles
from moe_jax.quant import QArray, Weight, effective_group, is_integer, quantize, to_layout
from pallas_kernels.tpu.common import LANES, MIB, VMEM_LIMIT
from pallas_kernels.tpu.product import Operand, fits_lanes

Config = TypeVar("Config")


def cores() -> int:
    """How many cores share a kernel's grid on the chip being traced for."""
    return pltpu.get_tpu_info().num_cores if pltpu.is_tpu_device() else 1


def hardware_refusal(*arrays: Any) -> str | None:
    """Why the chip cannot run a kernel on these arrays or dtypes, or None."""
    if pltpu.is_tpu_device() and (chip := pltpu.get_tpu_info()).vmem_capacity_bytes < VMEM_LIMIT:
        return (
            f"the kernels need {VMEM_LIMIT // MIB} MiB of VMEM, and TPU {chip.chip_version} has "
            f"{chip.vmem_capacity_bytes // MIB}"
        )
    for array in arrays:
        if not isinstance(array, QArray):
            dtype = jnp.result_type(array)
            if dtype not in (jnp.bfloat16, jnp.float32):
                return f"a TPU computes in bfloat16 or float32, not {dtype}"
    return None


def group_refusal(weights: Sequence[Weight], activation_group: int | None) -> str | None:
    for w in weights:
        groups = {"group_size": getattr(w, "group_size", None)}
        if is_integer(w):
            groups["activation_group"] = activation_group
        for name, group in groups.items():
            if not fits_lanes(effective_group(group, w.shape[-2])):
                return f"{name} must be 16, 32, 64 or a multiple of 128, got {group}"
    return None


def configured(default: Config, tiles: Tiles, prefix: str = "") -> Config:
    """`default`, with those settings of the tuning table whose names start with `prefix`."""
    settings = {k.removeprefix(prefix): v for k, v in tiles.items() if k.startswith(prefix)}
    known = vars(default)
    if unknown := [prefix + name for name in settings if name not in known]:
        raise ValueError(f"unknown tile settings {unknown}; known: {[prefix + k for k in known]}")
    return type(default)(**{**known, **settings})


def kind_of(w: Weight) -> str:
    return w.kind if isinstance(w, QArray) else jnp.dtype(w.dtype).name


def weight_operand(w: Weight) -> Operand:
    if not isinstance(w, QArray):
        # XLA stores such a matrix with its columns outermost, so the swap moves nothing.
        transposed = w.shape[-1] % LANES != 0 and w.shape[-2] % LANES == 0
        return Operand(w.swapaxes(-1, -2) if transposed else w, transposed=transposed)
    w = w if w.layout == "tpu" else to_layout(w, "plain")
    group = effective_group(w.group_size, w.shape[-2])
    scales = w.stored_scales.astype(jnp.float32)
    return Operand(w.stored_codes, scales, group, nibbles=w.kind == "int4")


def activation_operand(x: Weight, w: Weight, activation_group: int | None) -> Operand:
    """`x` as a product with `w` takes it."""
    if not isinstance(x, QArray):
        if not is_integer(w):
            return Operand(x)
        x = quantize(x, "int8", axis=-1, group_size=activation_group)
    return Operand(x.codes, x.scales, effective_group(x.group_size, x.shape[-1]))


def operand_shapes(x: Weight, weights: Sequence[Weight], group: int | None) -> Any:
    """The shapes of `x` and `weights` as operands, with nothing computed."""
    return jax.eval_shape(
        lambda x, ws: (activation_operand(x, ws[0], group), [weight_operand(w) for w in ws]),
        x,
        weights,
    )

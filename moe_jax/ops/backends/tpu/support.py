"""What the bindings share: the chip, tile settings, and operands in the kernels' form."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from moe_jax.ops.backends import Tiles
from moe_jax.quant import (
    QArray,
    Weight,
    dequantize,
    effective_group,
    is_integer,
    quantize,
    to_layout,
)
from pallas_kernels.tpu.common import LANES, MIB, SUBLANES, VMEM_LIMIT
from pallas_kernels.tpu.product import Operand, fits_lanes
from pallas_kernels.tpu.quantizer import Quantizer

Config = TypeVar("Config")

# Scaling the sums of groups of 32 takes about two vector instructions for each row and each tile of
# 128 x 128 weights. Dequantizing the tile takes about 64.
_MOST_EXACT_ROWS = 32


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


def group_refusal(weights: Sequence[Weight], activation_group: int | None = None) -> str | None:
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


def weight_operand(w: Weight, multiplied_as: DTypeLike | None = None) -> Operand:
    if not isinstance(w, QArray):
        transposed = is_stored_transposed(w.shape)  # Then the swap moves nothing.
        values = w.swapaxes(-1, -2) if transposed else w
        return Operand(values, transposed=transposed, multiplied_as=multiplied_as)
    w = w if w.layout == "tpu" else to_layout(w, "plain")
    group, scales = effective_group(w.group_size, w.shape[-2]), w.stored_scales
    if scales.shape[-2] % SUBLANES:  # Whole registers of bfloat16 scales are read where they lie.
        scales = scales.astype(jnp.float32)
    nibbles = w.kind == "int4"
    return Operand(w.stored_codes, scales, group, nibbles, multiplied_as=multiplied_as)


def is_stored_transposed(shape: Sequence[int]) -> bool:
    """Whether XLA stores such a matrix with its columns outermost."""
    return shape[-1] % LANES != 0 and shape[-2] % LANES == 0


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The form in which a product takes its operands.

    Attributes:
        quantizer: that of the activations, if they are multiplied as int8.
        is_rounded: both operands are bfloat16, for one plain product.
    """

    quantizer: Quantizer | None
    is_rounded: bool

    @classmethod
    def of(
        cls, x: Any, weights: Sequence[Weight], activation_group: int | None, rows: int
    ) -> "Arithmetic":
        """For activations like `x`, with this many rows in each pass through the weights."""
        depth, is_quantized = weights[0].shape[-2], is_integer(weights[0])
        group = effective_group(activation_group, depth) if is_quantized else None
        groups = [group, *(effective_group(getattr(w, "group_size", None), depth) for w in weights)]
        has_short_groups = any(size and size < LANES for size in groups)
        may_round = group is not None if is_quantized else x.dtype == jnp.bfloat16
        if has_short_groups and may_round and rows > _MOST_EXACT_ROWS:
            return cls(None, is_rounded=True)
        return cls(Quantizer(group) if is_quantized else None, is_rounded=False)

    def weights(self, w: Weight) -> Operand:
        return weight_operand(w, jnp.bfloat16 if self.is_rounded else None)

    def activations(self, x: Weight) -> Operand:
        if self.quantizer and not isinstance(x, QArray):
            x = quantize(x, "int8", axis=-1, group_size=self.quantizer.group)
        if not isinstance(x, QArray):
            return Operand(x.astype(jnp.bfloat16) if self.is_rounded else x)
        if self.is_rounded:
            return Operand(dequantize(x, jnp.bfloat16))
        return Operand(x.codes, x.scales, effective_group(x.group_size, x.shape[-1]))

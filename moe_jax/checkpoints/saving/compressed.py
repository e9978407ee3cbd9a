"""Stores quantized matrices in compressed-tensors' format, in the form that transformers reads.

That format has no short last group, and transformers applies one scheme to all routed experts
(and, with `dequantize=True`, one to all other matrices). So scales are repeated down to a group
size that suits all matrices of a kind, and the config notes each matrix's own size for `load`.
"""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from moe_jax.checkpoints.saving.tensors import Outline, Tensor
from moe_jax.checkpoints.schemes import MATRICES_KEY, Scheme, pattern_of

# It also matches the module in which transformers joins the experts, which spares a warning.
_ROUTED = re.compile(r".*\.(experts(\.\d+\.(\w+_proj|w[123]))?|input_linear|output_linear)")


def choose_schemes(outlines: dict[str, Outline]) -> dict[str, Scheme]:
    """How each quantized tensor is stored."""
    formats = {name: outline.format for name, outline in outlines.items() if outline.format}
    rows = defaultdict(set)
    for name, format in formats.items():
        inputs = outlines[name].shape[-1]
        rows[_is_routed(name), format.kind].add((inputs, min(format.group_size or inputs, inputs)))
    columns = {family: _common_group(alike) for family, alike in rows.items()}
    return {
        name: Scheme(
            f.kind,
            1,
            columns[_is_routed(name), f.kind],
            f.group_size,
            is_packed=f.kind != "fp8",
            scale_dtype=f.scale_dtype,
        )
        for name, f in formats.items()
    }


def stored(
    name: str, tensor: Tensor, scheme: Scheme | None, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """What a file holds of the tensor, in a model of this dtype."""
    if scheme is None or tensor.scales is None:
        return {name: tensor.values}
    shape = tensor.values.shape
    repeated = tensor.scales.take(scheme.group_of_scale(shape[-1]), axis=-1)
    # transformers gives experts their scales' dtype, which must not be narrower than the model's.
    scales = {f"{name}_scale": repeated if repeated.dtype == dtype else repeated.astype(np.float32)}
    if not scheme.is_packed:
        return scales | {name: tensor.values}
    packed = _packed(tensor.values, scheme.bits)
    return scales | {f"{name}_packed": packed, f"{name}_shape": np.array(shape, np.int64)}


def quantization_config(schemes: dict[str, Scheme]) -> dict[str, Any]:
    """config.json's section of that name."""
    groups: dict[str, dict[str, Any]] = {}
    matrices: dict[str, dict[str, Any]] = {}
    numbers: dict[tuple[bool, str], int] = {}
    # Widest first: `dequantize=True` reads all with the first, and only narrower codes then fail.
    for tensor, scheme in sorted(schemes.items(), key=lambda item: -item[1].bits):
        name = tensor.removesuffix(".weight")
        group = f"group_{numbers.setdefault((_is_routed(name), scheme.kind), len(numbers))}"
        groups.setdefault(group, _config_group(scheme))["targets"].append(name)
        # One entry for all layers and experts, and one more for each matrix that differs.
        entry = {"config_group": group, "group_size": scheme.group_size}
        if scheme.scale_dtype != "float32":
            entry["scale_dtype"] = scheme.scale_dtype
        if matrices.setdefault(pattern_of(name), entry) != entry:
            matrices[name] = entry
    routed = [group for group in groups.values() if _is_routed(group["targets"][0])]
    if len(routed) == 1:  # transformers finds the experts' scheme by a pattern that mentions them.
        routed[0]["targets"] = [f"re:{_ROUTED.pattern}$"]
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [],
        MATRICES_KEY: matrices,
    }


def experts_obstacle(outlines: dict[str, Outline], schemes: dict[str, Scheme]) -> str | None:
    """What keeps transformers from reading the routed experts, if anything does."""
    routed = list(filter(_is_routed, outlines))
    if not schemes or not routed:
        return None
    if len(outlines[routed[0]].shape) == 3:
        is_quantized = any(name in schemes for name in routed)
        return "has no quantized form of Granite's experts" if is_quantized else None
    if len({schemes[name].kind if name in schemes else None for name in routed}) > 1:
        return "needs all routed experts in one precision"
    if (scheme := schemes.get(routed[0])) is None:
        return "cannot read float experts beside quantized matrices"
    if scheme.kind == "fp8" and scheme.columns is not None:
        return "reads FP8 experts only with one scale for each row"
    return None


def _is_routed(name: str) -> bool:
    return bool(_ROUTED.match(name))


def _common_group(rows: set[tuple[int, int]]) -> int | None:
    """The largest size that cuts no group in rows of these lengths and groups. None is a row."""
    if all(group == inputs for inputs, group in rows):
        return None
    return math.gcd(*(size for row in rows for size in row))


def _config_group(scheme: Scheme) -> dict[str, Any]:
    return {
        "targets": [],
        "format": "pack-quantized" if scheme.is_packed else "naive-quantized",
        "weights": {
            "type": "float" if scheme.kind == "fp8" else "int",
            "num_bits": scheme.bits,
            "symmetric": True,
            "dynamic": False,
            "strategy": "channel" if scheme.columns is None else "group",
            "group_size": scheme.columns,
        },
    }


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes are made unsigned by an offset, and fill int32s from the low bits up."""
    unsigned = codes.view(np.uint8) + np.uint8(1 << bits - 1)
    if spare := -codes.shape[-1] % (32 // bits):
        unsigned = np.pad(unsigned, [(0, 0)] * (codes.ndim - 1) + [(0, spare)])
    if bits == 4:
        unsigned = unsigned[..., ::2] | unsigned[..., 1::2] << np.uint8(4)
    return unsigned.view("<i4")

"""The ways of storing a matrix that a checkpoint's `quantization_config` declares."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping

import numpy as np

from moe_jax.models.fields import Fields
from moe_jax.quant.layouts import Format, Kind, ScaleDType

FORMAT_VERSION = 2  # Of the folders that `save` writes, and the newest that can be read.
VERSION_KEY, MATRICES_KEY = "moe_jax_format_version", "moe_jax_matrices"

_ACTIVATION_GROUP = 128
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_COMPRESSED_FORMATS = (
    "int-quantized",
    "pack-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """Codes `[..., out, in]`, times a scale for each block of `rows` by `columns` (None: all).

    Attributes:
        group_size: how many inputs share a scale once the matrix is loaded.
        scale_dtype: of the loaded scales.
        is_packed: codes are made unsigned by an offset, and fill int32s from the lowest bits up.
    """

    kind: Kind
    rows: int | None
    columns: int | None
    group_size: int | None
    is_packed: bool = False
    scale_suffix: str = "_scale"
    scale_dtype: ScaleDType = "float32"

    @property
    def format(self) -> Format:
        return Format(self.kind, -1, self.group_size, self.scale_dtype)

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def dtype(self) -> str:
        """Of the codes, as safetensors names it."""
        return "I32" if self.is_packed else "F8_E4M3" if self.kind == "fp8" else "I8"

    def with_scales_in(self, dtype: str) -> "Scheme":
        """Integer codes keep scales that are stored in BF16. Others take `scale_dtype`."""
        is_kept = dtype == "BF16" and self.kind != "fp8"
        return dataclasses.replace(self, scale_dtype="bfloat16") if is_kept else self

    def group_of_scale(self, inputs: int) -> np.ndarray:
        """For each stored scale of a row, the loaded group in which its columns start."""
        return np.arange(0, inputs, self.columns or inputs) // (self.group_size or inputs)

    def scale_of_group(self, inputs: int) -> np.ndarray:
        """For each loaded group of a row, the stored scale under which it starts."""
        return np.arange(0, inputs, self.group_size or inputs) // (self.columns or inputs)

    def codes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], -(-shape[-1] * self.bits // 32)) if self.is_packed else shape

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *leading, rows, columns = shape
        return (*leading, -(-rows // (self.rows or rows)), -(-columns // (self.columns or columns)))


@dataclasses.dataclass(frozen=True)
class Schemes:
    """Those of one checkpoint. Which one a tensor has, if any, shows in its dtype and shapes.

    Attributes:
        common: open to every matrix.
        named: for the matrices with a name, in which `*` may stand for each number.
    """

    common: tuple[Scheme, ...] = ()
    named: Mapping[str, tuple[Scheme, ...]] = dataclasses.field(default_factory=dict)

    def open_to(self, tensor: str) -> tuple[Scheme, ...]:
        name = tensor.removesuffix(".weight")
        return self.named.get(name) or self.named.get(pattern_of(name), self.common)

    @property
    def alignment(self) -> int:
        """A cut after a multiple of this many inputs splits no group and no byte."""
        schemes = set(self.common).union(*self.named.values())
        return math.lcm(*(n for s in schemes for n in (s.group_size or 1, 8 // s.bits)))


def pattern_of(name: str) -> str:
    """What a matrix's name has in common with its like in other layers and experts."""
    return _NUMBER.sub("*", name)


def read_schemes(fields: Fields) -> Schemes:
    """Whatever would change the meaning of the codes, and is not supported, is refused."""
    if (version := fields.size(VERSION_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
        raise ValueError(
            f"{fields.where}: {VERSION_KEY} is {version}, but this moe-jax reads only up to "
            f"{FORMAT_VERSION}; upgrade moe-jax"
        )
    # Early releases of compressed-tensors wrote the second name.
    key = "quantization_config" if fields.has("quantization_config") else "compression_config"
    if not (config := fields.section(key)).values:
        return Schemes()
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "moe-jax": _version_1}
    return readers[config.choice("quant_method", tuple(readers))](config)


def _fp8(config: Fields) -> Schemes:
    config.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    config.choice("expert_dtype", ("fp8",), "fp8")
    # Despite its name, `weight_scale_inv` multiplies the codes.
    if config.has("weight_block_size"):
        rows, columns = _block(config, "weight_block_size")
        return Schemes((Scheme("fp8", rows, columns, columns, scale_suffix="_scale_inv"),))
    suffixes = ("_scale_inv", "_scale")
    return Schemes(tuple(Scheme("fp8", None, None, None, scale_suffix=s) for s in suffixes))


def _version_1(config: Fields) -> Schemes:
    config.choice("format_version", (1,))
    sizes, named = config.section("group_sizes"), {}
    kinds: tuple[Kind, ...] = ("int4", "int8", "fp8")
    for name in sizes.values:
        size = sizes.optional_size(name)
        named[name] = tuple(Scheme(kind, 1, size, size, kind == "int4") for kind in kinds)
    return Schemes(named=named)


def _compressed_tensors(config: Fields) -> Schemes:
    for key in ("transform_config", "moe_sparsity_config"):
        if config.values.get(key):
            raise config.refuse(key, "empty")
    config.section("sparsity_config").choice("format", ("dense",), "dense")
    config.choice("format", _COMPRESSED_FORMATS, "dense")
    groups, declared = config.section("config_groups"), {}
    for name in groups.values:
        group = groups.section(name)
        group.choice("format", _COMPRESSED_FORMATS, "dense")
        if group.has("weights"):
            declared[name] = _compressed_weights(group.section("weights"))
    if config.has(MATRICES_KEY):
        return _saved_matrices(config.section(MATRICES_KEY), declared)
    return Schemes(tuple(dict.fromkeys(itertools.chain(*declared.values()))))


def _saved_matrices(matrices: Fields, declared: dict[str, list[Scheme]]) -> Schemes:
    """`save` repeats scales to suit compressed-tensors, and notes the groups that it had."""
    named = {}
    for name in matrices.values:
        matrix = matrices.section(name)
        size = matrix.optional_size("group_size")
        schemes = declared[matrix.choice("config_group", tuple(declared))]
        dtype = matrix.choice("scale_dtype", ("float32", "bfloat16"), "float32")
        named[name] = tuple(
            dataclasses.replace(scheme, group_size=size, scale_dtype=dtype) for scheme in schemes
        )
    return Schemes(named=named)


def _compressed_weights(weights: Fields) -> list[Scheme]:
    if not weights.flag("symmetric", True):
        raise weights.refuse("symmetric", "true (zero points are not supported)")
    if weights.get("actorder", False) not in (False, "weight", "static"):
        raise weights.refuse("actorder", 'null, "weight" or "static" (g_idx is not supported)')
    weights.choice("dynamic", (False,), False)
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.choice("num_bits", (8,) if is_float else (4, 8), 8)

    size = weights.values.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    rows: int | None
    columns: int | None
    match weights.choice("strategy", ("tensor", "channel", "group", "block"), implied):
        case "tensor":
            rows, columns = None, None
        case "channel":
            rows, columns = 1, None
        case "group":
            rows, columns = 1, weights.size("group_size")
        case _:
            rows, columns = _block(weights, "block_structure")
    if is_float:
        return [Scheme("fp8", rows, columns, columns)]
    # Activations take the groups of the weights that they meet, and lose much with one scale a
    # token. So a whole row's scale is repeated for each group, which changes no value.
    scheme = Scheme("int4" if bits == 4 else "int8", rows, columns, columns or _ACTIVATION_GROUP)
    return [scheme, dataclasses.replace(scheme, is_packed=True)]


def _block(fields: Fields, key: str) -> tuple[int, int]:
    if not isinstance(sizes := fields.get(key), list) or len(sizes) != 2:
        raise fields.refuse(key, "two positive integers")
    rows, columns = (Fields({key: size}, fields.where).size(key) for size in sizes)
    return rows, columns

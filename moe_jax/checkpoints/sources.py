"""Where weights come from: a checkpoint's float and quantized tensors, or random numbers.

A quantized matrix is read as a `QArray` of NumPy arrays in the checkpoint's orientation,
`[..., out, in]`, with scales for every row. So rows can be cut and joined anywhere.
"""

import dataclasses
import math
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoints.checkpoint import DTYPES, Checkpoint, extent
from moe_jax.checkpoints.schemes import MATRICES_KEY, Scheme, Schemes
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Format, ScaleDType

FLOATS = ("BF16", "F16", "F32")
_SCALES = (*FLOATS, "F8_E8M0")
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a tensor is stored. `dtype` is that in which its values are read."""

    dtype: np.dtype
    scheme: Scheme | None = None

    @property
    def bits(self) -> int:
        return self.scheme.bits if self.scheme else 8 * self.dtype.itemsize


class StoredTensors:
    """A checkpoint's tensors, under the names and shapes that they would have as floats."""

    def __init__(self, checkpoint: Checkpoint, schemes: Schemes):
        self._checkpoint, self._schemes = checkpoint, schemes
        self._checked: dict[tuple[str, tuple[int, ...]], Storage] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint or f"{name}_packed" in self._checkpoint

    def check(self, name: str, shape: tuple[int, ...]) -> Storage:
        """Requires a tensor of this shape, and its scales if it needs any, without reading it."""
        if (name, shape) not in self._checked:
            self._checked[name, shape] = self._storage(name, shape)
        return self._checked[name, shape]

    def values(self, name: str, shape: tuple[int, ...], rows: range | None) -> np.ndarray:
        if self.check(name, shape).scheme is None:
            return self._checkpoint.read(name, shape, rows)
        return _dequantized(self.codes(name, shape, rows))

    def codes(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range | None,
        scale_dtype: ScaleDType = "float32",
    ) -> QArray:
        scheme, inputs = self.check(name, shape).scheme, shape[-1]
        assert scheme is not None
        codes = self._checkpoint.read(self._codes_name(name), scheme.codes_shape(shape), rows)
        if scheme.is_packed:
            # Flipping each code's top bit turns the offset form into two's complement.
            offsets = np.uint8(0x88 if scheme.bits == 4 else 0x80)
            codes = codes.view(np.uint8)[..., : -(-inputs * scheme.bits // 8)] ^ offsets
            if scheme.bits == 4 and inputs % 2:
                codes[..., -1] &= 0xF
            codes = codes.view(np.int8)
        elif scheme.bits == 4:
            codes = _in_nibbles(codes, name)
        stored = self._scales(name, shape, rows, scheme)
        scales = stored.astype(scale_dtype, copy=False)
        if scales.itemsize < stored.itemsize and not np.array_equal(
            scales.astype(stored.dtype), stored, equal_nan=True
        ):
            raise ValueError(
                f"tensor {name} has scales that are not {scale_dtype}, the scale_dtype that "
                f"config.json gives it under {MATRICES_KEY}"
            )
        format = dataclasses.replace(scheme.format, scale_dtype=scale_dtype)
        return host_rows(codes, scales.reshape(*codes.shape[:-1], -1), format, inputs)

    def _scales(
        self, name: str, shape: tuple[int, ...], rows: range | None, scheme: Scheme
    ) -> np.ndarray:
        """`[rows, groups]`, in their stored dtype."""
        name, grid = name + scheme.scale_suffix, scheme.scales_shape(shape)
        rows = range(math.prod(shape[:-1])) if rows is None else rows
        if scheme.rows == 1:
            scales = self._checkpoint.read(name, grid, rows)
        else:
            matrix, row = np.divmod(np.arange(rows.start, rows.stop), shape[-2])
            block = matrix * grid[-2] + row // (scheme.rows or shape[-2])
            first, last = int(block[0]), int(block[-1])
            scales = self._checkpoint.read(name, grid, range(first, last + 1))[block - first]
        if scheme.columns == scheme.group_size:
            return scales
        loaded = scales.take(scheme.scale_of_group(shape[-1]), axis=-1)
        if loaded.take(scheme.group_of_scale(shape[-1]), axis=-1).tobytes() != scales.tobytes():
            raise ValueError(
                f"tensor {name} has different scales within one of the groups that config.json "
                f"gives it under {MATRICES_KEY}"
            )
        return loaded

    def _codes_name(self, name: str) -> str:
        return f"{name}_packed" if f"{name}_packed" in self._checkpoint else name

    def _storage(self, name: str, shape: tuple[int, ...]) -> Storage:
        codes_name = self._codes_name(name)
        entry, is_packed = self._checkpoint[codes_name], codes_name != name
        if entry.dtype in FLOATS and not is_packed:
            self._require_shape(name, {shape})
            for scales in (f"{name}_scale", f"{name}_scale_inv"):
                if scales in self._checkpoint:
                    raise ValueError(
                        f"tensor {name} in {entry.path} has dtype {entry.dtype} and also scales, "
                        f"{scales}, which may or may not have been applied to it"
                    )
            return Storage(DTYPES[entry.dtype])

        declared = self._schemes.open_to(name) if len(shape) > 1 else ()
        schemes = [s for s in declared if (s.dtype, s.is_packed) == (entry.dtype, is_packed)]
        if not schemes:
            raise ValueError(
                f"tensor {codes_name} in {entry.path} has dtype {entry.dtype}, which is not "
                f"{', '.join(FLOATS)} or what config.json's quantization_config declares for it"
            )
        self._require_shape(codes_name, {s.codes_shape(shape) for s in schemes})
        self._refuse_companions(name)
        schemes = [s for s in schemes if s.codes_shape(shape) == entry.shape]
        return Storage(np.dtype(np.float32), self._scheme_of_scales(name, shape, schemes))

    def _scheme_of_scales(self, name: str, shape: tuple[int, ...], schemes: list[Scheme]) -> Scheme:
        schemes = [s for s in schemes if name + s.scale_suffix in self._checkpoint] or schemes
        name += schemes[0].scale_suffix
        entry = self._checkpoint[name]
        if entry.dtype not in _SCALES:
            raise ValueError(
                f"tensor {name} in {entry.path} has dtype {entry.dtype}, "
                f"but scales must be one of {', '.join(_SCALES)}"
            )
        # Makers differ in which trailing axes of length 1 they keep.
        found = _trimmed(entry.shape)
        fitting = [s for s in schemes if _trimmed(s.scales_shape(shape)) == found]
        if not fitting:
            self._require_shape(name, {s.scales_shape(shape) for s in schemes})
        rows, columns = shape[-2:]
        blocks = {(min(s.rows or rows, rows), min(s.columns or columns, columns)) for s in fitting}
        if len(blocks) > 1:
            raise ValueError(
                f"tensor {name} in {entry.path} fits several of the block sizes in "
                f"config.json's quantization_config: {sorted(blocks)}"
            )
        scheme = max(fitting, key=lambda scheme: scheme.bits)  # Unpacked int4 is also int8.
        return scheme.with_scales_in(entry.dtype)

    def _require_shape(self, name: str, shapes: set[tuple[int, ...]]) -> None:
        if (entry := self._checkpoint[name]).shape not in shapes:
            raise ValueError(
                f"tensor {name} in {entry.path} has shape {list(entry.shape)}, but config.json "
                f"implies {' or '.join(str(list(shape)) for shape in sorted(shapes))}"
            )

    def _refuse_companions(self, name: str) -> None:
        for suffix, feature in (("_g_idx", "reordered groups"), ("_global_scale", "nested scales")):
            if name + suffix in self._checkpoint:
                raise ValueError(f"tensor {name}{suffix} means {feature}, which are not supported")
        # Early releases of compressed-tensors wrote zeros for symmetric weights.
        if (points := f"{name}_zero_point") in self._checkpoint:
            entry = self._checkpoint[points]
            if entry.dtype not in DTYPES or self._checkpoint.read(points, entry.shape, None).any():
                raise ValueError(f"tensor {points} holds zero points, which are not supported")


class RandomTensors:
    """Stands in for a checkpoint, in speed and size. A tensor depends on its name and shape."""

    # Drawing billions of values takes minutes, so tensors repeat a pool of prime length.
    _POOL_SIZE = 1_000_003

    def __init__(self) -> None:
        pool = np.random.default_rng(0).standard_normal(self._POOL_SIZE, np.float32)
        self._pool = (0.02 * pool).astype(jnp.bfloat16)

    def __contains__(self, name: object) -> bool:
        return False

    def check(self, name: str, shape: tuple[int, ...]) -> Storage:
        return Storage(self._pool.dtype)

    def values(self, name: str, shape: tuple[int, ...], rows: range | None) -> np.ndarray:
        if name.endswith("norm.weight"):
            return np.ones(shape, self._pool.dtype)
        shape, skipped = extent(shape, rows)
        start, size = (skipped - zlib.crc32(name.encode())) % self._POOL_SIZE, math.prod(shape)
        head = self._pool[start : start + size]
        return np.concatenate([head, np.resize(self._pool, size - len(head))]).reshape(shape)


class InitialTensors:
    """What training starts from. Each tensor, and each expert in one, has a stream of its own."""

    def __init__(self, seed: int, deviation: float):
        self._seed, self._deviation = seed, deviation

    def __contains__(self, name: object) -> bool:
        return False

    def check(self, name: str, shape: tuple[int, ...]) -> Storage:
        return Storage(np.dtype(np.float32))

    def values(self, name: str, shape: tuple[int, ...], rows: range | None) -> np.ndarray:
        shape, skipped = extent(shape, rows)
        if name.endswith("norm.weight"):
            return np.ones(shape, np.float32)
        if name.endswith("bias"):
            return np.zeros(shape, np.float32)
        if name.endswith(("compress_keys.weight", "compress_values.weight")):
            return np.full(shape, 1 / shape[0], np.float32)  # NSA's entries start as means.
        stream = np.random.SeedSequence(self._seed, spawn_key=(*name.encode(), skipped))
        values = np.random.default_rng(stream).standard_normal(shape, np.float32)
        values *= self._deviation
        return values


class DeclaredTensors:
    """Stands in for files that are not at hand. Each tensor is as small as its config allows."""

    def __init__(self, schemes: Schemes):
        self._schemes = schemes

    def __contains__(self, name: object) -> bool:
        """Only the scales of a matrix that the config names are known to be there."""
        matrix, _, suffix = str(name).rpartition(".")
        return suffix == "weight_scale" and matrix in self._schemes.named

    def check(self, name: str, shape: tuple[int, ...]) -> Storage:
        # No maker quantizes the embedding table or the head unless asked to.
        is_end = not name.startswith("model.layers.") and not self._schemes.named
        schemes = () if is_end else self._schemes.open_to(name)
        scheme = min(schemes, key=lambda s: s.bits, default=None)
        return Storage(DTYPES["BF16"], scheme and scheme.with_scales_in("BF16"))


Source = StoredTensors | RandomTensors | InitialTensors


def host_rows(codes: Any, scales: Any, format: Format, inputs: int) -> QArray:
    """Wraps NumPy arrays that are in the plain layout, for rows of `inputs` codes."""
    padding = (1,) if format.kind == "int4" and inputs % 2 else ()
    return QArray(
        codes, scales, format.kind, -1, format.group_size, "plain", padding, format.scale_dtype
    )


def row_widths(format: Format, inputs: int) -> tuple[int, int]:
    """How many bytes of codes, and how many scales, a row has."""
    width = -(-inputs // 2) if format.kind == "int4" else inputs
    return width, -(-inputs // (format.group_size or inputs))


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _trimmed(shape[:-1]) if shape[-1:] == (1,) else shape


def _in_nibbles(codes: np.ndarray, name: str) -> np.ndarray:
    if codes.min() < -8 or codes.max() > 7:
        raise ValueError(f"tensor {name} is declared as int4, but has codes outside -8..7")
    pairs = codes[..., ::2] & 0xF
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs


def _dequantized(rows: QArray) -> np.ndarray:
    codes, inputs = np.asarray(rows.stored_codes), rows.shape[-1]
    if rows.kind == "fp8":
        codes = _FP8_VALUES.take(codes.view(np.uint8))
    elif rows.kind == "int4":
        codes = np.stack([codes << 4 >> 4, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
    scales = np.repeat(rows.stored_scales, min(rows.group_size or inputs, inputs), axis=-1)
    return codes[..., :inputs] * scales[..., :inputs]

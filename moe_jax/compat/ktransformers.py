"""The bytes of KTransformers' packed expert weights: tiled codes, then a float32 for each row."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moe_jax.ops import checks
from moe_jax.quant import QArray

Kind = Literal["int8", "int4"]

_TILE_ROWS, _TILE_BYTES = 8, 32
_CODES_PER_BYTE = {"int8": 1, "int4": 2}
# An int4 code stands for the byte that has it as its high nibble, so for 16 of the stored factor.
_STEP = {"int8": 1, "int4": 16}
_LARGEST_CODE = {"int8": 127, "int4": 7}


def kt_pack(weights: ArrayLike, kind: Kind) -> bytes:
    """Quantizes float weights `[out, in]` by row, to the same bytes as KTransformers.

    8 must divide `out`. 32 must divide `in`, or 64 for int4.
    """
    values = np.asarray(weights)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise ValueError(f"weights must be floats, got {values.dtype}")
    tiles = _tile_counts("weights", values.shape, kind)
    values = values.astype(np.float32)
    amax = np.abs(values).max(axis=1, keepdims=True)
    if len(spoiled := np.flatnonzero(~np.isfinite(amax))):
        raise ValueError(f"row {spoiled[0]} of weights has NaN or Inf")

    factors = amax / np.float32(_STEP[kind] * _LARGEST_CODE[kind])
    # KTransformers divides in float32 for int8 and in float64 for int4, which decides near ties.
    scales = _STEP[kind] * factors.astype(np.float32 if kind == "int8" else np.float64)
    scaled = (values / np.where(scales == 0, np.inf, scales)).astype(np.float64)
    codes = np.trunc(scaled + np.copysign(0.5, scaled))
    codes = codes.clip(-_LARGEST_CODE[kind], _LARGEST_CODE[kind]).astype(np.int8)

    tiled = codes.reshape(tiles[0], _TILE_ROWS, tiles[1], -1, _TILE_BYTES).swapaxes(1, 2)
    if kind == "int4":
        tiled = (tiled[..., 0, :] << 4) | (tiled[..., 1, :] & 0xF)
    return tiled.tobytes() + factors.astype("<f4").tobytes()


def kt_unpack(data: bytes, shape: tuple[int, int], kind: Kind) -> QArray:
    """Reads what KTransformers packed from weights of `shape`, (out, in), as `[in, out]`."""
    tiles = _tile_counts("shape", shape, kind)
    outputs, inputs = map(int, shape)
    code_bytes, size = outputs * inputs // _CODES_PER_BYTE[kind], memoryview(data).nbytes
    if size != code_bytes + 4 * outputs:
        raise ValueError(
            f"{kind} weights of shape {(outputs, inputs)} take {code_bytes + 4 * outputs} bytes, "
            f"but data has {size}"
        )
    tiled = np.frombuffer(data, np.int8, code_bytes).reshape(*tiles, _TILE_ROWS, _TILE_BYTES)
    if kind == "int4":
        tiled = np.concatenate([tiled >> 4, (tiled << 4) >> 4], axis=-1)
    codes = tiled.swapaxes(1, 2).reshape(outputs, inputs)
    scales = _STEP[kind] * np.frombuffer(data, "<f4", offset=code_bytes)
    return QArray.from_codes(codes.T, scales[None], kind, axis=-2)


def _tile_counts(name: str, shape: tuple[int, ...], kind: Kind) -> tuple[int, int]:
    checks.one_of("kind", kind, tuple(_CODES_PER_BYTE))
    columns = _TILE_BYTES * _CODES_PER_BYTE[kind]
    sizes = [checks.positive(f"each size of {name}", size) for size in shape]
    if len(sizes) != 2 or sizes[0] % _TILE_ROWS or sizes[1] % columns:
        raise ValueError(
            f"for {kind}, {name} must be (out, in) in multiples of ({_TILE_ROWS}, {columns}), "
            f"got {tuple(sizes)}"
        )
    return sizes[0] // _TILE_ROWS, sizes[1] // columns

"""Where the cases get their random arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import moe_jax as mj
from moe_jax.native import host_memory
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Format, Kind
from moe_jax.quant.qarray import CODE_DTYPES, encode
from moe_jax.quant.weight_quantizer import round_scales

Shape = tuple[int, ...]

_PERIOD = 1_048_573  # A prime, so that no row or page repeats another.


@dataclasses.dataclass(frozen=True)
class RandomValues:
    """Independent values, made on the device. Works under `jit`."""

    def normal(self, key: Array, shape: Shape, dtype: str, deviation: float) -> Array:
        return (deviation * jax.random.normal(key, shape)).astype(dtype)

    def quantized(
        self, key: Array, shape: Shape, kind: Kind, group_size: int | None, device_kind: str | None
    ) -> QArray:
        """Packed weights `[..., in, out]` that keep their inputs' magnitude."""
        codes_key, scales_key = jax.random.split(key)
        codes = jax.random.bits(codes_key, shape, jnp.uint8).view(jnp.int8) >> _spare_bits(kind)
        scales_shape = _scales_shape(shape, group_size)
        scales = jax.random.uniform(scales_key, scales_shape, minval=0.5, maxval=1.5)
        scales *= _typical_scale(shape, kind)
        return mj.pack(_weight(codes, scales, kind, group_size), device_kind=device_kind)


@dataclasses.dataclass(frozen=True)
class RepeatedValues(RandomValues):
    """Gigabytes in seconds, made on the host and placed as `mj.load` places weights.

    Floats repeat after a long period. All experts get a copy of the same codes, and are told apart
    by scales of random sign and size. Equal keys give equal values, packed or not.
    """

    packed: bool = True

    def normal(self, key: Array, shape: Shape, dtype: str, deviation: float) -> Array:
        values = host_memory.empty(shape, jnp.dtype(dtype))
        period = _generator(key).standard_normal(min(values.size, _PERIOD), np.float32)
        period = (deviation * period).astype(values.dtype)
        for piece in np.split(values.reshape(-1), range(_PERIOD, values.size, _PERIOD)):
            piece[:] = period[: len(piece)]
        return jax.device_put(values)

    def quantized(
        self, key: Array, shape: Shape, kind: Kind, group_size: int | None, device_kind: str | None
    ) -> QArray:
        rng = _generator(key)
        codes = rng.integers(-128, 128, shape[-2:], np.int8) >> _spare_bits(kind)
        scales = rng.random(_scales_shape(shape, group_size), np.float32) - 0.5
        scales *= 3 * _typical_scale(shape, kind)

        def build(codes: Array, scales: Array) -> QArray:
            codes = jnp.broadcast_to(codes, (*scales.shape[:-2], *codes.shape))
            weight = _weight(codes, scales, kind, group_size)
            return mj.pack(weight, device_kind=device_kind) if self.packed else weight

        @jax.jit
        def leaves(codes: Array, scales: Array) -> tuple[Array, Array]:
            first = scales[(0,) * (scales.ndim - 2)]
            return build(codes, first).stored_codes, build(codes, scales).stored_scales

        specs, tree = jax.tree.flatten(jax.eval_shape(build, codes, scales))
        return jax.tree.unflatten(tree, map(place, leaves(codes, scales), specs))


def place(values: Any, spec: Any) -> Array:
    """`values` broadcast to the shape of `spec`. On a CPU the result lies in huge pages."""
    if jax.default_backend() != "cpu":
        return jnp.broadcast_to(values, spec.shape)
    memory = host_memory.empty(spec.shape, spec.dtype)
    memory[...] = np.asarray(values)
    return jax.device_put(memory)


def _weight(codes: Array, scales: Array, kind: Kind, group_size: int | None) -> QArray:
    """Integers in groups have bfloat16 scales, as `mj.load` gives them."""
    is_as_loaded = kind != "fp8" and group_size is not None
    format = Format(kind, -2, group_size, "bfloat16" if is_as_loaded else "float32")
    return encode(codes.astype(CODE_DTYPES[kind]), round_scales(scales), format)


def _generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def _spare_bits(kind: Kind) -> int:
    return 4 if kind == "int4" else 0


def _scales_shape(shape: Shape, group_size: int | None) -> Shape:
    *leading, depth, columns = shape
    return *leading, -(-depth // (group_size or depth)), columns


def _typical_scale(shape: Shape, kind: Kind) -> float:
    return shape[-2] ** -0.5 / (64 >> _spare_bits(kind))

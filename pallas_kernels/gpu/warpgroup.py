"""What the tensor-core kernels share: layouts, operand buffers and broadcasts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Int32, Shaped

from pallas_kernels.gpu.lanes import plgpu
from pallas_kernels.mode import interpreting

Ref = Any
Scalar = Int32[Array, ""] | int

_SHARED_KIB = 228  # per multiprocessor
COPIER_REGISTERS, MULTIPLIER_REGISTERS = 40, 232  # in a block of one and two
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
BYTE_MATRIX = plgpu.Layout.WGMMA_8BIT


def multiprocessors() -> int:
    """How many persistent blocks fill the card."""
    if interpreting():
        return 3  # it runs blocks one after another, idle ones too
    # Without a card to ask, compile for an H100 SXM or H200.
    return jax.local_devices()[0].core_count if jax.default_backend() == "gpu" else 132


def compiler_params(**options: Any) -> Any:
    # Lane semantics leave register layouts to the kernel, which `store_rows` relies on.
    lane = plgpu.LoweringSemantics.Lane
    return plgpu.CompilerParams(lowering_semantics=lane, reduction_scratch_bytes=0, **options)


def operand_transforms(dtype: DTypeLike, tile_bytes: int) -> tuple[Any, ...]:
    tiling = plgpu.TilingTransform((8, tile_bytes // jnp.dtype(dtype).itemsize))
    return tiling, plgpu.SwizzleTransform(tile_bytes)


def operand_buffer(shape: tuple[int, ...], dtype: DTypeLike, tile_bytes: int = 128) -> Any:
    """Shared memory as wgmma reads it: swizzled tiles of 8 rows, which a product takes whole."""
    return plgpu.SMEM(shape, dtype, transforms=operand_transforms(dtype, tile_bytes))


def fits_shared_memory(buffers: Any, residents: int) -> bool:
    sizes = (math.prod(b.shape) * jnp.dtype(b.dtype).itemsize for b in jax.tree.leaves(buffers))
    # Buffers start on whole KiB. Each block needs one more for the system and one for barriers.
    return (sum(pl.cdiv(size, 1024) for size in sizes) + 2) * residents <= _SHARED_KIB


def filled(shape: tuple[int, ...], value: float, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def along_rows(values: Shaped[Array, " m"], shape: tuple[int, ...]) -> Shaped[Array, "m n"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, [0]), MATRIX)


def along_columns(values: Shaped[Array, " n"], shape: tuple[int, ...]) -> Shaped[Array, "m n"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, [1]), MATRIX)


def ceil_div(a: Scalar, b: Scalar) -> Array:
    """For values that are not negative, without the sign corrections of `//`."""
    return lax.div(a + b - 1, b)

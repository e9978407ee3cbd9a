"""What the tensor-core kernels share: operand buffers, and two steps Pallas cannot express.

`store_rows` and `split_nibbles` work on each thread's registers. The interpreter has no threads,
so each has a whole-array twin that runs there; only a run on a card checks the fast form.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector
from jaxtyping import Array, Int8, Int32, Shaped

from pallas_kernels.gpu.lanes import interpreting

plgpu: Any = mosaic_gpu
mgpu: Any = mosaic
Ref = Any
Scalar = Int32[Array, ""] | int

MULTIPROCESSORS = 132  # of an H100 SXM or H200
_SHARED_KIB = 228  # per multiprocessor
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
BYTE_MATRIX = plgpu.Layout.WGMMA_8BIT


def compiler_params(**options: Any) -> Any:
    # Lane semantics leave register layouts to the kernel, which `store_rows` relies on.
    lane = plgpu.LoweringSemantics.Lane
    return plgpu.CompilerParams(lowering_semantics=lane, reduction_scratch_bytes=0, **options)


def operand_buffer(shape: tuple[int, ...], dtype: DTypeLike, tile_bytes: int = 128) -> Any:
    """Shared memory as wgmma reads it: swizzled tiles of 8 rows, which a product takes whole."""
    tiling = plgpu.TilingTransform((8, tile_bytes // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(tile_bytes)))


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


def store_rows(
    target: Ref,
    value: Array,
    *,
    origin: tuple[Scalar, ...],
    rows: tuple[Scalar, Scalar],
    transposed: bool = False,
) -> None:
    """Lays `value` over global memory at `origin`, and writes rows[0] <= row < rows[1] of it.

    `value` is a MATRIX of 64 rows, transposed on the way if asked, or a PER_ROW vector.
    """
    scalars = [jnp.asarray(s, jnp.int32) for s in (*rows, *origin)]
    if interpreting():
        return _store_rows_as_arrays(target, value.T if transposed else value, *scalars)

    layout = MATRIX if value.ndim == 2 else PER_ROW
    argument_types = (plgpu.RefType(), layout, *[plgpu.Layout.WG_SPLAT(())] * len(scalars))

    @plgpu.inline_mgpu(arg_types=argument_types)
    def store(_: Any, target: Any, value: Any, *scalars: Any) -> None:
        _store_registers(target, value, transposed, *(s.registers.item() for s in scalars))

    store(target, value, *scalars)


def _store_registers(
    target: Any, value: Any, transposed: bool, low: Any, high: Any, top: Any, left: Any = None
) -> None:
    i32, index = ir.IntegerType.get_signless(32), ir.IndexType.get()

    def constant(n: int) -> Any:
        return arith.constant(i32, n)

    def plus(base: Any, n: int) -> Any:
        # Widened first, so that the constant folds into the store's address.
        return arith.addi(arith.index_cast(index, base), arith.constant(index, n))

    def if_kept(base: Any, n: int) -> Any:
        less = arith.cmpi(arith.CmpIPredicate.slt, constant(n), arith.subi(high, base))
        more = arith.cmpi(arith.CmpIPredicate.sge, constant(n), arith.subi(low, base))
        return mgpu.when(arith.andi(less, more))

    # A thread holds rows `down` and `down + 8`, and two of every eight columns from `across`.
    thread = arith.remui(mgpu.thread_idx(), constant(128))
    warp, lane = arith.divui(thread, constant(32)), arith.remui(thread, constant(32))
    down = arith.addi(arith.muli(warp, constant(16)), arith.divui(lane, constant(4)))
    across = arith.muli(arith.remui(lane, constant(4)), constant(2))
    pairs = value.registers.reshape(-1, 2)  # [eight columns, row]

    if transposed:
        row, column = arith.addi(top, across), arith.addi(left, down)
        for i, j in np.ndindex(len(pairs), 2):
            with if_kept(row, 8 * i + j):
                for half in range(2):
                    element = vector.extract(pairs[i, half], [], [j])
                    memref.store(element, target, [plus(row, 8 * i + j), plus(column, 8 * half)])
        return
    row = arith.addi(top, down)
    for half in range(2):
        with if_kept(row, 8 * half):
            for i, register in enumerate(pairs[:, half]):
                column = [] if left is None else [plus(arith.addi(left, across), 8 * i)]
                size = mgpu.bytewidth(register.type)
                vector.store(register, target, [plus(row, 8 * half), *column], alignment=size)


def _store_rows_as_arrays(
    target: Ref, value: Array, low: Array, high: Array, top: Array, *left: Array
) -> None:
    low = jnp.maximum(low, top)
    count = jnp.maximum(jnp.minimum(high, top + len(value)) - low, 0)
    columns = [pl.ds(start, value.shape[1]) for start in left]

    def store_piece(size: int) -> None:
        @pl.when(count & size != 0)
        def _() -> None:
            row = low + (count & (size - 1))
            target[pl.ds(row, size), *columns] = lax.dynamic_slice_in_dim(value, row - top, size)

    for bit in range(len(value).bit_length()):
        store_piece(1 << bit)


def split_nibbles(packed: Int8[Array, "m k"]) -> tuple[Int8[Array, "m k"], Int8[Array, "m k"]]:
    """Sixteen times the low and the high nibbles of a BYTE_MATRIX: three instructions for eight."""
    if interpreting():
        return packed << 4, packed & -16

    result = plgpu.ShapeDtypeStruct(packed.shape, jnp.int8, layout=BYTE_MATRIX)

    @plgpu.inline_mgpu(arg_types=(BYTE_MATRIX,), return_type=(result, result))
    def split(_: Any, packed: Any) -> tuple[Any, Any]:
        i32 = ir.IntegerType.get_signless(32)

        def top_nibbles(shift: int) -> Any:
            registers = np.empty_like(packed.registers)
            for at, register in np.ndenumerate(packed.registers):
                word = arith.shli(mgpu.utils.bitcast(register, i32), arith.constant(i32, shift))
                word = arith.andi(word, arith.constant(i32, ~0x0F0F0F0F))
                registers[at] = mgpu.utils.bitcast(word, register.type)
            return mgpu.FragmentedArray(
                _registers=registers, _layout=packed.layout, _is_signed=True
            )

        return top_nibbles(4), top_nibbles(0)

    return split(packed)

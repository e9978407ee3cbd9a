"""Steps that Pallas cannot express, written on each thread's registers.

The interpreter has no threads, so each has a whole-array twin that runs there. Only a run on a
card checks the register forms, which `moe-jax check` does with ragged sizes.
"""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, BFloat16, Int8, Int32

from pallas_kernels.gpu.lanes import ThreadMap
from pallas_kernels.gpu.warpgroup import BYTE_MATRIX, MATRIX, PER_ROW, Ref, Scalar, plgpu
from pallas_kernels.jax_private import FragmentedArray
from pallas_kernels.mode import interpreting

mgpu: Any = mosaic
SCALAR = plgpu.Layout.WG_SPLAT(())
_BITS_OF_136 = 0x4308  # in bfloat16

_ADD_LOWER = "shfl.sync.up.b32 other|exists, sum, {}, 0, -1; @exists add.s32 sum, sum, other;"
_LOWER_LANES = f""".reg .b32 sum, other; .reg .pred exists; mov.b32 sum, $1;
    {"".join(map(_ADD_LOWER.format, (1, 2, 4, 8, 16)))} sub.s32 $0, sum, $1;"""
_LAST_LANE = "shfl.sync.idx.b32 $0, $1, 31, 31, -1;"
_STORE_IF = """.reg .pred wanted; .reg .b64 to;
    setp.ne.s32 wanted, $3, 0; mad.wide.s32 to, $1, 4, $0; @wanted st.global.b32 [to], $2;"""


def ptx(code: str, *operands: Any, returns: bool = False) -> Any:
    """Emits instructions where they stand. $0 is the 32-bit result, if any; the operands follow."""
    words = [x if mgpu.bytewidth(x.type) == 8 else _word(x) for x in operands]
    constraints = ["=r"] * returns + ["l" if x.type.width == 64 else "r" for x in words]
    result = ir.Type.parse("i32" if returns else "!llvm.void")
    block = f"{{ {code} }}"
    return llvm.inline_asm(result, words, block, ",".join(constraints), has_side_effects=True)


def emit(code: str) -> None:
    """Instructions without operands, which mean nothing to the interpreter."""

    def instructions(_: Any) -> None:
        ptx(code)

    if not interpreting():
        plgpu.inline_mgpu()(instructions)()


def address(ref: Any) -> Any:
    """Of a buffer's first element: 32 bits in shared memory, and 64 in global memory."""
    bits = 32 if mgpu.utils.is_smem_ref(ref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(ref))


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
    argument_types = (plgpu.RefType(), layout, *[SCALAR] * len(scalars))

    @plgpu.inline_mgpu(arg_types=argument_types)
    def store(_: Any, target: Any, value: Any, *scalars: Any) -> None:
        _store_registers(target, value, transposed, *(s.registers.item() for s in scalars))

    store(target, value, *scalars)


def _constant(n: int) -> Any:
    return mgpu.c(n, ir.IntegerType.get_signless(32))


def _word(register: Any) -> Any:
    return mgpu.utils.bitcast(register, ir.IntegerType.get_signless(32))


def _bits(x: Any, low: int, count: int, *, times: int = 1) -> Any:
    field = arith.andi(arith.shrui(x, _constant(low)), _constant((1 << count) - 1))
    return arith.muli(field, _constant(times))


def _transpose_8x8(pair: Any) -> Any:
    instruction = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    word = _word(pair)
    moved = llvm.inline_asm(word.type, [word], instruction, "=r,r", has_side_effects=True)
    return mgpu.utils.bitcast(moved, pair.type)


def _join_neighbours(first: Any, second: Any, is_odd: Any) -> Any:
    """Even lanes get four adjacent values of `first`, and odd lanes four of `second`."""
    a, b = _word(first), _word(second)
    theirs = mgpu.utils.shfl_bfly(arith.select(is_odd, a, b), 1)
    words = arith.select(is_odd, theirs, a), arith.select(is_odd, b, theirs)
    return mgpu.utils.vector_concat([mgpu.utils.bitcast(word, first.type) for word in words])


def _spans(value: Any, transposed: bool) -> tuple[Any, Any, dict[int, list[tuple[int, Any]]]]:
    """A thread's first row and column, and by offset from them the vectors that it stores.

    In every case a warp's store fills whole 32-byte sectors.
    """
    # A thread holds rows `stripe + down` and 8 below, and two of every 8 columns from `across`.
    # Its number is read here, or LLVM would work out the addresses early and run out of registers.
    thread = ptx("mov.u32 $0, %tid.x;", returns=True)
    stripe, down = _bits(thread, 5, 2, times=16), _bits(thread, 2, 3)
    across = _bits(thread, 0, 2, times=2)
    pairs = value.registers.reshape(-1, 2)  # [8 columns, upper or lower row]

    if mgpu.bytewidth(value.mlir_dtype) == 4 and transposed:
        singles = {
            8 * i + j: [
                (8 * h, mgpu.utils.vector_slice(pairs[i, h], slice(j, j + 1))) for h in (0, 1)
            ]
            for i, j in np.ndindex(len(pairs), 2)
        }
        return across, arith.addi(stripe, down), singles
    if mgpu.bytewidth(value.mlir_dtype) == 4:
        rows = {8 * h: [(8 * i, pair) for i, pair in enumerate(pairs[:, h])] for h in (0, 1)}
        return arith.addi(stripe, down), across, rows

    is_odd = arith.cmpi(arith.CmpIPredicate.ne, _bits(thread, 0, 1), _constant(0))
    across = arith.addi(_bits(thread, 0, 1, times=8), _bits(thread, 1, 1, times=4))
    if transposed:
        fours = [_join_neighbours(_transpose_8x8(a), _transpose_8x8(b), is_odd) for a, b in pairs]
        return down, arith.addi(stripe, across), {8 * i: [(0, v)] for i, v in enumerate(fours)}
    columns = range(0, len(pairs), 2)
    rows = {
        8 * h: [(8 * i, _join_neighbours(pairs[i, h], pairs[i + 1, h], is_odd)) for i in columns]
        for h in (0, 1)
    }
    return arith.addi(stripe, down), across, rows


def _store_registers(
    target: Any, value: Any, transposed: bool, low: Any, high: Any, top: Any, left: Any = None
) -> None:
    def plus(base: Any, offset: int) -> Any:
        # Widened first, so that the constant folds into the store's address.
        index = ir.IndexType.get()
        return arith.addi(arith.index_cast(index, base), mgpu.c(offset, index))

    row, column, spans = _spans(value, transposed)
    row = arith.addi(top, row)
    for down, vectors in spans.items():
        above = arith.cmpi(arith.CmpIPredicate.slt, _constant(down), arith.subi(high, row))
        below = arith.cmpi(arith.CmpIPredicate.sge, _constant(down), arith.subi(low, row))
        with mgpu.when(arith.andi(above, below)):
            for across, values in vectors:
                columns = [] if left is None else [plus(arith.addi(left, column), across)]
                size = mgpu.bytewidth(values.type)
                vector.store(values, target, [plus(row, down), *columns], alignment=size)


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


def _elements(register: Any) -> list[Any]:
    return [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def sums_before(x: Int32[Array, "warps n"], threads: ThreadMap) -> Int32[Array, "warps n"]:
    """The sum of the elements to the left of each. A row lies across the lanes of one warp."""
    if interpreting():
        return jnp.cumsum(x, axis=1) - x

    result = plgpu.ShapeDtypeStruct(x.shape, jnp.int32, layout=threads.layout)

    @plgpu.inline_mgpu(arg_types=(threads.layout,), return_type=result)
    def scan(_: Any, x: Any) -> Any:
        registers, earlier = np.empty_like(x.registers), _constant(0)
        for at, register in np.ndenumerate(x.registers):
            *within, own = itertools.accumulate(_elements(register), arith.addi)
            first = arith.addi(earlier, ptx(_LOWER_LANES, own, returns=True))
            sums = [first, *(arith.addi(first, partial) for partial in within)]
            registers[at] = vector.from_elements(register.type, sums)
            earlier = ptx(_LAST_LANE, arith.addi(first, own), returns=True)
        return FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=True)

    return scan(x)


def store_where(
    target: Ref,
    places: Int32[Array, "m n"],
    values: Int32[Array, "m n"],
    wanted: Int32[Array, "m n"],
    threads: ThreadMap,
) -> None:
    """Scatters into a vector in global memory the values whose `wanted` is not zero."""
    if interpreting():
        places = jnp.where(wanted != 0, places, target.shape[0])
        target[...] = target[...].at[places].set(values, mode="drop")
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[threads.layout] * 3))
    def scatter(_: Any, target: Any, *arrays: Any) -> None:
        start = address(target)
        for registers in zip(*(x.registers.flat for x in arrays), strict=True):
            for operands in zip(*map(_elements, registers), strict=True):
                ptx(_STORE_IF, start, *operands)

    scatter(target, places, values, wanted)


def split_nibbles(packed: Int8[Array, "m k"]) -> tuple[Int8[Array, "m k"], Int8[Array, "m k"]]:
    """Sixteen times the low and the high nibbles of a BYTE_MATRIX: three instructions for eight."""
    if interpreting():
        return packed << 4, packed & -16

    result = plgpu.ShapeDtypeStruct(packed.shape, jnp.int8, layout=BYTE_MATRIX)

    @plgpu.inline_mgpu(arg_types=(BYTE_MATRIX,), return_type=(result, result))
    def split(_: Any, packed: Any) -> tuple[Any, Any]:
        def top_nibbles(shift: int) -> Any:
            registers = np.empty_like(packed.registers)
            for at, register in np.ndenumerate(packed.registers):
                word = arith.shli(_word(register), _constant(shift))
                word = arith.andi(word, _constant(~0x0F0F0F0F))
                registers[at] = mgpu.utils.bitcast(word, register.type)
            return FragmentedArray(_registers=registers, _layout=packed.layout, _is_signed=True)

        return top_nibbles(4), top_nibbles(0)

    return split(packed)


def nibbles_as_floats(packed: Int8[Array, "m k"], nibble: Scalar) -> BFloat16[Array, "m k"]:
    """The low (0) or the high (1) nibbles of a MATRIX, without a conversion instruction.

    The last bit of a bfloat16 128 counts ones. A nibble with its sign flipped is the code plus 8,
    so laid over those bits it gives the code plus 136.
    """
    shift = jnp.asarray(4 * nibble, jnp.int32)
    if interpreting():
        bits = (packed >> shift.astype(jnp.int8) & 0xF).astype(jnp.int16) ^ _BITS_OF_136
        return lax.bitcast_convert_type(bits, jnp.bfloat16) - 136

    result = plgpu.ShapeDtypeStruct(packed.shape, jnp.bfloat16, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX, SCALAR), return_type=result)
    def biased(_: Any, packed: Any, shift: Any) -> Any:
        registers, word = np.empty_like(packed.registers), ir.IntegerType.get_signless(32)
        for at, pair in np.ndenumerate(packed.registers):
            both = arith.extui(word, mgpu.utils.bitcast(pair, ir.IntegerType.get_signless(16)))
            apart: Any = llvm.inline_asm(word, [both], "prmt.b32 $0, $1, 0, 0x4140;", "=r,r")
            nibbles = arith.andi(arith.shrui(apart, shift.registers.item()), _constant(0x000F000F))
            bits = arith.xori(nibbles, _constant(_BITS_OF_136 * 0x10001))
            registers[at] = mgpu.utils.bitcast(bits, ir.VectorType.get((2,), ir.BF16Type.get()))
        return FragmentedArray(_registers=registers, _layout=packed.layout, _is_signed=None)

    return biased(packed, shift) - 136


def end_basic_block() -> None:
    """A branch that is always taken, and does nothing.

    If a basic block has three products whose operands are computed while the one before runs,
    ptxas serializes every product of the kernel, with warning C7513.
    """
    branch = """.reg .pred taken; .reg .b32 blocks;
        mov.u32 blocks, %nctaid.x; setp.ne.b32 taken, blocks, 0;
        @taken bra.uni NEXT; fence.proxy.async.shared::cta; NEXT:"""
    emit(branch)

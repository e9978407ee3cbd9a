"""Copies scattered rows of global memory into a tensor-core operand, without registers.

Hopper's TMA cannot gather, so each thread starts copies of 16 bytes with `cp.async`. Eight threads
cover a cache line. As in `registers.py`, the interpreter runs a whole-array twin.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.gpu.lanes import WARPS, ThreadMap
from pallas_kernels.gpu.registers import SCALAR, address, emit, ptx
from pallas_kernels.gpu.warpgroup import Ref, operand_transforms, plgpu
from pallas_kernels.mode import interpreting

ROW_NUMBERS = ThreadMap((WARPS,), (16,))  # of 64 rows: one register, and two lanes for each row
LINE = 128  # bytes
# From jax 0.12, inline code counts as writing to its references unless it says otherwise.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()

# Operands: the target, the source, this thread's row number, and how many rows count.
_THREAD = """
    .reg .b32 thread, part, row, number, size, to, t; .reg .b64 from; .reg .pred counts;
    mov.u32 thread, %tid.x; and.b32 thread, thread, 127;"""

_SINGLE_WORDS = f"""{_THREAD}
    shr.u32 row, thread, 1;
    setp.lt.s32 counts, row, $3; selp.b32 size, 4, 0, counts;
    mad.wide.u32 from, $2, 4, $1; mad.lo.u32 to, row, 4, $0;
    and.b32 t, thread, 1; setp.eq.u32 counts, t, 0;
    @counts cp.async.ca.shared.global [to], [from], 4, size;"""


def _swizzled_rows(row_bytes: int, tile_bytes: int) -> str:
    """A warp copies its 16 rows four at a time, into tiles of 8 rows of `tile_bytes`."""
    parts = tile_bytes // 16
    code = f"""{_THREAD} .reg .b32 across;
        and.b32 part, thread, 7;
        shr.u32 t, part, {parts.bit_length() - 1}; mul.lo.u32 across, t, {8 * tile_bytes};
        and.b32 t, part, {parts - 1}; mad.lo.u32 across, t, 16, across;"""
    for first in range(0, 16, 4):
        code += f"""
            bfe.u32 row, thread, 3, 2; add.u32 row, row, {first};
            shl.b32 t, row, 1; shfl.sync.idx.b32 number, $2, t, 31, -1;
            shr.u32 t, thread, 5; mad.lo.u32 row, t, 16, row;
            setp.lt.s32 counts, row, $3; selp.b32 size, 16, 0, counts;
            mad.wide.u32 from, number, {row_bytes}, $1; mad.wide.u32 from, part, 16, from;

            shr.u32 t, row, 3; mad.lo.u32 to, t, {8 * row_bytes}, across;
            and.b32 t, row, 7; mad.lo.u32 to, t, {tile_bytes}, to;
            shr.u32 t, to, 3; and.b32 t, t, {tile_bytes - 16}; xor.b32 to, to, t;
            add.u32 to, to, $0;"""
        for left in range(0, row_bytes, LINE):
            code += f"cp.async.cg.shared.global [to+{8 * left}], [from+{left}], 16, size;"
    return code


def gather_rows(
    source: Ref, numbers: Int32[Array, "64"], count: Array, target: Ref, tile_bytes: int = LINE
) -> None:
    """Starts to copy the rows with the first `count` of these numbers. The others become zero.

    `target` is an `operand_buffer` whose rows are whole lines, or a vector of 32-bit values.
    """
    if interpreting():
        rows = source[...].at[numbers].get(mode="fill", wrap_negative_indices=False)
        target[...] = jnp.where(jnp.arange(len(numbers)) < count, rows.T, 0).T
        return

    code, transforms = _SINGLE_WORDS, ()
    if len(target.shape) == 2:
        code = _swizzled_rows(target.shape[1] * target.dtype.itemsize, tile_bytes)
        transforms = operand_transforms(target.dtype, tile_bytes)
    types = (plgpu.RefType(transforms), _READ_ONLY, ROW_NUMBERS.layout, SCALAR)

    @plgpu.inline_mgpu(arg_types=types)
    def start(_: Any, target: Any, source: Any, *values: Any) -> None:
        ptx(code, address(target), address(source), *(x.registers.item() for x in values))

    start(target, source, numbers, count)


def end_group() -> None:
    """The gathers since the last call form a group, which may be empty."""
    emit("cp.async.commit_group;")


def finish_earlier_groups() -> None:
    """Waits for all but the last group. Tensor cores see the rows after a `commit_smem`."""
    emit("cp.async.wait_group 1;")

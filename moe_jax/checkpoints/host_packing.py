"""Reads a quantized weight straight into the CPU kernels' layout, on every core.

Rows go from the file to their place in pieces that stay in the processor's cache. Nothing is
compiled, and JAX adopts the result without a copy.
"""

import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from moe_jax.checkpoints.sources import Source, row_widths
from moe_jax.checkpoints.weights import Part, Role, StoredWeight
from moe_jax.native import host_memory, limits, packing
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Format
from moe_jax.quant.layouts.cpu import PANEL

_BITS = {"int8": 8, "int4": 4, "fp8": 8}
_PIECE_VALUES = 1 << 19
_MAX_THREADS = 8  # More would only queue for Python's lock.


def packed(weight: StoredWeight, source: Source, wanted: Format, shapes: QArray) -> QArray:
    """The weight in the format `wanted`. `shapes` describes the result."""
    result = jax.tree.map(lambda leaf: host_memory.empty(leaf.shape, leaf.dtype), shapes)
    codes, scales = (leaf.reshape(-1, *leaf.shape[-3:]) for leaf in jax.tree.leaves(result))
    bits, (inputs, outputs) = _BITS[wanted.kind], shapes.shape[-2:]

    def write(rows: tuple[np.ndarray, ...], matrix: int, column: int) -> None:
        packing.pack_rows(rows[0], bits, codes[matrix], column)
        packing.pack_rows(rows[1], 8 * scales.itemsize, scales[matrix], column)

    def convert(pieces: list[tuple[Part, int, int]]) -> None:
        for part, matrix, column in pieces:
            write(_plain_rows(part, source, weight.stored, wanted), matrix, column)

    # Each thread takes a run of pieces, so that two seldom fault on the same huge page.
    pieces = list(_pieces(weight))
    threads = min(limits.cpu_count(), _MAX_THREADS)
    run = -(-len(pieces) // threads)
    with ThreadPoolExecutor(threads) as pool:
        starts = range(run, len(pieces), run)
        others = [pool.submit(convert, pieces[start : start + run]) for start in starts]
        convert(pieces[:run])
        for other in others:
            other.result()

    if spare := -outputs % PANEL:
        width, groups = row_widths(wanted, inputs)
        zeros = np.zeros((spare, width), codes.dtype), np.zeros((spare, groups), scales.dtype)
        for matrix in range(len(codes)):
            write(zeros, matrix, outputs)
    return jax.device_put(result)


def _plain_rows(
    part: Part, source: Source, stored: Format | None, wanted: Format
) -> tuple[np.ndarray, ...]:
    """Codes and scales in the wanted format and the plain layout."""
    inputs = part.shape[-1]
    if stored == wanted:
        return tuple(jax.tree.leaves(part.read(source, stored)))
    if stored is None or stored.kind == "int4":
        values = part.read(source)
    else:
        codes, scales = jax.tree.leaves(part.read(source, stored))
        values = packing.dequantize_rows(codes, scales, stored.group_size or inputs)
    return packing.quantize_rows(values, _BITS[wanted.kind], wanted.group_size or inputs)


def _pieces(weight: StoredWeight) -> Iterator[tuple[Part, int, int]]:
    """Runs of a part's rows, each with the matrix and the column where it goes."""
    column = 0
    for index, part in enumerate(weight.parts):
        matrix, column = (index, 0) if weight.role is Role.EXPERTS else (0, column)
        rows = part.rows or range(math.prod(part.shape[:-1]))
        step = max(_PIECE_VALUES // part.shape[-1] // PANEL, 1) * PANEL
        for start in range(0, len(rows), step):
            yield dataclasses.replace(part, rows=rows[start : start + step]), matrix, column + start
        column += len(rows)

"""Reads a program that was compiled for a GPU."""

import math
import re

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (\w+)\[([\d,]*)\](\S*) ([\w-]+)\((.*)", re.M)


def loops(compiled):
    """Each loop's number of iterations, or None if that depends on data and the host must wait."""
    lines = re.findall(r" while\(.*", compiled.as_text())
    counts = (re.search(r'known_trip_count":\{"n":"(\d+)', line) for line in lines)
    return [count and int(count[1]) for count in counts]


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def _instructions(compiled):
    for name, dtype, sizes, layout, opcode, rest in _INSTRUCTION.findall(compiled.as_text()):
        yield name, dtype, tuple(int(n) for n in sizes.split(",") if n), layout, opcode, rest


def products(compiled):
    """Each matrix product's operand type, depth and number of multiply-adds."""
    types = {name: (dtype, shape) for name, dtype, shape, *_ in _instructions(compiled)}
    found = []
    for _, _, shape, _, opcode, rest in _instructions(compiled):
        if opcode == "dot":
            dtype, left = types[rest.split(",")[0]]
            axes = re.search(r"lhs_contracting_dims=\{([\d,]*)", rest)[1].split(",")
            depth = math.prod(left[int(axis)] for axis in axes)
            dtype = "bf16" if "algorithm=dot_bf16_bf16_f32" in rest else dtype
            found.append((dtype, depth, depth * math.prod(shape)))
    return found


def large_reductions(compiled, least):
    """The number of terms of each, and whether it sums along the axis that is contiguous."""
    shapes = {name: shape for name, _, shape, *_ in _instructions(compiled)}
    found = []
    for *_, opcode, rest in _instructions(compiled):
        if opcode == "reduce" and math.prod(terms := shapes[rest.split(",")[0]]) >= least:
            axes = re.search(r"dimensions=\{([\d,]*)", rest)[1].split(",")
            found.append((math.prod(terms), str(len(terms) - 1) in axes))
    return found

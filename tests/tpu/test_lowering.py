"""Lowers the kernels to Mosaic's dialect at real sizes, which needs neither a TPU nor libtpu.

That catches unsupported primitives and block shapes. What only the compiler would reject, such as
an unaligned load, is left to test_compile.py.
"""

import functools
import itertools
import math
import re

import jax
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params

from moe_jax.ops.backends import tpu
from moe_jax.ops.core.explain import trace_calls
from pallas_kernels.tpu import common
from tests.tpu import cases

pytestmark = [pytest.mark.pallas, pytest.mark.usefixtures("every_tpu_kernel")]
CHIPS = {
    "v5p": ("TPU v5p", 2),
    "v6e": ("TPU v6 lite", 1),
    "7x": ("TPU7x", 1),
    "v5e": ("TPU v5 lite", 1),
}


def attention(op, **options):
    step, *args = cases.step_of(op, **options)
    return step, args, {op}


CASES = {
    **cases.CASES,
    **cases.RARER,
    **{f"compression of {n}": functools.partial(cases.compression, n) for n in (192, 128)},
    **{f"{op} decode": functools.partial(attention, op) for op in cases.OPS},
    **{
        f"{op} with {' and '.join(options)}": functools.partial(attention, op, **options)
        for _, op, options in cases.OTHER_ATTENTION
    },
}


def on(chip):
    device = jax.sharding.AbstractDevice(*CHIPS[chip], "tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def launches_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from launches_in(inner)


def launches(fn, args):
    for call in trace_calls(fn, *args):
        if kernel := tpu.kernel(call.op.name):
            run = functools.partial(kernel.run, tiles={}, **call.options)
            yield from launches_in(jax.make_jaxpr(run)(*call.operands).jaxpr)


def vmem_bytes(launch):
    """Two buffers for each block and one for scratch memory, all padded to whole registers."""

    def size(ref):
        if ref.memory_space not in (pl.MemorySpace.DEFAULT, pltpu.VMEM):
            return 0
        *outer, rows, lanes = (1, 1, *ref.shape)
        row_bytes = common.round_up(rows * ref.dtype.itemsize, 4 * min(rows, common.SUBLANES))
        return math.prod(outer) * row_bytes * common.round_up(lanes, common.LANES)

    grid, refs = launch["grid_mapping"], [v.aval for v in launch["jaxpr"].invars]
    return 2 * sum(map(size, refs[grid.slice_block_ops])) + sum(
        map(size, refs[grid.slice_scratch_ops])
    )


# Chips differ little before the compiler, so they take turns.
@pytest.mark.parametrize(("case", "chip"), list(zip(CASES, itertools.cycle(CHIPS))))
def test_the_kernels_lower_and_their_buffers_fit_vmem(case, chip):
    fn, args, kernels = CASES[case]()
    with on(chip):
        text = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
        sizes = [vmem_bytes(launch) for launch in launches(fn, args)]
    assert set(re.findall(r'kernel_name = "(\w+)"', text)) == kernels
    assert 0 < max(sizes) <= common.VMEM_BUDGET

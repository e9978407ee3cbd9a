"""The interpreter must run what the kernels use, and must notice each missing wait."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.ops import backends
from tests.gpu.running import MARKS

pytestmark = [*MARKS, pytest.mark.essential]

TILE = (64, 64)


def two_products(a, b, *, omit=None):
    """Each of two warpgroups computes a @ b[0] + 2a @ b[1], refilling one buffer in between."""

    def body(a_ref, b_ref, out_ref, a_smem, b_smem, filled):
        group = lax.axis_index("group")
        left, right, barrier = a_smem.at[group], b_smem.at[group], filled.at[group]
        a_registers = plgpu.load(a_ref, layout=plgpu.Layout.WGMMA, optimized=False)
        left[...] = a_registers
        if omit != "commit_smem":
            plgpu.commit_smem()

        def accumulate(total):
            plgpu.copy_gmem_to_smem(b_ref.at[0], right, barrier)
            plgpu.barrier_wait(barrier)
            plgpu.wgmma(total, left, right)
            plgpu.wgmma_wait(1 if omit == "wgmma_wait" else 0)
            plgpu.copy_gmem_to_smem(b_ref.at[1], right, barrier)
            if omit != "barrier_wait":
                plgpu.barrier_wait(barrier)
            plgpu.wgmma(total, 2 * a_registers, right)
            if omit == "barrier_wait":
                plgpu.barrier_wait(barrier)

        out_ref[group] = pl.run_state(accumulate)(plgpu.ACC.init(jnp.zeros(TILE, jnp.float32)))

    tiled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    buffer = plgpu.SMEM((2, *TILE), jnp.bfloat16, transforms=tiled)
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((2, *TILE), jnp.float32),
        scratch_types=[buffer, buffer, plgpu.Barrier(num_barriers=2)],
        num_threads=2,
        thread_name="group",
    )(a, b)


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    yield rng.integers(-4, 5, TILE), rng.integers(-4, 5, (2, *TILE))
    backends.load_interpreter("hopper").finish()


def run(operands, omit=None):
    """The kernel runs once JAX is as it was, and must still be checked."""
    operands = [x.astype(jnp.bfloat16) for x in operands]
    with backends.load_interpreter("hopper").interpret_mode():
        kernel = jax.jit(lambda a, b: two_products(a, b, omit=omit)).lower(*operands)
    return np.asarray(kernel.compile()(*operands))


def test_left_operand_in_registers_in_two_warpgroups(operands):
    a, b = operands
    np.testing.assert_array_equal(run(operands), np.stack([a @ b[0] + 2 * a @ b[1]] * 2))


@pytest.mark.parametrize("omit", ["commit_smem", "wgmma_wait", "barrier_wait"])
def test_missing_synchronization_is_a_race(operands, omit):
    with pytest.raises(Exception, match="RACE DETECTED"):
        run(operands, omit)

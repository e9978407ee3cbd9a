"""Paths of the Hopper routing kernels that only sizes beyond the shared suites' reach."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.ops import backends
from moe_jax.ops.core.choice import interpreting
from tests.gpu.running import MARKS

pytestmark = MARKS


def both(op, *args, **options):
    with interpreting("hopper"):
        actual = jax.block_until_ready(op(*args, implementation="pallas", **options))
    return actual, op(*args, implementation="reference", **options)


@pytest.mark.parametrize(
    ("tokens", "top_k", "num_experts"),
    [(151, 7, 257), (600, 7, 5)],
    ids=["overlapping last tiles", "several chunks"],
)
def test_plan_is_a_stable_sort(tokens, top_k, num_experts):
    from pallas_kernels.gpu.dispatch import plan

    experts = np.random.default_rng(0).integers(-1, num_experts + 1, (tokens, top_k), np.int32)
    with backends.load_interpreter("hopper").interpret_mode():
        positions, sizes = jax.jit(lambda ids: plan(ids, num_experts))(experts)
    ids = np.where(experts < 0, num_experts, experts).ravel()
    rows = ids.argsort(kind="stable").argsort()
    np.testing.assert_array_equal(positions.ravel(), np.where(ids == num_experts, ~rows, rows))
    np.testing.assert_array_equal(sizes, np.bincount(ids, minlength=num_experts)[:num_experts])


@pytest.mark.parametrize(
    ("width", "group_size", "dtype"),
    [(30000, None, "float32"), (2048, 128, "bfloat16"), (10944, 128, "bfloat16")],
    ids=["read twice", "shared among blocks", "short last group"],
)
def test_long_rows_quantize_bit_for_bit(width, group_size, dtype):
    x = np.random.default_rng(0).normal(size=(3, width))
    x[0, :200], x[1, -1], x[2, 0] = 0, np.nan, np.inf
    experts = np.int32([[1, 0], [-1, 1], [0, 2]])
    options = {"quantize": "int8", "group_size": group_size}
    actual, expected = both(mj.dispatch, jnp.asarray(x, dtype), experts, 2, **options)
    chex.assert_trees_all_equal(actual, expected)


def test_route_of_tokens_that_do_not_fill_the_last_block():
    logits = np.random.default_rng(0).integers(-8, 8, (259, 160)).astype(np.float32)  # many ties
    options = {"scoring": "softmax", "num_groups": 8, "top_groups": 3, "group_score": "max"}
    actual, expected = both(mj.route, logits, 6, **options)
    np.testing.assert_array_equal(actual.experts, expected.experts)
    np.testing.assert_allclose(actual.weights, expected.weights, rtol=1e-5)

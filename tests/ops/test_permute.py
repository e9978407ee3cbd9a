import jax
import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import moe_jax as mj
from tests.ops.harness import FLOATS, normal, random_routing


def widen(column):
    return np.tile(np.array(column, np.float32)[:, None], 128)


def test_rows_are_ordered_by_expert_then_token_then_slot(every):
    moved = every(mj.dispatch, widen([1, 2, 3]), np.array([[2, 0], [0, 0], [7, 2]]), 3)
    np.testing.assert_array_equal(moved.rows, widen([1, 2, 2, 1, 3, 0]))
    assert moved.group_sizes.tolist() == [3, 0, 2]
    assert moved.positions.tolist() == [[3, 0], [1, 2], [-1, 4]]


def test_padding_reaches_no_expert(every):
    moved = every(mj.dispatch, widen([1, 2, np.nan, np.nan]), np.array([[0], [2], [-1], [-1]]), 3)
    assert moved.group_sizes.tolist() == [1, 0, 1]
    np.testing.assert_array_equal(moved.rows, widen([1, 2, 0, 0]))


def test_skipped_slots_add_nothing(every):
    moved = mj.Dispatch(None, np.array([1, 0, 1]), np.array([[0], [1], [-1], [-1]]))
    weights = np.array([[1], [1], [np.nan], [1]], np.float32)
    out = every(mj.combine, widen([10, 2000, np.nan, np.inf]), moved, weights)
    np.testing.assert_array_equal(out, widen([10, 2000, 0, 0]))


@pytest.mark.essential
def test_combine_rounds_once(every):
    y = widen([256, 1, 1, -256]).astype(jax.numpy.bfloat16)
    moved = mj.Dispatch(None, np.array([4]), np.array([[0, 1, 2, 3]]))
    np.testing.assert_array_equal(every(mj.combine, y, moved, np.ones((1, 4))), widen([2]))


def test_wide_ids_do_not_wrap_into_range():
    experts = np.array([[2**32, 2**32 + 1, -(2**32), 1]], np.int64)
    assert mj.dispatch(widen([1]), experts, 2).group_sizes.tolist() == [0, 1]


@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.essential
def test_quantizing_dispatch(run, group_size):
    x, experts = normal(0, 7, 256, dtype="bfloat16"), random_routing(1, 7, 3, 5).experts
    x[1], x[2, 200] = 0, np.nan
    run.check(mj.dispatch, x, experts, 5, quantize="int8", group_size=group_size)


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_quantized_rows_stay_quantized(run, kind):
    x = mj.quantize(normal(0, 3, 31), kind, axis=-1, group_size=16)
    moved = run.check(mj.dispatch, x, random_routing(1, 3, 2, 5).experts, 5)
    assert (moved.rows.kind, moved.rows.shape) == (kind, (6, 31))


def test_combine_matches(run):
    routing = random_routing(1, 9, 3, 5)
    moved = mj.dispatch(normal(0, 9, 1), routing.experts, 5)
    run.check(mj.combine, normal(2, 27, 384, dtype="bfloat16"), moved, routing.weights)


@seed(0)
@given(
    tokens=st.integers(1, 70),
    hidden=st.integers(1, 150),
    top_k=st.integers(1, 5),
    num_experts=st.integers(1, 40),
    dtype=st.sampled_from(FLOATS),
)
def test_odd_shapes(quick, tokens, hidden, top_k, num_experts, dtype):
    routing = random_routing(1, tokens, top_k, num_experts)
    x = normal(0, tokens, hidden, dtype=dtype)
    moved = quick.check(mj.dispatch, x, routing.experts, num_experts)
    quick.check(mj.combine, normal(2, tokens * top_k, hidden, dtype=dtype), moved, routing.weights)

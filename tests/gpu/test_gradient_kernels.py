"""The Hopper kernels that widen their weights, and those of the products' gradients.

Operands are exact in bfloat16 where that allows comparing to the last bit. Three blocks share the
work, so that each wraps its ring and takes several tiles.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.ops.core.apply import apply
from moe_jax.ops.product_gradients import (
    MOE_FFN_BACKWARD,
    MOE_FFN_KEEPING,
    TRANSPOSED_MATMUL,
    WEIGHT_GRADIENT,
    grouped,
)
from moe_jax.quant import Adapted
from moe_jax.quant.layouts import Format
from moe_jax.quant.qarray import encode
from tests.gpu.running import MARKS, check, run
from tests.ops.harness import TOLERANCE, as_float32, assert_close, normal, random_routing, weight

pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")]

transposed = functools.partial(apply, grouped(TRANSPOSED_MATMUL), out_dtype=jnp.bfloat16)
outer = functools.partial(apply, grouped(WEIGHT_GRADIENT), out_dtype=jnp.bfloat16)


def rounded(x):
    return np.asarray(mj.dequantize(x)).astype(jnp.bfloat16)


@pytest.mark.parametrize(
    ("kind", "group_size", "scale_dtype"),
    [
        pytest.param("int4", 32, "bfloat16", marks=pytest.mark.essential),
        ("int8", 64, "float32"),
        pytest.param("fp8", 128, "float32", marks=pytest.mark.essential),
    ],
)
def test_widening_rounds_each_weight_once(kind, group_size, scale_dtype):
    w = weight(1, 3, 416, 136, kind=kind, group_size=group_size)
    w = encode(w.codes, w.scales, Format(kind, -2, group_size, scale_dtype))
    x, sizes = normal(0, 14, 416, dtype="bfloat16"), np.int32([3, 0, 9])
    x[5, 400], x[12:] = np.nan, np.inf
    y = run(mj.grouped_matmul, x, run.pack(w), sizes, activation_group=32, out_dtype="float32")
    options = {"out_dtype": "float32", "implementation": "reference"}
    assert_close(y, mj.grouped_matmul(x, rounded(w), sizes, **options))


@pytest.mark.parametrize(
    ("kind", "group_size"),
    [
        ("bfloat16", None),
        pytest.param("int4", 32, marks=pytest.mark.essential),
        ("fp8", 256),
    ],
)
def test_transposed_product_of_ragged_groups(kind, group_size):
    sizes, dy = np.int32([3, 0, 18]), normal(0, 26, 136, dtype="bfloat16")
    dy[4], dy[21:] = np.nan, np.nan
    w = weight(1, 3, 416, 136, kind=kind, group_size=group_size)
    w = jax.tree.map(lambda x: x if x.dtype == jnp.int8 else jnp.asarray(x).at[1].set(np.nan), w)
    check(transposed, dy, run.pack(w), sizes, tiles={"rows": 32})


def test_transposed_product_split_along_its_sum():
    dy, w = normal(0, 5, 300), weight(1, 70, 300, kind="int8")
    dense = functools.partial(apply, TRANSPOSED_MATMUL, out_dtype=jnp.bfloat16)
    check(dense, dy, w, None, tiles={"splits": 2})


@pytest.mark.parametrize(
    ("sizes", "rows", "columns"),
    [
        pytest.param([3, 0, 130, 2], 141, 256, marks=pytest.mark.essential),
        ([8, -5, 2**31 - 1], 13, 128),
    ],
)
def test_weight_gradient_of_ragged_groups(sizes, rows, columns):
    """Small integers, so that one row too many or too few shows."""
    rng, used = np.random.default_rng(0), min(sum(sizes), rows)
    x, dy = (rng.integers(-1, 2, (rows, n)).astype(jnp.bfloat16) for n in (136, columns + 8))
    x[1], dy[2], x[used:], dy[used:] = np.nan, np.inf, np.nan, np.nan
    actual = check(outer, x, dy, np.int32(sizes), tiles={"columns": columns})
    expected = outer(x, dy, np.int32(sizes), implementation="reference")
    np.testing.assert_array_equal(as_float32(actual), as_float32(expected))
    assert np.isfinite(as_float32(actual)[1:]).all()


@pytest.mark.lengthy
def test_moe_ffn_s_training_ops_with_adapters_on_frozen_weights():
    x, dy = (normal(i, 6, 64, dtype="bfloat16") for i in range(2))
    routing = random_routing(0, 6, 2, 2)
    gate, up = (run.pack(weight(i, 2, 64, 64, kind="fp8")) for i in range(2))
    adapted = Adapted(gate, weight(2, 2, 64, 4), weight(3, 2, 4, 64), 0.5)
    tokens = x, routing.experts, routing.weights
    stacks = adapted, up, weight(4, 2, 64, 64, kind="bfloat16")
    keeping, backward = (functools.partial(apply, op) for op in (MOE_FFN_KEEPING, MOE_FFN_BACKWARD))
    _, kept = run.check(keeping, *tokens, *stacks, activation_group=None)
    options = {"wanted": ((False, True), (False, False), (True, False)), "activation_group": None}
    run.check(backward, *tokens, kept, dy, *stacks, tolerance=TOLERANCE["bfloat16"], **options)


def test_moe_ffn_in_the_format_that_load_gives():
    stacks = [run.pack(weight(i, 2, 64, 64, kind="int8", group_size=32)) for i in range(3)]
    x, routing = normal(3, 6, 64, dtype="bfloat16"), random_routing(0, 6, 2, 2)
    y = run(mj.moe_ffn, x, routing, *stacks, activation_group=32)
    assert_close(y, mj.moe_ffn(x, routing, *map(rounded, stacks), implementation="reference"))


def test_a_gradient_that_the_kernel_refuses_is_still_computed():
    x, w = normal(0, 3, 128), weight(1, 128, 64, kind="int8")

    def gradient(x, implementation):
        return jax.grad(lambda x: mj.matmul(x, w, implementation=implementation).sum())(x)

    with run.context():
        forward, backward = mj.explain(gradient, x, "pallas")
    assert (forward.implementation, backward.op) == ("pallas", "transposed_matmul")
    assert backward.implementation != "pallas"
    run.check(gradient, x)

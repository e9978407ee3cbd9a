"""The kernels of training on every instruction set, at sizes that end inside every kind of tile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.quant import Adapted
from tests.native.harness import WILD, assert_matches_reference, normal, weights
from tests.ops.harness import TOLERANCE


def with_gradients(op):
    """The op's result, and the gradients of the floats among its operands but the last."""

    def run(*operands, implementation):
        *operands, dy = operands
        y, pull_back = jax.vjp(functools.partial(op, implementation=implementation), *operands)
        leaves = jax.tree.leaves(pull_back(dy), is_leaf=lambda x: isinstance(x, mj.QArray))
        return y, [x for x in leaves if isinstance(x, jax.Array)]

    return run


def with_adapter(rng, w, rank):
    *stack, inputs, outputs = w.shape
    a, b = normal(rng, (*stack, inputs, rank)), normal(rng, (*stack, rank, outputs))
    return Adapted(w, a / inputs**0.5, b, 0.5)


@pytest.mark.parametrize(
    ("dtype", "kind", "group_size", "inputs", "outputs"),
    [
        ("float32", "float32", None, 275, 35),
        ("bfloat16", "bfloat16", None, 35, 531),
        ("float16", "float16", None, 3, 17),
        ("float32", "int8", 32, 275, 35),
        ("bfloat16", "int4", 7, 45, 270),
        ("float32", "fp8", 6, 37, 21),
    ],
)
def test_grouped_products(dtype, kind, group_size, inputs, outputs):
    rng = np.random.default_rng(0)
    sizes = np.array([3, 0, WILD[0], 270 if inputs < 40 else 21, 1], np.int32)
    rows = int(sizes.clip(0).sum()) + 2
    x, dy = (normal(rng, (rows, width), jnp.dtype(dtype)) for width in (inputs, outputs))
    x[-2:], dy[-2:] = np.nan, np.nan
    w = weights(rng, (5, inputs, outputs), kind, group_size, packed=kind != "int4")
    product = with_gradients(lambda x, w, **how: mj.grouped_matmul(x, w, sizes, **how))
    assert_matches_reference(product, x, w, dy, tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize(("rows", "rank"), [(1, 8), (11, 19)])
def test_a_product_with_an_adapter(rows, rank):
    rng = np.random.default_rng(0)
    w = with_adapter(rng, weights(rng, (70, 41), "int8", 32), rank)
    x, dy = normal(rng, (rows, 70)), normal(rng, (rows, 41))
    assert_matches_reference(with_gradients(mj.matmul), x, w, dy, tolerance=1e-5)


@pytest.mark.parametrize(
    ("dtype", "kind", "rank", "tokens", "hidden", "width"),
    [
        ("float32", "float32", 0, 330, 19, 21),
        ("bfloat16", "bfloat16", 0, 9, 273, 35),
        ("float32", "float32", 3, 9, 35, 260),
        ("float32", "fp8", 5, 9, 35, 21),
    ],
)
def test_moe_ffn(dtype, kind, rank, tokens, hidden, width):
    rng = np.random.default_rng(0)
    experts = rng.choice([0, 0, 0, 2, 3, 3, -1, WILD[2]], (tokens, 3)).astype(np.int32)
    mix = np.where((experts >= 0) & (experts < 5), normal(rng, experts.shape), np.nan)
    shapes = [(5, hidden, width), (5, hidden, width), (5, width, hidden)]
    stacks = [weights(rng, shape, kind, 8) for shape in shapes]
    stacks = [with_adapter(rng, w, rank) if rank else w for w in stacks]
    x, dy = (normal(rng, (tokens, hidden)) / hidden**0.5 for _ in range(2))

    def ffn(x, mix, *stacks, **how):
        return mj.moe_ffn(x, mj.Routing(experts, mix), *stacks, **how)

    operands = x.astype(jnp.dtype(dtype)), mix, *stacks, dy.astype(jnp.dtype(dtype))
    assert_matches_reference(with_gradients(ffn), *operands, tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("float32", (1, 301, 2, 1, 5, 3), {}),
        ("bfloat16", (2, 135, 2, 2, 19, 33), {"window": 9, "scale": -0.2}),
        ("float16", (3, 21, 3, 3, 16, 16), {"causal": False, "segments": 3}),
        ("float32", (1, 400, 1, 1, 4, 4), {"segments": 150}),
    ],
)
def test_attention(dtype, shape, options):
    rng = np.random.default_rng(0)
    batch, length, heads, groups, width, value_width = shape
    sizes = [(heads, width), (groups, width), (groups, value_width), (heads, value_width)]
    operands = [normal(rng, (batch, length, *size), jnp.dtype(dtype)) for size in sizes]
    options = {"scale": 0.3} | options
    if run := options.pop("segments", None):
        ids = np.array(WILD)[np.arange(batch * length) // run % 2]
        options["segment_ids"] = ids.reshape(batch, length)
    attend = with_gradients(functools.partial(mj.attention, **options))
    assert_matches_reference(attend, *operands, tolerance=TOLERANCE[dtype])

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.explain import trace_calls
from moe_jax.ops.product_gradients import MOE_FFN_BACKWARD, MOE_FFN_KEEPING
from tests.ops.calls import EXAMPLES, each_op
from tests.ops.harness import as_float32, assert_close, normal, random_routing, weight


def loss(op, *floats, implementation):
    outputs = jax.tree.leaves(op(*floats, implementation=implementation))
    return sum(
        jnp.vdot(jnp.where(y == -jnp.inf, 0, y), normal(i, *y.shape)) for i, y in enumerate(outputs)
    )


def gradients(op, *floats, implementation):
    of_floats = jax.grad(lambda floats: loss(op, *floats, implementation=implementation))
    return jax.jit(of_floats)(floats)


@functools.cache
def expected_gradients(make):
    example = make()
    return gradients(example.op, *example.floats, implementation="reference")


@each_op()
def test_gradients_match_the_reference(make):
    example = make()
    actual = gradients(example.op, *example.floats, implementation=None)
    assert all(np.isfinite(np.asarray(gradient)).all() for gradient in actual)
    assert_close(actual, expected_gradients(make), tolerance=1e-4)


@each_op("matmul", "moe_ffn", "frozen_moe_ffn", "adapted_moe_ffn", "post_projection")
def test_the_products_backward_passes_in_xla(make):
    example = make()
    actual = gradients(example.op, *example.floats, implementation="xla")
    assert_close(actual, expected_gradients(make), tolerance=1e-4)


@pytest.mark.parametrize("kind", ["float32", "int4"])
def test_moe_ffn_s_training_ops_match_their_references(quick, kind):
    routing, x = random_routing(0, 6, 2, 3), normal(3, 6, 32)
    stacks = [weight(i, 3, 32, 32, kind=kind if i < 2 else "float32") for i in range(3)]
    tokens = x, routing.experts, routing.weights
    keeping, backward = (functools.partial(apply, op) for op in (MOE_FFN_KEEPING, MOE_FFN_BACKWARD))
    dy, kept = quick.check(keeping, *tokens, *stacks, activation_group=None)
    wanted = ((False, False), (kind == "float32", False), (True, False))
    quick.check(backward, *tokens, kept, dy, *stacks, wanted=wanted, activation_group=None)


def test_explain_lists_the_ops_of_a_backward_pass():
    example = EXAMPLES["moe_ffn"]()
    gradient = jax.grad(functools.partial(loss, example.op, implementation=None))
    choices = mj.explain(gradient, *example.floats, device_kind="cpu")
    found = [(choice.op, choice.implementation) for choice in choices]
    assert found == [("moe_ffn_keeping", "native"), ("moe_ffn_backward", "native")]


def test_moe_ffn_keeps_no_row_for_each_slot_and_computes_only_wanted_gradients():
    routing, ws = random_routing(0, 7, 3, 2), (weight(0, 2, 64, 4), weight(1, 2, 64, 4))
    x, down = normal(2, 7, 64), weight(3, 2, 4, 64)
    pull_back = jax.vjp(lambda x, down: mj.moe_ffn(x, routing, *ws, down), x, down)[1]
    kept = {leaf.shape for leaf in jax.tree.leaves(pull_back)}
    assert kept == {x.shape, (7, 3), (7, 3, 2, 4), ws[0].shape, down.shape}
    [call] = trace_calls(pull_back, x)
    assert call.options["wanted"] == ((False, False), (False, False), (True, False))


@each_op("route", "grouped_matmul")
def test_gradients_whichever_implementation_runs_forward(run, make):
    example = make()
    actual = run(gradients, example.op, *example.floats)
    assert_close(actual, expected_gradients(make), tolerance=1e-4)


@pytest.mark.essential
def test_an_empty_expert_gets_no_gradient(every):
    def gradient(w, implementation):
        x, sizes = np.tile([[1], [2], [3], [4]], 128).astype(w.dtype), np.array([2, 0, 2])
        product = functools.partial(mj.grouped_matmul, implementation=implementation)
        return jax.jit(jax.grad(lambda w: product(x, w, sizes).sum()))(w)

    dw = every(gradient, normal(0, 3, 128, 128, dtype="bfloat16"))
    assert as_float32(dw)[:, 0, 0].tolist() == [3, 0, 7]


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_gradients_pass_straight_through_frozen_weights(kind):
    x, w = normal(0, 3, 40, dtype="bfloat16"), mj.pack(weight(1, 40, 9, kind=kind, group_size=32))
    dx, dw = jax.jit(jax.grad(lambda *xs: mj.matmul(*xs).sum(), (0, 1), allow_int=True))(x, w)
    assert_close(dx, np.tile(np.asarray(mj.dequantize(w)).sum(1), (3, 1)).astype(x.dtype))
    assert not np.asarray(dw.stored_scales).any()


def test_gradients_under_remat_scan_and_vmap():
    def chain(product, ws, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(product(x, w)), None))
        return jax.lax.scan(layer, x, ws)[0].sum()

    ws, xs = weight(0, 2, 8, 8), normal(1, 3, 4, 8)
    actual, expected = (
        jax.jit(jax.vmap(jax.grad(functools.partial(chain, product)), (None, 0)))(ws, xs)
        for product in (mj.matmul, functools.partial(jnp.matmul, precision="highest"))
    )
    assert_close(actual, expected)


def test_quantizing_dispatch_refuses_to_drop_a_gradient():
    def total(x):
        return mj.dequantize(mj.dispatch(x, [[0]], 1, quantize="int8").rows).sum()

    with pytest.raises(ValueError, match="has no gradient"):
        jax.grad(total)(jnp.ones((1, 4)))


def test_second_derivatives_are_refused_rather_than_wrong():
    first = jax.grad(lambda x: (mj.matmul(x, jnp.eye(2)) ** 2).sum())
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.grad(lambda x: first(x).sum())(jnp.ones((1, 2)))

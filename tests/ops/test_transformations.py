import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.ops.core.explain import trace_calls
from tests.ops.calls import each_op
from tests.ops.harness import REQUANTIZED, assert_close, normal, paged, random_routing, weight


def cpu_mesh(shape=(2,), names=("x",), axis_type=AxisType.Auto):
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))


def experts_call(down="float32"):
    ws = [weight(i, 4, 128, 128, kind=k) for i, k in enumerate(["int8", "int8", down])]
    return normal(3, 8, 128), random_routing(4, 8, 2, 4), *ws


def mapped(op, in_axes):
    def run(*args, implementation):
        return jax.jit(jax.vmap(functools.partial(op, implementation=implementation), in_axes))(
            *args
        )

    return run


@each_op()
def test_vmap_over_the_first_operand(make):
    example = make()
    first, *others = example.floats
    batch = np.stack([first, -first], axis=1)
    actual = mapped(example.op, (1, *[None] * len(others)))(batch, *others, implementation=None)
    op = jax.jit(functools.partial(example.op, implementation=None))
    assert_close(
        actual, jax.tree.map(lambda *ys: np.stack(ys), op(first, *others), op(-first, *others))
    )


def test_nested_vmap_over_weights_and_rows(run):
    x, w = normal(0, 3, 4, 128), run.pack(weight(1, 2, 128, 128, kind="int8"))
    run.check(mapped(mapped(mj.matmul, (0, None)), (None, 0)), x, w)
    run.check(mapped(mapped(mj.matmul, (None, 0)), (0, None)), x, w)


def test_vmap_over_lengths(quick):
    k, v, table, _ = paged(0, [300], 16, (1, 4), (1, 4))
    attend = functools.partial(mj.paged_attention, normal(1, 1, 2, 4), k, v, table, scale=1.0)
    quick.check(mapped(attend, 0), np.array([[300], [0], [7]]))


def test_vmap_over_rows_is_one_call():
    x, w = normal(0, 3, 4, 8), weight(1, 8, 8)
    [call] = trace_calls(jax.vmap(mj.matmul, (0, None)), x, w)
    assert call.operands[0].shape == (12, 8)


@pytest.mark.essential
def test_shard_map_over_experts(run):
    def sharded(x, routing, *ws, implementation):
        def local(x, routing, *ws):
            own = mj.Routing(routing.experts - 2 * jax.lax.axis_index("x"), routing.weights)
            return jax.lax.psum(mj.moe_ffn(x, own, *ws, implementation=implementation), "x")

        specs = (P(), P(), P("x"), P("x"), P("x"))
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P()))(
            x, routing, *ws
        )

    if run.interpreter == "hopper":
        pytest.skip("JAX's GPU interpreter asserts that no other device holds a barrier")
    devices = jax.devices() if run.implementation == "pallas" else jax.devices("cpu")
    if len(devices) < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=devices)
    args = experts_call(down="int8")
    assert_close(run(sharded, *args), mj.moe_ffn(*args, implementation="reference"), REQUANTIZED)


def test_shard_map_sums_the_gradient_of_a_replicated_weight():
    x, w = normal(0, 4, 8), weight(1, 8, 8)
    sharded = jax.shard_map(mj.matmul, mesh=cpu_mesh(), in_specs=(P("x"), P()), out_specs=P("x"))
    assert [choice.implementation for choice in mj.explain(sharded, x, w)] == ["native"]
    gradient = jax.jit(jax.grad(lambda w: sharded(x, w).sum()))(w)
    assert_close(gradient, np.tile(x.sum(0)[:, None], 8))


@each_op("frozen_moe_ffn", "grouped_matmul", "paged_attention")
def test_the_reference_is_differentiated_under_shard_map(make):
    def total(first):
        y = example.op(first, *example.floats[1:], implementation="reference")
        return jax.tree.leaves(y)[0].sum()

    example = make()
    specs = {"mesh": cpu_mesh(), "in_specs": P("x"), "out_specs": P("x")}
    sharded = jax.jit(jax.shard_map(jax.grad(total), **specs))
    expected = jax.jit(jax.grad(total))(first := example.floats[0])
    assert_close(sharded(np.concatenate([first, first])), np.concatenate([expected, expected]))


def test_results_keep_their_varying_axes():
    leaky = jax.shard_map(mj.matmul, mesh=cpu_mesh(), in_specs=(P("x"), P()), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(leaky, normal(0, 4, 8), weight(1, 8, 8))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_experts_keep_their_kernels_and_are_not_gathered(axis_type):
    x, routing, *ws = args = experts_call()
    ws = jax.device_put(ws, jax.NamedSharding(cpu_mesh(axis_type=axis_type), P("x")))
    [choice] = mj.explain(mj.moe_ffn, x, routing, *ws)
    assert choice.implementation == "native"

    compiled = jax.jit(mj.moe_ffn).lower(x, routing, *ws).compile()
    assert_close(compiled(x, routing, *ws), mj.moe_ffn(*args, implementation="reference"))
    collectives = re.findall(r"= (.*) (?:all-\w+|collective-permute)[-\w]*\(", compiled.as_text())
    assert collectives and not any("128,128]" in shapes for shapes in collectives)


def test_explicitly_sharded_rows_stay_sharded_and_differentiate():
    mesh = cpu_mesh(axis_type=AxisType.Explicit)
    x, w = normal(0, 4, 8), weight(1, 8, 6)
    with jax.set_mesh(mesh):
        rows = jax.device_put(x, P("x"))
        assert jax.typeof(mj.matmul(rows, w)).sharding.spec == P("x", None)
        gradient = jax.jit(jax.grad(lambda w, x: mj.matmul(x, w).sum()))(w, rows)
    assert_close(gradient, np.tile(x.sum(0)[:, None], 6))


def test_a_named_kernel_refuses_a_sharded_call_that_cannot_be_cut():
    w = jax.device_put(weight(1, 2, 8, 8), jax.NamedSharding(cpu_mesh(), P("x")))
    with pytest.raises(ValueError, match="shard_map"):
        mj.grouped_matmul(normal(0, 4, 8), w, [1, 2], implementation="native")


def test_a_partly_manual_mesh_gives_way_to_xla():
    mesh = cpu_mesh((2, 2), ("x", "y"))
    specs = {"in_specs": (P("x"), P()), "out_specs": P("x")}
    sharded = jax.jit(jax.shard_map(mj.matmul, mesh=mesh, axis_names={"x"}, **specs))
    x, w = normal(0, 4, 8), weight(1, 8, 8)
    assert "matmul_xla" in sharded.lower(x, w).as_text(debug_info=True)
    assert_close(sharded(x, w), x @ w)


def test_eager_calls_with_new_data_do_not_compile_again(caplog):
    def call(seed):
        mj.grouped_matmul(normal(seed, 4, 8), weight(seed, 2, 8, 8), np.array([seed, 1]))
        cache = normal(seed, 3, 2, 1, 4)
        mj.paged_attention(normal(seed, 1, 1, 4), cache, cache, [[seed, 0]], [seed], scale=1.0)

    call(1)
    with jax.log_compiles():
        call(2)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    "mode",
    [jax.disable_jit, lambda: jax.enable_x64(True), lambda: jax.numpy_rank_promotion("raise")],
    ids=["disable_jit", "x64", "strict ranks"],
)
@pytest.mark.parametrize("implementation", ["xla", "native"])
def test_global_modes(mode, implementation):
    x, w = normal(0, 4, 8), weight(1, 2, 8, 8, kind="int8")
    expected = mj.grouped_matmul(x, w, [1, 2], implementation="reference")
    with mode(), jax.default_device(jax.devices("cpu")[0]):
        assert_close(mj.grouped_matmul(x, w, [1, 2], implementation=implementation), expected)


def test_no_tokens():
    x, w = jnp.zeros((0, 8)), weight(0, 4, 8, 8, kind="int8")
    routing = mj.route(jnp.zeros((0, 4)), 2)
    moved = mj.dispatch(x, routing.experts, 4, quantize="int8")
    assert moved.group_sizes.tolist() == [0] * 4
    y = mj.grouped_matmul(moved.rows, w, moved.group_sizes)
    assert mj.combine(y, moved, routing.weights).shape == (0, 8)
    assert mj.moe_ffn(x, routing, w, w, w).shape == (0, 8)
    assert mj.matmul(jnp.zeros((2, 0, 8)), jnp.ones((8, 3))).shape == (2, 0, 3)
    cache = jnp.ones((2, 2, 8))
    assert_close(mj.write_cache(cache, x, jnp.zeros(0, int)), cache)


def test_no_pages():
    q, cache, table = jnp.ones((1, 2, 4)), jnp.ones((2, 2, 4)), jnp.zeros((1, 0), int)
    out, lse = mj.mla_attention(q, q, cache, cache, table, [0], scale=1.0, return_lse=True)
    assert not out.any() and lse.tolist() == [[-np.inf] * 2]

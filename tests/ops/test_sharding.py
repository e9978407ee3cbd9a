"""Under plain `jit`, each device computes its own share of a sharded call, with its kernels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.quant import Adapted
from tests.ops.harness import assert_close, normal, random_routing, weight

each_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def mesh_of(axis_type, **sizes):
    kinds, devices = (axis_type,) * len(sizes), jax.devices("cpu")
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices)


def with_gradients(fn):
    return jax.jit(jax.value_and_grad(lambda arrays: (fn(*arrays) ** 2).sum()))


def kernels_in(text):
    """Each kernel's name and the shape of its first result."""
    return set(re.findall(r'= \(?\w+\[([\d,]*)\].*custom_call_target="moe_jax_(\w+)"', text))


def check_sharded(fn, arrays, mesh, specs):
    expected = with_gradients(fn)(arrays)
    arrays = jax.device_put(arrays, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
    with jax.set_mesh(mesh):
        program = with_gradients(fn).lower(arrays).compile()
        assert_close(program(arrays), expected)
    return program.as_text()


@each_axis_type
@pytest.mark.parametrize(
    ("tokens", "stack", "rows"),
    [
        pytest.param(P(("x", "y")), P(), 2, id="tokens"),
        pytest.param(P("x"), P("y", None, None), 4, id="tokens and experts"),
        pytest.param(P("x"), P(None, "x", "y"), 4, id="tokens and columns"),
        pytest.param(P("x"), P("x"), 8, id="experts stay put"),
    ],
)
def test_moe_ffn(axis_type, tokens, stack, rows):
    routing = random_routing(0, 8, 2, 4)

    def ffn(x, mix, gate, up, down, a, b):
        adapted = Adapted(down, a, b, 2.0)
        return mj.moe_ffn(x, mj.Routing(routing.experts, mix), gate, up, adapted)

    stacks = weight(0, 4, 12, 6), weight(1, 4, 12, 6), weight(2, 4, 6, 12)
    arrays = normal(3, 8, 12), routing.weights, *stacks, weight(4, 4, 6, 3), weight(5, 4, 3, 12)
    specs = tokens, tokens, stack, stack, P(*stack[:1]), P(), P()
    text = check_sharded(ffn, arrays, mesh_of(axis_type, x=2, y=2), specs)
    assert kernels_in(text) == {(f"{rows},12", "moe_ffn"), (f"{rows},12", "moe_ffn_backward")}


@each_axis_type
@pytest.mark.parametrize("spec", [P("y"), P(None, "y")], ids=["inputs", "outputs"])
def test_matmul(axis_type, spec):
    mesh = mesh_of(axis_type, x=2, y=2)
    text = check_sharded(mj.matmul, (normal(0, 8, 12), weight(1, 12, 6)), mesh, (P("x"), spec))
    assert ("4,6" if spec[0] else "4,3", "grouped_matmul") in kernels_in(text)


@each_axis_type
def test_quantized_weights_are_not_cut_inside_a_group_or_a_panel(axis_type):
    mesh, x = mesh_of(axis_type, x=2), normal(0, 4, 64)
    plain = weight(1, 64, 32, kind="int8", group_size=64)
    for w in (plain, mj.pack(plain)):
        columns = jax.device_put(x, jax.NamedSharding(mesh, P(None, "x")))
        assert_close(mj.matmul(columns, w), mj.matmul(x, w))


@each_axis_type
def test_attention(axis_type):
    def attend(q, k, v):
        ids = np.tile(np.arange(9) // 4, (2, 1))
        return mj.attention(q, k, v, scale=0.3, segment_ids=ids, window=3)

    arrays = normal(0, 2, 9, 4, 8), normal(1, 2, 9, 2, 8), normal(2, 2, 9, 2, 8)
    text = check_sharded(attend, arrays, mesh_of(axis_type, x=2, y=2), (P("x", None, "y"),) * 3)
    assert ("1,9,1,2,8", "sequence_attention_backward") in kernels_in(text)


@each_axis_type
@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, "x")], ids=["tokens", "query heads"])
def test_attention_gathers_what_it_cannot_cut(axis_type, spec):
    def attend(q, kv):
        return mj.attention(q, kv, kv, scale=0.3, segment_ids=np.arange(8)[None] // 3)

    arrays = normal(0, 1, 8, 8, 4), normal(1, 1, 8, 2, 4)
    check_sharded(attend, arrays, mesh_of(axis_type, x=4), (spec, P()))


@each_axis_type
def test_a_device_s_part_of_a_sum_may_exceed_float16(axis_type):
    x, w = np.full((4, 16), 100, np.float16), np.float16([[100]] * 8 + [[-100]] * 8)
    w = jax.device_put(w, jax.NamedSharding(mesh_of(axis_type, x=2), P("x")))
    assert_close(mj.matmul(x, w), np.zeros((4, 1), np.float16))


@each_axis_type
def test_vmap_over_a_sharded_axis(axis_type):
    arrays, mesh = (normal(0, 4, 3, 8), weight(1, 8, 6)), mesh_of(axis_type, x=2)
    text = check_sharded(jax.vmap(mj.matmul, (0, None)), arrays, mesh, (P("x"), P()))
    assert ("6,6", "grouped_matmul") in kernels_in(text)


def test_micro_batches_lie_on_a_part_of_an_axis():
    def in_halves(x, w):
        return jax.lax.map(lambda half: mj.matmul(half, w), x.reshape(2, 4, 8))

    arrays = normal(0, 8, 8), weight(1, 8, 6)
    check_sharded(in_halves, arrays, mesh_of(AxisType.Auto, x=4), (P("x"), P()))


@pytest.mark.parametrize("devices", [4, 6])
def test_in_shardings_alone_cut_the_call(devices):
    x, w = normal(0, 12, 8), weight(1, 8, 6)
    rows = jax.NamedSharding(mesh_of(AxisType.Auto, x=devices), P("x"))
    program = jax.jit(mj.matmul, in_shardings=(rows, None)).lower(x, w).compile()
    assert kernels_in(program.as_text()) == {(f"{12 // devices},6", "grouped_matmul")}
    assert_close(program(x, w), x @ w)


class Block(nnx.Module):
    def __init__(self, kind, **moe_options):
        rngs, sizes = nnx.Rngs(0), {"kv_rank": 8, "nope_dim": 4, "rope_dim": 2, "v_dim": 4}
        self.attention = getattr(mj.nn, kind)(16, 2, rngs=rngs, **sizes if kind == "MLA" else {})
        self.moe = mj.nn.MoE(16, 6, 4, 2, num_shared=1, rngs=rngs, **moe_options)
        mj.nn.add_adapters(self, 2, rngs=rngs, dense=True)

    def __call__(self, x):
        return self.moe(x + self.attention(x))


block_gradients = nnx.jit(nnx.grad(lambda block, x: (block(x) ** 2).sum()))


@pytest.mark.parametrize(
    ("axis_type", "kind"), [(AxisType.Auto, "Attention"), (AxisType.Explicit, "MLA")]
)
def test_no_device_sees_another_s_tokens(axis_type, kind):
    block, x = Block(kind), normal(0, 4, 5, 16)
    split = jax.device_put(x, jax.NamedSharding(mesh_of(axis_type, data=4), P("data")))
    assert {choice.implementation for choice in mj.explain(Block.__call__, block, split)} == {
        "native"
    }
    program = block_gradients.lower(block, split).compile()
    assert_close(program(block, split), block_gradients(block, x), 1e-4)
    assert not re.search(r"all-gather|all-to-all|\[(20|4,5),16\]", program.as_text())


@pytest.mark.lengthy
@each_axis_type
def test_a_layer_on_a_mesh_has_one_device_s_gradients(axis_type):
    mesh, x = mesh_of(axis_type, data=2, expert=2), normal(0, 4, 5, 16)
    block = Block("Attention", mesh=mesh)
    assert block.moe.gate[...].addressable_shards[0].data.shape == (2, 16, 6)
    split = jax.device_put(x, jax.NamedSharding(mesh, P(("data", "expert"))))
    program = block_gradients.lower(block, split).compile()
    assert_close(program(block, split), block_gradients(Block("Attention"), x), 1e-4)
    assert "all-to-all" in program.as_text()


def test_a_layer_on_a_mesh_takes_annotations_and_holds_only_floats():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("data", "expert"))
    with jax.set_mesh(mesh := mesh_of(AxisType.Auto, data=2, expert=2)):
        layer = mj.nn.MoE(16, 6, 4, 2, mesh=mesh, kernel_init=init, rngs=nnx.Rngs(0))
    assert layer.gate.get_value().sharding.spec == P("expert", "data", None)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(layer)} == {"float32"}


def test_a_mesh_must_fit_the_experts():
    with pytest.raises(ValueError, match="4 experts do not divide among the 3 devices"):
        Block("MLA", mesh=mesh_of(AxisType.Auto, expert=3))
    with pytest.raises(ValueError, match=r"\('data',\), got 'expert'"):
        Block("MLA", mesh=mesh_of(AxisType.Auto, data=2))


def test_calls_that_differ_only_in_an_option_are_different_programs():
    """A compilation cache may be told to ignore the callback that does the work."""
    x = jax.device_put(normal(0, 4, 8), jax.NamedSharding(mesh_of(AxisType.Auto, x=2), P("x")))
    programs = (jax.jit(lambda x, s=s: mj.route(x, 2, scale=s).weights).lower(x) for s in (1, 2))
    assert len({re.sub(r'backend_config = "\d+"', "", each.as_text()) for each in programs}) == 2


def test_a_tpu_leaves_automatic_axes_to_xla():
    x = jax.device_put(normal(0, 4, 8), jax.NamedSharding(mesh_of(AxisType.Auto, x=2), P("x")))
    program = jax.jit(mj.matmul).trace(x, jnp.eye(8)).lower(lowering_platforms=("tpu",))
    assert "CustomSPMDPartitioning" not in program.as_text()

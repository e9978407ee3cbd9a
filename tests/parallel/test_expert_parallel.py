import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.parallel import Placement, expert_parallel_ffn, ragged
from moe_jax.parallel.expert_parallel import AllToAll
from tests.parallel import stand_in
from tests.parallel.test_sharded_model import mesh_of

T, H, F, E, K = 40, 64, 32, 16, 3

rng = np.random.default_rng(0)
X = rng.standard_normal((T, H), np.float32)
WEIGHTS = tuple(
    rng.standard_normal(shape, np.float32) / 8 for shape in [(E, H, F), (E, H, F), (E, F, H)]
)
MIX = rng.random((T, K), np.float32)
SPREAD = rng.random((T, E)).argsort(axis=1)[:, :K].astype(np.int32)
ROUTINGS = {
    "spread": SPREAD,
    "all on one device": np.broadcast_to(np.int32([6, 7, 7]), (T, K)),
    "one device gets none": SPREAD % (E - 2),
    "skipped ids": np.where(MIX < 0.5, SPREAD, np.int32([-1, E, 2**31 - 1])),
    "nothing routed": np.full((T, K), -1, np.int32),
}


def plain(x, experts, mix, weights=WEIGHTS):
    """In float64, a token and a slot at a time."""
    y = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(experts):
        if 0 <= expert < E:
            gate, up, down = (w[expert].astype(float) for w in weights)
            g = x[token] @ gate
            y[token] += mix[token, slot] * (g / (1 + np.exp(-g)) * (x[token] @ up)) @ down
    return y


def assert_close(actual, wanted, tolerance=1e-5):
    actual, wanted = np.asarray(actual, float), np.asarray(wanted, float)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def sharded(weights, mesh, axis="expert"):
    return jax.device_put(weights, jax.NamedSharding(mesh, jax.P(axis)))


@pytest.mark.parametrize("name", ROUTINGS)
def test_equals_one_device(name):
    mesh, experts = mesh_of(), ROUTINGS[name]
    mix = np.where((experts >= 0) & (experts < E), MIX, np.nan)
    y = expert_parallel_ffn(X, mj.Routing(experts, mix), *sharded(WEIGHTS, mesh), mesh=mesh)
    assert_close(y, plain(X, experts, mix))


def test_a_devices_part_of_a_sum_may_exceed_float16():
    """Two experts on different devices give 2^17 and 2^10 - 2^17."""
    mesh, x = mesh_of((2,)), np.ones((2, 1), np.float16)
    gate, down = np.full((2, 1, 1), 256, np.float16), np.float16([[[2]], [[2**-6 - 2]]])
    routing = mj.Routing(np.array([[0, 1]] * 2), np.ones((2, 2), np.float32))
    y = expert_parallel_ffn(x, routing, gate, gate, down, mesh=mesh)
    assert y.dtype == np.float16 and y.tolist() == [[1024]] * 2


def test_a_nan_token_spoils_only_itself():
    mesh, x = mesh_of(), X.copy()
    x[7] = np.nan
    y = expert_parallel_ffn(x, mj.Routing(SPREAD, MIX), *sharded(WEIGHTS, mesh), mesh=mesh)
    assert np.isnan(y).any(axis=1).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize(
    ("kind", "axis", "tokens"),
    [
        (AxisType.Explicit, "expert", T),
        (AxisType.Explicit, ("expert", "data"), 3),
        (AxisType.Auto, "data", 13),
    ],
)
def test_other_meshes_and_token_counts(kind, axis, tokens):
    mesh = mesh_of((2, 4), ("data", "expert"), kind)
    x, experts, mix = X[:tokens], SPREAD[:tokens], MIX[:tokens]
    run = jax.jit(functools.partial(expert_parallel_ffn, mesh=mesh, axis=axis))
    with jax.set_mesh(mesh):
        y = run(x, mj.Routing(experts, mix), *sharded(WEIGHTS, mesh, axis))
    assert_close(y, plain(x, experts, mix))


@pytest.mark.parametrize(("kind", "group", "wire"), [("int8", None, None), ("int4", 32, "int8")])
def test_packed_weights_shard_and_int8_tokens_cost_nothing(kind, group, wire):
    mesh, routing = mesh_of(), mj.Routing(SPREAD, MIX)
    packed = jax.jit(
        lambda ws: [mj.pack(mj.quantize(w, kind, axis=-2, group_size=group)) for w in ws]
    )(WEIGHTS)
    y = expert_parallel_ffn(
        X, routing, *sharded(packed, mesh), mesh=mesh, quantize=wire, activation_group=group
    )
    assert_close(y, mj.moe_ffn(X, routing, *packed, activation_group=group))


def test_int8_tokens_meet_float_weights():
    mesh = mesh_of()
    run = jax.jit(functools.partial(expert_parallel_ffn, mesh=mesh, quantize="int8"))
    args = (X, mj.Routing(SPREAD, MIX), *sharded(WEIGHTS, mesh))
    compiled = run.lower(*args).compile()
    rounded = np.asarray(mj.dequantize(mj.quantize(X, "int8", axis=-1)))
    assert_close(compiled(*args), plain(rounded, SPREAD, MIX))
    assert re.search(rf"s8\[[\d,]*,{H + 4}\].* all-to-all\(", compiled.as_text())


@pytest.mark.slow
def test_replicas_give_the_same_result_and_gradients():
    mesh = mesh_of()
    placement = Placement.balanced(np.bincount(SPREAD.ravel()) ** 2, 8, num_redundant=8)

    def gradients(ffn):
        def loss(x, mix, weights):
            return jnp.sum(ffn(x, mj.Routing(SPREAD, mix), *weights) * X)

        return jax.jit(jax.value_and_grad(loss, argnums=(0, 1, 2)))(X, MIX, WEIGHTS)

    def parallel(x, routing, *weights):
        arranged = map(placement.arrange, weights)
        return expert_parallel_ffn(x, routing, *arranged, mesh=mesh, placement=placement)

    wanted = gradients(functools.partial(mj.moe_ffn, implementation="reference"))
    jax.tree.map(assert_close, gradients(parallel), wanted)


def test_sharded_weights_can_be_arranged_under_explicit_axes():
    placement = Placement.balanced(np.arange(E), 8, num_redundant=8)
    gate = sharded(WEIGHTS[0], mesh_of(kind=AxisType.Explicit))
    for arrange in (Placement.arrange, jax.jit(Placement.arrange)):
        arranged = arrange(placement, gate)
        np.testing.assert_array_equal(arranged, WEIGHTS[0][np.ravel(placement.table)])
        assert arranged.sharding.is_equivalent_to(gate.sharding, 3)


def test_tokens_can_be_mapped_without_their_routing():
    mesh, xs = mesh_of((2,)), np.stack([X, X[::-1]])
    ys = jax.vmap(lambda x: expert_parallel_ffn(x, mj.Routing(SPREAD, MIX), *WEIGHTS, mesh=mesh))(
        xs
    )
    assert_close(ys, [plain(x, SPREAD, MIX) for x in xs])


def test_no_expert_weight_is_gathered_forward_or_backward():
    mesh = mesh_of()

    def loss(weights, x):
        return expert_parallel_ffn(x, mj.Routing(SPREAD, MIX), *weights, mesh=mesh).sum()

    program = jax.jit(jax.grad(loss, (0, 1))).lower(sharded(WEIGHTS, mesh), X).compile().as_text()
    moved = re.findall(r"= (.*?) (?:all-\S+|collective-\S+|reduce-scatter)\(", program)
    assert moved and not any(f"{H},{F}]" in s or f"{F},{H}]" in s for s in moved)
    assert f"[{E // 8},{H},{F}]" in program and f"[{E},{H},{F}]" not in program


@pytest.mark.parametrize(
    ("platform", "taken", "absent"),
    [("cpu", "stablehlo.all_to_all", "ragged"), ("cuda", "ragged", "stablehlo.all_to_all")],
)
def test_the_collective_follows_the_platform(platform, taken, absent):
    mesh = mesh_of()
    run = jax.jit(functools.partial(expert_parallel_ffn, mesh=mesh, implementation="reference"))
    traced = run.trace(X, mj.Routing(SPREAD, MIX), *sharded(WEIGHTS, mesh))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert taken in program and absent not in program


def test_the_ragged_collective_gets_the_right_offsets(monkeypatch):
    monkeypatch.setattr(lax, "ragged_all_to_all", stand_in.ragged_all_to_all)
    monkeypatch.setattr(
        ragged,
        "_padded",
        lambda *a, axes, received, **_: ragged._ragged(*a, axes=axes, received=received),
    )
    mesh = mesh_of((4,), ("ragged",))  # A mesh of its own, so that nothing traced is reused.
    weights = sharded(WEIGHTS, mesh, "ragged")
    for experts in ROUTINGS.values():
        y = expert_parallel_ffn(X, mj.Routing(experts, MIX), *weights, mesh=mesh, axis="ragged")
        assert_close(y, plain(X, experts, MIX))


@pytest.mark.slow
def test_a_layer_that_exchanges_all_to_all_has_the_local_layers_gradients():
    def gradients(exchange):
        layer = mj.nn.MoE(16, 8, 8, 2, num_shared=1, exchange=exchange, rngs=nnx.Rngs(0))
        mj.nn.add_adapters(layer, 2, rngs=nnx.Rngs(1))
        x = np.random.default_rng(0).normal(size=(2, 5, 16)).astype(np.float32)
        return nnx.jit(nnx.grad(lambda layer: jnp.sum(layer(x) ** 2)))(layer)

    local, split = (
        gradients(None),
        gradients(AllToAll(Placement.even(8, 2), mesh_of((2,)), ("expert",))),
    )
    assert np.any(local.up_adapter.b[...])
    for actual, wanted in zip(*map(jax.tree.leaves, (split, local)), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


def test_bad_setups_are_named():
    mesh, routing = mesh_of(), mj.Routing(SPREAD, MIX)
    by_column = jax.device_put(WEIGHTS, jax.NamedSharding(mesh, jax.P(None, None, "expert")))
    grid = mesh_of((2, 4), ("host", "chip"))
    both = {"mesh": grid, "axis": ("host", "chip")}
    for weights, options, cause in [
        (WEIGHTS, {"axis": "model"}, "among the mesh's axes"),
        (WEIGHTS, {"mesh": jax.devices()}, "mesh must be"),
        (WEIGHTS, {"quantize": "int4"}, "quantize must be"),
        (WEIGHTS, {"placement": Placement.even(E, 4)}, "4 workers for 8 devices"),
        (WEIGHTS, {"placement": Placement.even(E + 1, 8)}, "placement.arrange"),
        ([w[:12] for w in WEIGHTS], {}, "12 experts do not divide among 8"),
        (by_column, {}, "would have to be gathered"),
        (sharded(WEIGHTS, grid, ("chip", "host")), both, "in that order"),
        (sharded(WEIGHTS, grid, "chip"), both, "in that order"),
    ]:
        with pytest.raises(ValueError, match=cause):
            expert_parallel_ffn(X, routing, *weights, **{"mesh": mesh} | options)

"""The values of the XLA products under the schedules of a GPU and of a TPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.ops import xla
from moe_jax.ops.core.target import Hints
from moe_jax.ops.products import held_ffn
from moe_jax.quant import Adapted, to_layout
from tests.ops.harness import assert_close, normal, weight
from tests.ops.simulation import GPU, TPU, as_on, lowering_for

EXPERTS, HIDDEN, INNER = 18, 64, 32
# As docs/ops.md says: from the product of the dequantized weights, and from the reference's.
ROUNDED, UNQUANTIZED = 4e-3, 1e-2
UNQUANTIZED_FFN = 2e-2


def relative_error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def stacks_of(kind, group_size=None):
    shapes = [(HIDDEN, INNER), (HIDDEN, INNER), (INNER, HIDDEN)]
    made = [weight(i, EXPERTS, *s, kind=kind, group_size=group_size) for i, s in enumerate(shapes)]
    return [mj.pack(w, device_kind=GPU) for w in made]


def routings(tokens):
    """Even, mostly skipped, all for one expert and so repeated within a token, and all skipped."""
    rng = np.random.default_rng(tokens)
    even = rng.integers(-1, EXPERTS + 1, (tokens, 4), np.int32)
    sparse = [np.where(rng.random(even.shape) < share, even, -1) for share in (0.1, 0.4)]
    ids = [even, *sparse, np.full_like(even, EXPERTS - 1), np.full_like(even, -1)]
    mix = rng.uniform(0.1, 1, even.shape).astype(np.float32)
    return [mj.Routing(each, mix) for each in ids]


def both(device_kind, function, *args):
    """Compiled with that device's schedule, and as the reference."""
    with lowering_for(device_kind):
        simulated = jax.jit(functools.partial(function, "xla")).lower(*args).compile()
    return simulated, jax.jit(functools.partial(function, "reference"))


@pytest.mark.parametrize(("tokens", "occupancy"), [(3, 1), (7, 1), (7, 1 / 8), (70, 1)], ids=str)
def test_a_gpu_gives_every_slot_its_expert_and_no_other(tokens, occupancy):
    def ffn(implementation, x, routing, stacks):
        return held_ffn(x, routing, stacks, None, implementation, Hints(occupancy))

    x, stacks = normal(0, tokens, HIDDEN), stacks_of("float32")
    simulated, reference = both(GPU, ffn, x, routings(tokens)[0], stacks)
    for routing in routings(tokens):
        is_used = np.isin(np.arange(EXPERTS), routing.experts)[:, None, None]
        poisoned = [np.where(is_used, w, np.nan) for w in stacks]
        assert_close(simulated(x, routing, poisoned), reference(x, routing, stacks))


@pytest.mark.parametrize(("device_kind", "occupancy"), [(GPU, 1), (TPU, 1 / 8)])
def test_gradients_with_overflowing_experts(device_kind, occupancy):
    def gradients(implementation, x, routing, stacks):
        def loss(x, mix, stacks):
            mixed = mj.Routing(routing.experts, mix)
            y = held_ffn(x, mixed, stacks, None, implementation, Hints(occupancy))
            return (y * normal(9, *y.shape)).sum()

        return jax.value_and_grad(loss, (0, 1, 2))(x, routing.weights, stacks)

    x, stacks = normal(0, 70, HIDDEN), stacks_of("float32")
    simulated, reference = both(device_kind, gradients, x, routings(70)[0], stacks)
    for routing in routings(70):
        assert_close(simulated(x, routing, stacks), reference(x, routing, stacks))


@pytest.mark.parametrize("tokens", [7, pytest.param(70, marks=pytest.mark.slow)])
def test_quantized_experts_a_few_at_a_time_with_adapters(tokens, monkeypatch):
    monkeypatch.setattr(xla.side_by_side, "MOST_COPIED", 8 * HIDDEN * INNER)

    def gradients(implementation, x, routing, factors):
        def ffn(factors):
            gate, up, down = (mj.pack(w, device_kind="TPU v4") for w in stacks_of("int8", 16))
            stacks = (gate, up, Adapted(down, *factors, 0.5))
            return held_ffn(x, routing, stacks, 16, implementation, Hints())

        y, pull_back = jax.vjp(ffn, factors)
        return y, *pull_back(normal(9, *y.shape))[0]

    x = normal(0, tokens, HIDDEN)
    factors = weight(5, EXPERTS, INNER, 2), weight(6, EXPERTS, 2, HIDDEN)
    simulated, reference = both(GPU, gradients, x, routings(tokens)[0], factors)
    for routing in routings(tokens)[:-1]:
        pairs = zip(simulated(x, routing, factors), reference(x, routing, factors), strict=True)
        assert max(relative_error(*pair) for pair in pairs) < UNQUANTIZED_FFN


@pytest.mark.parametrize("device_kind", [GPU, TPU])
@pytest.mark.parametrize("rows", [5, 300])
def test_grouped_products_and_their_gradients(rows, device_kind):
    def products(implementation, x, w, sizes):
        multiply = functools.partial(mj.grouped_matmul, implementation=implementation)
        y, pull_back = jax.vjp(lambda x, w: multiply(x, w, sizes), x, w)
        return y, pull_back(normal(2, *y.shape))

    x, w = normal(0, rows, 16), weight(1, 8, 16, 12)
    shares = np.array([[3, 0, 7, 2, 2, 2, 2, 1], [0, 0, 19, 0, 0, 0, 1, 0], [9] * 8])
    sizes = (shares * rows // 20).astype(np.int32)  # Too few rows, and too many.
    simulated, reference = both(device_kind, products, x, w, sizes[0])
    for each in sizes:
        assert_close(simulated(x, w, each), reference(x, w, each))


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@pytest.mark.parametrize(("depth", "group_size"), [(384, 32), (101, 32), (101, None)])
def test_quantized_products_round_each_operand_once(kind, depth, group_size, monkeypatch):
    monkeypatch.setattr(xla.accelerator_product, "MOST_COPIED", 128 * depth)
    plain = weight(1, depth, 200, kind=kind, group_size=group_size)
    x = normal(0, 3, depth, dtype="bfloat16")

    def products(implementation, x, packed):
        options = {"activation_group": group_size, "out_dtype": "float32"}
        multiply = functools.partial(mj.matmul, implementation=implementation, **options)
        return multiply(x[:1], packed), multiply(x, packed), multiply(x, plain)

    operands = x, mj.pack(plain, device_kind=GPU)
    simulated, reference = both(GPU, products, *operands)
    exact = np.float32(x) @ np.asarray(mj.dequantize(plain))
    for y, expected in zip(simulated(*operands), reference(*operands), strict=True):
        if group_size is None:
            assert_close(y, expected)
        else:
            assert relative_error(y, exact[: len(y)]) < ROUNDED
            assert relative_error(y, expected) < UNQUANTIZED


@pytest.mark.parametrize("device_kind", [GPU, TPU])
def test_one_row_in_a_call_that_xla_partitions_reads_any_layout(device_kind):
    w, x = weight(1, 176, 130, kind="int4", group_size=32), normal(0, 1, 1, 176)
    layouts = [to_layout(w, name) for name in ("plain", "tpu", "hopper")]

    def products(x, layouts):
        multiply = functools.partial(mj.matmul, activation_group=32)
        return [jax.vmap(multiply)(x, jax.tree.map(lambda a: a[None], w)) for w in layouts]

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    operands = jax.device_put((x, layouts), jax.NamedSharding(mesh, jax.P()))
    for y in as_on(device_kind, products, *operands):
        assert relative_error(y, x @ mj.dequantize(w)) < ROUNDED


def test_decoding_can_be_exported_for_a_gpu():
    operands = normal(0, 1, HIDDEN), routings(1)[0], *stacks_of("int8", 16)
    exported = jax.export.export(jax.jit(mj.moe_ffn), platforms=["cuda"])(*operands)
    assert exported.out_avals[0].shape == (1, HIDDEN)


def test_quantized_experts_on_a_tpu():
    w, x = stacks_of("int4", 16)[0], normal(0, 300, HIDDEN)
    multiply = functools.partial(mj.grouped_matmul, x, w, np.full(EXPERTS, 16), activation_group=16)
    assert relative_error(as_on(TPU, multiply), multiply(implementation="reference")) < UNQUANTIZED


def test_few_rows_on_a_gpu_are_exact_in_bfloat16():
    rng = np.random.default_rng(0)
    x, w = rng.integers(-128, -100, (3, 7168)), rng.integers(-128, -100, (7168, 16))
    w[3584:] = -1 - w[3584:]  # Running sums pass 2^24 and come back.
    rows = mj.QArray.from_codes(x, np.ones((3, 1)), "int8", axis=1)
    weights = mj.QArray.from_codes(w, np.ones((1, 16)), "int8", axis=0)
    np.testing.assert_array_equal(as_on(GPU, mj.matmul, rows, weights), x @ w)


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
def test_a_tpu_trains_with_ragged_dot_and_no_loop(kind):
    def loss(x, routing, stacks):
        return mj.moe_ffn(x, routing, *stacks, activation_group=16).astype(jnp.float32).sum()

    operands = normal(0, 128, HIDDEN, dtype="bfloat16"), routings(128)[0], stacks_of(kind, 16)
    traced = jax.jit(jax.value_and_grad(loss, 0 if kind == "int8" else (0, 2))).trace(*operands)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "chlo.ragged_dot" in text
    assert "stablehlo.while" not in text and "stablehlo.dot_general" not in text


def test_a_cpu_s_memory_follows_one_expert_even_past_2_to_the_31_weights():
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 7168), (256, 7168, 2048)])
    multiply = jax.jit(functools.partial(mj.grouped_matmul, implementation="xla"))
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = multiply.lower(x, w, jax.ShapeDtypeStruct((256,), "int32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 7168 * 2048

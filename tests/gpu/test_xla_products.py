"""What the default products compile to on GPUs, at DeepSeek-V3's sizes."""

import functools

import jax
import jax.numpy as jnp
import pytest

import moe_jax as mj
from moe_jax.ops.core.target import Hints
from moe_jax.ops.products import held_ffn
from moe_jax.quant.layouts import Format
from moe_jax.quant.qarray import CODE_DTYPES, encode
from tests.gpu.cards import CARDS
from tests.gpu.programs import large_reductions, loops, products, temporary_bytes

pytestmark = pytest.mark.compile_gpu

EXPERTS, HIDDEN, INNER, TOP_K = 32, 7168, 2048, 8
MATRIX = HIDDEN * INNER
FORMATS = {
    "int8": Format("int8", -2, 32, "bfloat16"),
    "int4": Format("int4", -2, 32, "bfloat16"),
    "fp8": Format("fp8", -2, 128),
}
KINDS = ["bfloat16", *FORMATS]
EVERY_CASE = [(card, kind) for card in CARDS for kind in KINDS]
# Where the cards get the same program but for its tiles.
SOME_CASES = [("H100", "fp8"), ("A100", "int8"), ("B200", "int4"), ("H100", "bfloat16")]


def weight(card, kind, *shape):
    """As `load` would pack it."""
    if kind not in FORMATS:
        return jax.ShapeDtypeStruct(shape, kind)
    scales = (*shape[:-2], shape[-2] // FORMATS[kind].group_size, shape[-1])

    def packed():
        w = encode(jnp.zeros(shape, CODE_DTYPES[kind]), jnp.zeros(scales), FORMATS[kind])
        return mj.pack(w, device_kind=CARDS[card].kind)

    return jax.eval_shape(packed)


def ffn(x, routing, stacks, occupancy=1.0):
    return held_ffn(x, routing, stacks, 32, None, Hints(occupancy))


def compiled(card, kind, tokens, function=ffn, experts=EXPERTS):
    x, slots = jax.ShapeDtypeStruct((tokens, HIDDEN), "bfloat16"), (tokens, TOP_K)
    routing = mj.Routing(*(jax.ShapeDtypeStruct(slots, dtype) for dtype in ("int32", "float32")))
    shapes = [(HIDDEN, INNER), (HIDDEN, INNER), (INNER, HIDDEN)]
    stacks = tuple(weight(card, kind, experts, *shape) for shape in shapes)
    return CARDS[card].compile(function, x, routing, stacks)


def is_fused(card, kind):
    """Whether XLA can dequantize inside a product, as docs/accelerators.md says."""
    return kind == "bfloat16" or (
        jax.__version_info__ >= (0, 12) and (card, kind) != ("A100", "fp8")
    )


@pytest.mark.parametrize(("card", "kind"), SOME_CASES)
def test_one_token_reads_only_its_experts_and_along_their_rows(card, kind):
    program = compiled(card, kind, 1)
    assert not loops(program) and not products(program)
    assert large_reductions(program, MATRIX) == [(TOP_K * MATRIX, False)] * 3
    assert temporary_bytes(program) < TOP_K * MATRIX / 2  # Their int4 codes, gathered.


@pytest.mark.parametrize(("card", "kind"), EVERY_CASE)
def test_32_tokens_read_the_stack_once(card, kind):
    program = compiled(card, kind, 32, experts=16)
    assert not loops(program) and not large_reductions(program, MATRIX)
    dtypes, _, multiply_adds = zip(*products(program), strict=True)
    assert set(dtypes) == {"bf16"} and sum(multiply_adds) == 32 * 3 * 16 * MATRIX
    # A dequantized stack would be 32 times MATRIX.
    assert temporary_bytes(program) < (2 if is_fused(card, kind) else 18) * MATRIX


def test_a_device_with_a_sixteenth_of_the_experts_reads_few_of_them():
    program = compiled("H100", "int8", 2, functools.partial(ffn, occupancy=1 / 16), experts=16)
    assert not loops(program)
    assert {terms // MATRIX for terms, _ in large_reductions(program, MATRIX)} == {3, 16}


@pytest.mark.parametrize(("card", "kind"), SOME_CASES[:3])
def test_a_projection_of_few_rows_copies_no_weights(card, kind):
    x = jax.ShapeDtypeStruct((8, 16384), "bfloat16")
    multiply = functools.partial(mj.matmul, activation_group=32)
    program = CARDS[card].compile(multiply, x, weight(card, kind, 16384, HIDDEN))
    assert not loops(program)
    assert temporary_bytes(program) < (4e6 if is_fused(card, kind) else 140e6)


@pytest.mark.parametrize(("card", "kind"), SOME_CASES)
def test_prefill_has_deep_products_and_waits_only_for_overflow(card, kind):
    program = compiled(card, kind, 2048)
    assert loops(program).count(None) == 1
    assert all(dtype == "bf16" and depth >= 1024 for dtype, depth, _ in products(program))
    if kind != "bfloat16":
        assert temporary_bytes(program) < 0.6 * 2 * EXPERTS * MATRIX


@pytest.mark.lengthy
def test_prefill_on_a_mesh_needs_memory_for_its_own_share_of_the_slots():
    tokens = 16_384
    program = compiled("H100", "int8", tokens, functools.partial(ffn, occupancy=1 / 16), 16)
    assert (
        temporary_bytes(program) < 2 * 4 * tokens * HIDDEN
    )  # All slots' rows would be 4 times it.


@pytest.mark.lengthy
def test_training_waits_once_in_each_pass():
    def gradients(x, routing, stacks):
        y, pull_back = jax.vjp(lambda x, stacks: ffn(x, routing, stacks), x, stacks)
        return pull_back(y)

    program = compiled("H100", "bfloat16", 2048, gradients)
    assert loops(program) == [None, None]
    assert all(dtype == "bf16" and depth >= 512 for dtype, depth, _ in products(program))

"""What the XLA versions promise beyond their values, and their schedules for accelerators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax import reference
from moe_jax.ops import xla
from moe_jax.ops.core.target import Target
from moe_jax.quant import to_layout
from tests.ops.harness import assert_close, normal, paged, weight

GPU = Target("cuda", "NVIDIA A100")
MIB = 2**20


def temporary_bytes(op, *shapes, dtype=jnp.bfloat16, **options):
    """Tuples are the shapes of float operands, and lists those of integer ones."""
    specs = [jax.ShapeDtypeStruct(s, dtype if isinstance(s, tuple) else jnp.int32) for s in shapes]
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(functools.partial(op, implementation="xla", **options)).lower(*specs)
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_experts_memory_follows_one_expert_even_past_2_to_the_31_weights():
    expert = 7168 * 2048
    assert temporary_bytes(mj.grouped_matmul, (8, 7168), (256, 7168, 2048), [256]) < 3 * expert


def test_attention_holds_neither_the_cache_nor_queries_by_keys():
    def attend(*operands, **options):
        return mj.mla_attention(*operands[:-1], q_lens=operands[-1], scale=1.0, **options)

    pages, tokens = 60_000, 512  # Over 2^31 values in the cache, and 4 GiB of logits.
    shapes = [(tokens, 16, 512), (tokens, 16, 64), (pages, 64, 512), (pages, 64, 64)]
    assert temporary_bytes(attend, *shapes, [1, 2048], [1], [1]) < 64 * MIB


def test_an_int8_cache_is_not_dequantized_whole_even_for_gradients():
    def total(q_latent, q_rope, *rest):
        return mj.mla_attention(q_latent, q_rope, *rest, scale=1.0, implementation="xla").sum()

    def operands():
        q, latent = jnp.zeros((1, 16, 512)), mj.quantize(jnp.zeros((4096, 64, 512)), "int8", axis=2)
        return (
            q,
            q[..., :2],
            latent,
            jnp.zeros((4096, 64, 2)),
            jnp.zeros((1, 99), int),
            jnp.array([9]),
        )

    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(jax.grad(total)).lower(*jax.eval_shape(operands)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * MIB  # The codes are 128 MiB.


def test_accelerator_schedules_for_experts():
    x, w = normal(0, 200, 16), weight(1, 8, 16, 12)
    dy, options = normal(2, 200, 12), {"out_dtype": jnp.float32}

    @functools.partial(jax.jit, static_argnums=0)
    def value_and_gradients(module, sizes):
        how = options | ({"target": GPU} if module is xla else {})
        return (
            module.grouped_matmul(x, w, sizes, activation_group=None, **how),
            module.transposed_matmul(dy, w, sizes, **how),
            module.weight_gradient(x, dy, sizes, **how),
        )

    side_by_side, in_turn = [30, 0, 70, 20, 20, 20, 20, 9], [0, 0, 190, 0, 0, 0, 1, 0]
    for sizes in map(np.array, (side_by_side, in_turn)):
        assert_close(value_and_gradients(xla, sizes), value_and_gradients(reference, sizes))


def test_packed_experts_are_unpacked_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(xla.experts, "_MOST_UNPACKED", 5 * 128 * 64)
    w = to_layout(mj.quantize(normal(1, 12, 128, 64), "int8", axis=1), "hopper")
    operands = (normal(0, 36, 128), w, np.int32([3, 0, 6] * 4))
    options = {"activation_group": None, "out_dtype": jnp.float32}
    on_tpu = functools.partial(xla.grouped_matmul, target=Target("tpu", "TPU v4"), **options)
    traced = jax.jit(on_tpu).trace(*operands)
    assert "i8[4,128,64]" in str(traced.jaxpr) and "i8[12,128,64]" not in str(traced.jaxpr)
    expected = jax.jit(functools.partial(reference.grouped_matmul, **options))(*operands)
    assert_close(traced.lower().compile()(*operands), expected)


@pytest.mark.skipif(
    jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11),
    reason="this jax has no batched bfloat16 product on a CPU",
)
def test_few_rows_on_a_gpu_are_exact_in_bfloat16():
    rng = np.random.default_rng(0)
    x, w = rng.integers(-128, -100, (3, 7168)), rng.integers(-128, -100, (7168, 16))
    w[3584:] = -1 - w[3584:]  # Running sums pass 2^24 and come back.
    rows = mj.QArray.from_codes(x, np.ones((3, 1)), "int8", axis=1)
    weights = mj.QArray.from_codes(w, np.ones((1, 16)), "int8", axis=0)
    y = xla.matmul(rows, weights, activation_group=None, out_dtype=jnp.float32, target=GPU)
    np.testing.assert_array_equal(y, x @ w)


def test_accelerator_schedule_for_attention():
    rng = np.random.default_rng(0)
    kv_lens, q_lens = [1500, *rng.integers(0, 40, 69)], rng.integers(0, 3, 70, dtype=np.int32)
    q = normal(1, int(q_lens.sum()) + 1, 2, 4)
    operands = (q, *paged(2, kv_lens, 32, (1, 4), (1, 4)), q_lens)
    options = {"scale": 0.5, "max_q_len": 2, "causal": True, "window": 1200}
    actual = jax.jit(functools.partial(xla.paged_attention, target=GPU, **options))(*operands)
    assert_close(
        actual, jax.jit(functools.partial(reference.paged_attention, **options))(*operands)
    )


def test_accelerator_schedules_for_sparse_attention():
    """Two batches of sorted tiles, two chunks of entries, and a key head of its own per tile."""
    rng = np.random.default_rng(0)
    entries, q_lens = np.array([1100, *rng.integers(0, 40, 69)]), rng.integers(0, 3, 70, np.int32)
    *caches, table, _ = paged(2, entries, 32, (2, 4), (2, 4))
    q_lens[0] = 2
    q, kv_lens = normal(1, int(q_lens.sum()) + 1, 4, 4), np.int32(2 * entries + 3)
    sizes = {"block": 4, "stride": 2, "select_block": 4, "num_selected": 5, "max_q_len": 2}
    pages = rng.choice(table[0, :34], (len(q), 2, 3))
    lens = rng.integers(0, 97, (len(q), 2), np.int32)

    def branches(module, **options):
        compressed = functools.partial(module.nsa_compressed_attention, **sizes, **options)
        selected = functools.partial(module.nsa_selected_attention, **options)
        return (
            jax.jit(compressed)(q, *caches, table, kv_lens, q_lens),
            jax.jit(selected)(q, *caches, pages, lens),
        )

    assert_close(branches(xla, scale=0.5, target=GPU), branches(reference, scale=0.5))

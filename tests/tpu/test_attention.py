"""Grouped-query attention over several tiles, blocks and cores, at the sizes of real models."""

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.ops.harness import normal, paged
from tests.tpu.test_kernels import BF16, F32, assert_close, both, two_cores  # noqa: F401

pytestmark = pytest.mark.timeout(120, method="thread")
GRANITE, PAPER = (16, 8, 64, 64), (64, 4, 192, 128)


def operands(heads, page_size, lens, q_lens, dtype):
    """Padding follows ragged queries, and is NaN."""
    num_heads, kv_heads, key, value = heads
    *caches, table, _ = paged(0, lens, page_size, (kv_heads, key), (kv_heads, value), dtype=dtype)
    tokens = len(lens) if q_lens is None else sum(q_lens)
    q = normal(1, tokens + 5 * (q_lens is not None), num_heads, key, dtype=dtype)
    q[tokens:] = np.nan
    return q, *caches, table


def compare(op, *args, q_lens, tiles, **options):
    options |= {"scale": 0.1, "q_lens": q_lens and np.int32(q_lens), "return_lse": True}
    (out, *blocks, lse), expected = both(op, *args, tiles={"keys": 128, **tiles}, **options)
    assert_close(out, expected[0], 1e-5 if out.dtype == F32 else 2**-6)
    np.testing.assert_array_equal(blocks, expected[1:-1])
    np.testing.assert_allclose(lse, expected[-1], atol=1e-5)


@pytest.mark.pallas
@pytest.mark.parametrize(
    ("heads", "page_size", "q_lens", "kv_lens", "options", "dtype", "tiles"),
    [
        (GRANITE, 64, [1, 45, 0, 1], [130, 300, 9, 20], {}, BF16, {"rows": 64, "heads": 4}),
        ((64, 4, 256, 128), 4096, None, [700, 0, 3], {"window": 400}, BF16, {"key_splits": 2}),
        ((6, 2, 128, 128), 48, [9, 3], [420, 2], {"window": 280}, F32, {"rows": 24, "heads": 1}),
        ((16, 16, 256, 128), 16, [3, 2], [140, 5], {"causal": False}, BF16, {}),
    ],
    ids=["granite prefill", "paper window", "prefill window", "not causal"],
)
def test_paged_attention(heads, page_size, q_lens, kv_lens, options, dtype, tiles):
    args = *operands(heads, page_size, kv_lens, q_lens, dtype), np.int32(kv_lens)
    compare(mj.paged_attention, *args, q_lens=q_lens, tiles=tiles, **options)


@pytest.mark.pallas
def test_nan_reaches_only_the_queries_whose_window_holds_it():
    q, k, v, table = operands((8, 2, 128, 128), 64, [140], [20], BF16)
    v[table[0, 1], 60, 1, 5] = np.nan
    options = {"tiles": {"keys": 128}, "scale": 0.1, "q_lens": np.int32([20]), "window": 6}
    out, expected = both(mj.paged_attention, q, k, v, table, np.int32([140]), **options)
    assert np.isnan(expected).sum() == 6 * 4
    np.testing.assert_allclose(np.float32(out), np.float32(expected), atol=2**-5)


@pytest.mark.pallas
def test_compressed_attention_selects_among_several_blocks_of_keys():
    kv_lens, q_lens = [1130, 7, 600], [11, 9, 1]
    entries = [(n - 6) // 2 + 1 for n in kv_lens]
    args = *operands((6, 2, 128, 128), 12, entries, q_lens, F32), np.int32(kv_lens)
    sizes = {"block": 6, "stride": 2, "select_block": 4, "num_selected": 40}
    tiles = {"keys": 256, "rows": 64, "heads": 1}
    compare(mj.nsa_compressed_attention, *args, q_lens=q_lens, tiles=tiles, **sizes)


@pytest.mark.pallas
def test_selected_attention_brings_in_its_pages_by_tiles():
    kv_lens, q_lens = [700, 70], [2, 1]
    q, *cache = operands(PAPER, 128, kv_lens, q_lens, BF16)
    blocks = np.random.default_rng(0).integers(-1, 11, (4, 4, 5), np.int32)
    args = q[:4], *cache, np.int32(kv_lens), blocks
    compare(mj.nsa_selected_attention, *args, q_lens=q_lens, tiles={"items": 3}, select_block=64)


@pytest.mark.parametrize(("kv_heads", "head_dim", "row"), [(4, 48, (2, 128)), (3, 6, (3, 128))])
def test_the_layer_steps_the_same_over_the_cache_of_a_tpu(kv_heads, head_dim, row):
    def init(key, shape, dtype):
        return normal(0, *shape, scale=shape[0] ** -0.5)

    sizes = {"num_kv_heads": kv_heads, "head_dim": head_dim}
    layer = mj.nn.Attention(12, 2 * kv_heads, **sizes, kernel_init=init, rngs=nnx.Rngs(0))
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        shapes = jax.eval_shape(lambda: layer.init_cache(2, 5))
    assert shapes.keys.shape == shapes.values.shape == (2, 5, *row)

    @jax.jit
    def stepped_and_whole(x, cache):
        table, lens = np.array([[1], [0]]), np.array([5, 5])
        return layer.step(x.reshape(10, 12), cache, table, lens, q_lens=lens)[0], layer(x)

    cache = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
    stepped, whole = stepped_and_whole(normal(1, 2, 5, 12), cache)
    np.testing.assert_allclose(stepped, whole.reshape(10, 12), atol=1e-5)

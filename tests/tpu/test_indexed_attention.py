"""DeepSeek Sparse Attention over several squares of keys, blocks, grid steps and cores."""

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.quant import to_layout
from tests.ops.harness import as_int8, normal, paged
from tests.tpu.test_kernels import assert_close, both, two_cores  # noqa: F401

pytestmark = [pytest.mark.pallas, pytest.mark.timeout(120, method="thread")]


def test_the_choice_among_several_squares_of_keys():
    """Scores are small integers, so ties cross every edge. A run has a query that takes all."""
    cache, table, kv_lens = paged(0, [17_000, 16_900, 1100], 1024, (128,))
    q, weights = np.rint(normal(1, 10, 3, 128)), np.rint(normal(2, 10, 3))
    q[..., 2:], q[0, :, 0], weights[0] = 0, 1, 1
    cache[table[0, 0], 600, 0] = -np.inf  # It scores zero, unless heads of padding make NaN of it.
    starts = np.int32([0, 0, 16_890, 520, 0, 0, 0, 600, 7, 0])
    options = {"top_k": 200, "q_lens": np.int32([1, 3, 5]), "starts": starts}
    tiles = {"queries": 8, "keys": 8192}
    chosen, expected = both(
        mj.choose_tokens, q, weights, np.rint(cache), table, kv_lens, tiles=tiles, **options
    )
    np.testing.assert_array_equal(chosen, expected)
    assert min(chosen[token].max() for token in (0, 1, 3)) > 128 * 128


@pytest.mark.parametrize(("page_size", "is_int8"), [(48, False), (16, True), (256, True)])
def test_attention_takes_only_its_own_token_from_a_word(page_size, is_int8):
    """Every token that no query chose holds NaN."""
    latent, rope, table, kv_lens = paged(0, [420], page_size, (256,), (128,))
    indices = np.full((3, 131), -1, np.int32)
    indices[0], indices[2, :3] = 3 * np.arange(131), (1, 130, 419)
    unread = np.setdiff1d(np.arange(420), indices)
    for cache in (latent, rope):
        cache[table[0, unread // page_size], unread % page_size] = np.nan
    latent = to_layout(as_int8(latent), "tpu_pages") if is_int8 else latent
    args = normal(1, 3, 5, 256), normal(2, 3, 5, 128), latent, rope, table, kv_lens
    options = {"scale": 0.1, "q_lens": np.int32([3]), "indices": indices, "return_lse": True}
    (out, lse), expected = both(mj.mla_attention, *args, tiles={"keys": 128, "items": 2}, **options)
    assert_close(out, expected[0], 1e-5)
    np.testing.assert_allclose(lse, expected[1], atol=1e-5)

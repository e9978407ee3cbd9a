import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from tests.native import harness
from tests.native.harness import WILD, normal


def attention(op, implementation, **options):
    return jax.jit(
        lambda *arrays, q_lens: op(
            *arrays,
            q_lens=q_lens,
            scale=0.2,
            return_lse=True,
            implementation=implementation,
            **options,
        )
    )


def assert_attends_like_reference(op, arrays, sequences, **options):
    ours, theirs = attention(op, "native", **options), attention(op, "reference", **options)
    for table, kv_lens, q_lens in sequences:
        table, kv_lens, q_lens = (np.asarray(x, np.int32) for x in (table, kv_lens, q_lens))
        arguments = (*arrays, table, kv_lens)
        expected = theirs(*arguments, q_lens=q_lens)
        run = jax.tree_util.Partial(ours, q_lens=q_lens)
        for actual in harness.on_each_instruction_set(run, *arguments):
            harness.assert_close(actual, expected, 4e-6)


def ragged_sequences(rng, pages):
    """Decode, a few queries and prefill; alone, so that the keys are split, and together."""
    table = rng.permutation(pages)[: pages // 3 * 3].reshape(3, -1)
    lengths = [
        ([300, 0, 0], [1, 0, 0]),
        ([1, 0, 290], [1, 1, 3]),
        ([0, 299, 0], [0, 9, 0]),
        ([130, 33, 2], [60, 2, 5]),
    ]
    return [(table, kv_lens, q_lens) for kv_lens, q_lens in lengths]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "value_width", "page_size", "dtype", "options"),
    [
        (4, 2, 64, 64, 64, jnp.bfloat16, {}),
        (10, 2, 290, 150, 16, jnp.bfloat16, {"window": 110}),
        (3, 3, 13, 37, 1, jnp.float16, {"window": 150}),
        (9, 1, 5, 3, 300, jnp.float32, {"causal": False, "window": 7}),
    ],
)
def test_paged_attention(heads, kv_heads, width, value_width, page_size, dtype, options):
    rng = np.random.default_rng(0)
    pages = 3 * -(-300 // page_size)
    caches = [normal(rng, (pages, page_size, kv_heads, d), dtype) for d in (width, value_width)]
    arrays = (normal(rng, (70, heads, width)), *caches)
    sequences = ragged_sequences(rng, pages)
    assert_attends_like_reference(mj.paged_attention, arrays, sequences, **options)


@pytest.mark.parametrize("heads", [3, 20])
def test_mla_attention(heads):
    rng = np.random.default_rng(0)
    queries = [normal(rng, (70, heads, width)) for width in (43, 6)]
    caches = [normal(rng, (129, 7, width), jnp.bfloat16) for width in (43, 6)]
    assert_attends_like_reference(mj.mla_attention, (*queries, *caches), ragged_sequences(rng, 129))


@pytest.mark.parametrize("heads", [3, 20])
def test_mla_attention_over_int8_with_wild_pages_and_lengths(heads):
    rng = np.random.default_rng(0)
    queries = [normal(rng, (70, heads, width)) for width in (43, 6)]
    codes, scales = rng.integers(-128, 128, (129, 7, 43), np.int8), normal(rng, (129, 7, 1)) / 128
    caches = (
        mj.QArray.from_codes(codes, scales, "int8", axis=-1),
        normal(rng, (129, 7, 6), "float16"),
    )
    sequences = ragged_sequences(rng, 129)
    choices = [*WILD, 0, 1, 3, 40, 128, 129]
    sequences += [[rng.choice(choices, np.shape(x)) for x in sequences[0]] for _ in range(4)]
    assert_attends_like_reference(mj.mla_attention, (*queries, *caches), sequences)


def test_pages_and_lengths_cannot_leave_the_arrays():
    rng = np.random.default_rng(0)
    arrays = (normal(rng, (12, 2, 9)), normal(rng, (4, 5, 1, 9)), normal(rng, (4, 5, 1, 3)))
    choices = [*WILD, 0, 1, 3, 4, 11, 16]
    sequences = [[rng.choice(choices, shape) for shape in [(3, 3), 3, 3]] for _ in range(40)]
    assert_attends_like_reference(mj.paged_attention, arrays, sequences, window=6)


@pytest.mark.parametrize("tokens", [3, 40])
def test_nan_in_one_value_reaches_only_the_queries_that_see_it(tokens):
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, (tokens, 2, 8)), *(normal(rng, (1, tokens, 2, 8)) for _ in range(2))
    v[0, 1, 1, 5] = np.nan
    sequences = [([[0]], [tokens], [tokens])]
    assert_attends_like_reference(mj.paged_attention, (q, k, v), sequences, window=1)


def nsa_branches(q, k_cache, v_cache, table, kv_lens, *, select_block, **options):
    """Both branches over the same cache, the second on the blocks that the first picked."""
    sizes = {"block": 6, "stride": 2, "num_selected": 6}
    operands = (q, k_cache, v_cache, table, kv_lens)
    compressed = mj.nsa_compressed_attention(
        *operands, select_block=select_block, **sizes, **options
    )
    selected = mj.nsa_selected_attention(
        *operands, compressed[1], select_block=select_block, **options
    )
    return compressed, selected


@pytest.mark.parametrize(
    ("heads", "page_size", "select_block", "dtype"),
    [(32, 20, 30, jnp.bfloat16), (2, 7, 2, jnp.float32)],
)
def test_sparse_attention(heads, page_size, select_block, dtype):
    rng = np.random.default_rng(0)
    pages = 3 * -(-300 // page_size)
    caches = [normal(rng, (pages, page_size, 2, width), dtype) for width in (21, 35)]
    sequences = ragged_sequences(rng, pages)
    sequences.append((sequences[0][0], [590, 4, 600], [1, 6, 1]))  # Longer than the tokens' pages.
    choices = [*WILD, 0, 1, 3, 5, 6, 40, 200]
    sequences += [[rng.choice(choices, np.shape(x)) for x in sequences[0]] for _ in range(8)]
    arrays = (normal(rng, (70, heads, 21)), *caches)
    assert_attends_like_reference(nsa_branches, arrays, sequences, select_block=select_block)


def test_one_query_splits_its_keys_and_nan_scores_count_as_zero():
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, (1, 18, 8)), *(normal(rng, (1, 400, 2, 8)) for _ in range(2))
    k[0, 150, 1, 0] = np.nan
    sequences = [([[0]], [400], [1])]
    assert_attends_like_reference(nsa_branches, (q, k, v), sequences, select_block=40)


@pytest.mark.parametrize("heads", [1, 16])
def test_later_tokens_change_no_bit_of_earlier_results(heads):
    rng = np.random.default_rng(0)
    q, cache = normal(rng, (40, heads, 9)), normal(rng, (1, 300, 1, 9))
    paging, options = ([[0]], [300]), {"scale": 0.2, "q_lens": [40], "implementation": "native"}

    @jax.jit
    def branches(q, tokens, entries):
        compressed, _ = nsa_branches(q, entries, entries, *paging, select_block=30, **options)
        blocks = {"blocks": compressed[1], "select_block": 30}
        selected = mj.nsa_selected_attention(q, tokens, tokens, *paging, **blocks, **options)
        window = mj.paged_attention(q, tokens, tokens, *paging, window=150, **options)
        return *compressed, selected, window

    def changed_from_token_281(value):
        arrays = q.copy(), cache.copy(), cache.copy()
        arrays[0][21:], arrays[1][0, 281:], arrays[2][0, 138:] = value, value, value
        return list(harness.on_each_instruction_set(branches, *arrays))

    before = jax.tree.leaves(changed_from_token_281(0))
    for value in (50, np.inf, np.nan):
        for old, new in zip(before, jax.tree.leaves(changed_from_token_281(value)), strict=True):
            assert np.isfinite(np.asarray(new)[:21]).all()
            assert np.asarray(new)[:21].tobytes() == np.asarray(old)[:21].tobytes()


@pytest.mark.parametrize(("window", "key_width"), [(None, 75), (100, 64)])
def test_many_bfloat16_queries_keep_nan_from_those_that_do_not_see_it(window, key_width):
    """Where there are bfloat16 instructions, probabilities are rounded as the result is."""
    rng = np.random.default_rng(0)
    q = normal(rng, (70, 36, key_width), jnp.bfloat16)
    k, v = (normal(rng, (60, 16, 2, width), jnp.bfloat16) for width in (key_width, 99))
    v[:, 12, 0, 5] = np.where(rng.random(60) < 0.1, np.nan, 0)
    ours, theirs = (
        attention(mj.paged_attention, i, window=window) for i in ("native", "reference")
    )
    for table, *lengths in ragged_sequences(rng, 60):
        kv_lens, q_lens = np.int32(lengths)
        expected, expected_lse = theirs(q, k, v, table, kv_lens, q_lens=q_lens)
        run = jax.tree_util.Partial(ours, q_lens=q_lens)
        for actual, lse in harness.on_each_instruction_set(run, q, k, v, table, kv_lens):
            harness.assert_close(actual, expected, 2**-7)
            harness.assert_close(lse, expected_lse, 4e-6)


def small_integers(rng, shape, dtype):
    """Their products and sums are exact in any order, and often tie."""
    return rng.integers(-2, 3, shape).astype(dtype)


@pytest.mark.parametrize(
    ("heads", "width", "page_size", "top_k", "dtype"),
    [(2, 5, 7, 3, jnp.float16), (20, 32, 64, 130, jnp.bfloat16), (16, 9, 1, 1, jnp.float32)],
)
def test_choose_tokens_is_exact(heads, width, page_size, top_k, dtype):
    rng = np.random.default_rng(0)
    pages = 3 * -(-1600 // page_size)
    q = small_integers(rng, (24, heads, width), dtype)
    weights = small_integers(rng, (24, heads), np.float32)
    weights[0], weights[1], weights[2] = -1, 0, -0.0
    cache = small_integers(rng, (pages, page_size, width), dtype)
    cache.flat[rng.integers(0, cache.size, 30)] = rng.choice([np.nan, np.inf, -np.inf], 30)
    sequences = ragged_sequences(rng, pages)
    table = sequences[0][0]
    # Long enough for threads to split the keys, and on either side of `top_k`.
    sequences += [(table, [1600, 0, 0], [1, 0, 0]), (table, [1599, top_k + 4, 9], [3, 9, 1])]
    choices = [*WILD, 0, 1, 3, 40, 200]
    sequences += [[rng.choice(choices, np.shape(x)) for x in sequences[0]] for _ in range(4)]
    ours, theirs = (
        how(mj.choose_tokens, top_k=top_k) for how in (harness.native, harness.reference)
    )
    for sequence in sequences:
        table, kv_lens, q_lens = (np.asarray(x, np.int32) for x in sequence)
        operands = (q, weights, cache, table, kv_lens)
        for starts in np.int32([np.zeros(24), rng.choice(choices, 24)]):
            expected = theirs(*operands, q_lens=q_lens, starts=starts)
            run = jax.tree_util.Partial(ours, q_lens=q_lens, starts=starts)
            for actual in harness.on_each_instruction_set(run, *operands):
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("heads", "dtype"), [(3, "int8"), (20, "float16")])
def test_mla_attention_over_wild_indices(heads, dtype):
    rng = np.random.default_rng(0)
    queries = [normal(rng, (70, heads, width)) for width in (43, 6)]
    latent, rope = (normal(rng, (129, 7, width), "float16") for width in (43, 6))
    latent = mj.quantize(latent, "int8", axis=-1) if dtype == "int8" else latent
    indices = np.int32(rng.choice([*WILD, *range(300)], (70, 150)))
    indices[:40] = np.arange(150)  # Neighbours that see the same tokens share a tile.
    indices[20:40, 80] = -1
    arrays, sequences = (*queries, latent, rope), ragged_sequences(rng, 129)
    assert_attends_like_reference(mj.mla_attention, arrays, sequences, indices=indices)


def test_attention_over_a_selection_copies_no_cache():
    q, cache = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1, 2, 8), (999, 32, 1, 8)])
    latent, paging = cache.update(shape=(999, 32, 8)), (np.int32([[0]]), np.int32([9]))
    nsa = harness.native(mj.nsa_selected_attention, scale=1, select_block=16)
    dsa = harness.native(mj.mla_attention, scale=1)
    for program in (
        nsa.lower(q, cache, cache, *paging, np.int32([[[0]]])),
        dsa.lower(q, q, latent, latent, *paging, indices=np.int32([[0]])),
    ):
        assert program.compile().memory_analysis().temp_size_in_bytes < cache.size


def test_write_cache_is_in_place_and_skips_wild_slots():
    rng = np.random.default_rng(0)
    cache, rows = normal(rng, (3, 4, 2, 5), jnp.bfloat16), normal(rng, (9, 2, 5), jnp.bfloat16)
    slots = np.int32([*WILD, 12, 11, 0, 5])
    expected = cache.reshape(12, 2, 5).copy()
    expected[[11, 0, 5]] = rows[-3:]
    donated = jnp.array(cache)
    address = donated.unsafe_buffer_pointer()
    write = jax.jit(harness.native(mj.write_cache), donate_argnums=0)
    written = write(donated, rows, slots)
    assert written.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(np.asarray(written).reshape(expected.shape), expected)

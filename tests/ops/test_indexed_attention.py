"""`choose_tokens` and `mla_attention(indices=)`, against dense masked versions in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.ops.token_slots import selected_slots
from moe_jax.quant import to_layout
from tests.ops.harness import FLOATS, Runner, as_float32, as_int8, assert_close, normal, paged
from tests.ops.test_sparse_attention import assert_dense, queries_of
from tests.ops.test_transformations import cpu_mesh, mapped

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
PAGE, SCALE = 64, 0.1
half_the_examples = settings(max_examples=-(-settings().max_examples // 2))


def tokens_of(cache, pages, count):
    cache = mj.dequantize(cache) if isinstance(cache, mj.QArray) else cache
    pages = pages[: -(-count // cache.shape[1])]
    return as_float32(cache)[pages].reshape(-1, cache.shape[2])[:count].astype(float)


@pytest.fixture
def choose(every):
    """The best 4 for each of a sequence's last queries, then for padding: four queries in all.

    A token's score is its value times the first weight, or if negative, minus it times the second.
    The sizes and dtype are ones that every kernel takes.
    """

    def best(values, queries=1, starts=(0, 0, 0, 0), weights=(1, -1)):
        cache = np.full((12 * PAGE, 128), np.nan, jnp.bfloat16)
        cache[: len(values)] = 0
        cache[: len(values), 0] = values
        q = np.zeros((4, 32, 128), jnp.bfloat16)
        q[..., 0] = [1, -1] * 16
        table = np.array([[INT_MAX] * 12, range(11, -1, -1)])
        table[1, -(-len(values) // PAGE) :] = INT_MIN
        operands = q, np.tile(np.float32(weights) / 16, (4, 16)), cache.reshape(12, PAGE, 128)[::-1]
        options = {"top_k": 4, "q_lens": np.array([0, queries]), "starts": np.array(starts)}
        chosen = every(mj.choose_tokens, *operands, table, np.array([0, len(values)]), **options)
        assert chosen.dtype == jnp.int32 and (np.asarray(chosen)[queries:] == -1).all()
        return chosen.tolist()[:queries]

    return best


def test_the_best_tokens_come_in_order_of_position(choose):
    assert choose([1, 7, -9, 3, 0, 8, 2, 5], 2) == [[1, 3, 5, 6], [1, 3, 5, 7]]
    assert choose([1, 7, -9, 3, 0, 8, 2, 5], weights=(-1, -1)) == [[0, 3, 4, 6]]


def test_the_lower_position_wins_a_tie(choose):
    assert choose([2, 2, 3, 2, 2, 3, 2]) == [[0, 1, 2, 5]]
    assert choose(np.zeros(700)) == [[0, 1, 2, 3]]
    for edge in (64, 128, 256, 512):
        values = np.zeros(700)
        values[edge - 1 :], values[699] = 1, 2
        assert choose(values) == [[edge - 1, edge, edge + 1, 699]]


def test_zeros_of_either_sign_tie(choose):
    tiny = 2.0**-100  # Its square rounds to a zero.
    assert choose([-tiny, 0, tiny, -0.0] * 2, weights=(tiny, -tiny)) == [[0, 1, 2, 3]]
    assert choose([0, -0.0, tiny, -tiny] * 2, weights=(-tiny, -tiny)) == [[0, 1, 2, 3]]


def test_nan_counts_as_infinite_and_only_once_it_is_seen(choose):
    values = [9, np.inf, np.nan, 8, -np.nan, np.inf, np.nan]
    assert choose(values, 3) == [[0, 1, 2, 4], [1, 2, 4, 5], [1, 2, 4, 5]]
    assert choose([1, 2, 3, 4, 5, np.nan], 2) == [[1, 2, 3, 4], [2, 3, 4, 5]]


def test_a_score_of_minus_infinity_is_still_chosen(choose):
    values = [-np.inf, -np.inf, -np.inf, -3, -np.inf, -np.inf]
    assert choose(values, 3, starts=(1, 0, 2, 0)) == [[1, 2, 3, -1], [0, 1, 2, 3], [2, 3, 4, 5]]


def test_fewer_tokens_than_top_k_and_more_queries_than_tokens(choose):
    assert choose([-5, np.nan], 3) == [[-1] * 4, [0, -1, -1, -1], [0, 1, -1, -1]]
    assert choose([], 1) == [[-1] * 4]


def test_starts(choose):
    values = -(np.arange(700.0) // 4)
    expected = [[0, 1, 2, 3], [510, 511, 512, 513], [698, -1, -1, -1], [-1] * 4]
    assert choose(values, 4, starts=(INT_MIN, 510, 698, INT_MAX)) == expected
    assert choose(values[:6], 2, starts=(5, -1, 0, 0)) == [[-1] * 4, [0, 1, 2, 3]]


def check_choice(
    run, sizes, page_size, kv_lens, q_lens, top_k, dtype="bfloat16", starts=False, exact=True
):
    """Small integers make every score exact, and many equal. Otherwise the cut may move a bit."""
    (heads, width), queries = sizes, queries_of(kv_lens, q_lens)
    tokens = len(queries) + (q_lens is not None)
    cache, table, lens = paged(0, kv_lens, page_size, (width,), dtype=dtype)
    q, weights = normal(1, tokens, heads, width, dtype=dtype), normal(2, tokens, heads)
    if exact:
        q, weights, cache = map(np.rint, (q, weights, cache))
    firsts = np.random.default_rng(3).integers(-9, max(kv_lens) // 2 + 1, tokens) * starts
    options = {"q_lens": q_lens and np.array(q_lens), "starts": firsts if starts else None}
    options |= {"top_k": top_k, "max_q_len": q_lens and max(*q_lens, 1)}
    chosen = np.asarray(run(mj.choose_tokens, q, weights, cache, table, lens, **options))
    assert chosen.shape == (tokens, top_k) and (chosen[len(queries) :] == -1).all()
    keys = [tokens_of(cache, pages, n) for pages, n in zip(table, kv_lens, strict=True)]
    for token, (b, t) in enumerate(queries):
        first = max(firsts[token], 0)
        seen = keys[b][first : max(t + 1, 0)]
        scores = weights[token] @ np.maximum(q[token].astype(float) @ seen.T, 0)
        best = np.sort(np.argsort(-scores, kind="stable")[:top_k])
        taken = chosen[token, : len(best)] - first
        assert (chosen[token, len(best) :] == -1).all()
        if exact:
            np.testing.assert_array_equal(taken, best)
        else:
            assert (np.diff(taken, prepend=-1) > 0).all()
            left = np.delete(scores, taken).max(initial=-np.inf)
            assert left <= scores[taken].min(initial=np.inf) + 1e-5 * np.abs(scores).max(initial=0)


@pytest.mark.parametrize(
    ("heads", "page_size", "kv_lens", "q_lens", "top_k"),
    [
        pytest.param(64, 64, [4500, 0, 2049, 70], None, 2048, id="decode"),
        pytest.param(32, 16, [1290, 9, 140], [13, 0, 19], 128, id="prefill",
                     marks=pytest.mark.essential),
    ],
)  # fmt: skip
def test_choice_at_model_sizes(run, heads, page_size, kv_lens, q_lens, top_k):
    check_choice(run, (heads, 128), page_size, kv_lens, q_lens, top_k)
    check_choice(run, (heads, 128), page_size, kv_lens, q_lens, top_k, exact=False)


def test_top_k_beyond_the_tables_capacity(run):
    check_choice(run, (32, 128), PAGE, [70, 3], [2, 1], 256, starts=True)


def test_ties_throughout_a_long_sequence(quick):
    check_choice(quick, (2, 1), 100, [40_000, 9000], [2, 3], 7000, starts=True)


def test_the_choice_clamps_wild_lengths_and_pages(quick):
    q, weights, cache = (np.rint(normal(0, *s)) for s in [(3, 2, 4), (3, 2), (4, 2, 4)])
    table, kv_lens = np.array([[-7, INT_MAX], [0, 9], [1, 2]]), np.array([4, INT_MAX, INT_MIN])
    for q_lens in ([1, 1, 1], [-1, 2, 1], [1, INT_MAX, INT_MAX]):

        def choose(q_lens, implementation):
            how = {"top_k": 2, "implementation": implementation}
            return mj.choose_tokens(q, weights, cache, table, kv_lens, q_lens=q_lens, **how)

        quick.check(choose, np.array(q_lens))


@st.composite
def batches(draw):
    kv_lens = draw(st.lists(st.integers(0, 600), min_size=1, max_size=3))
    q_lens = draw(st.none() | st.tuples(*(st.integers(0, 20) for _ in kv_lens)))
    return draw(st.sampled_from([3, 1, 16, 100, 257])), kv_lens, q_lens, draw(st.integers(1, 300))


@seed(0)
@half_the_examples
@given(
    batch=batches(),
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 40)),
    dtype=st.sampled_from(FLOATS),
    starts=st.booleans(),
)
def test_choice_on_odd_shapes(quick, batch, sizes, dtype, starts):
    check_choice(quick, sizes, *batch, dtype=dtype, starts=starts)


@pytest.fixture
def average(every):
    """Attends with three zero queries to the tokens of one sequence; all other slots hold NaN.

    Returns each query's mean of the values, and how many it read.
    """

    def attend(values, indices, queries=3, **options):
        cache = np.full((3, PAGE, 512), np.nan, jnp.bfloat16)
        cache[1, : len(values)] = np.array(values)[:, None]
        q = np.zeros((3, 16, 512), jnp.bfloat16)
        indices = np.array([[*row, *[-1] * (8 - len(row))] for row in indices])
        operands = q, q[..., :64], cache, cache[..., :64], [[1, INT_MAX]], [len(values)]
        options |= {"scale": 1.0, "q_lens": [queries], "indices": indices, "return_lse": True}
        out, lse = map(as_float32, every(mj.mla_attention, *operands, **options))
        for rows in (out.reshape(3, -1), lse):
            np.testing.assert_array_equal(rows, rows[:, :1].repeat(rows.shape[1], 1))
        return out[:, 0, 0].tolist(), pytest.approx(np.exp(lse[:, 0]).tolist(), abs=1e-4)

    return attend


def test_only_the_chosen_tokens_are_read(average):
    values = [np.nan, 1, np.inf, 3, 7]
    assert average(values, [[1], [1, 3], [3, 4]]) == ([1, 2, 5], [1, 2, 2])
    out, _ = average(values, [[1], [0, 3], [4]])
    np.testing.assert_array_equal(out, [1, np.nan, 7])


def test_negative_huge_and_future_indices_pick_nothing(average):
    indices = [[-1, INT_MIN, INT_MAX, 2], [0, 2, 3, 64], [-2, 1, INT_MAX - 1, 3, 4]]
    assert average([1, 3, 5, 9], indices) == ([0, 3, 6], [0, 2, 2])


def test_indices_may_repeat_and_come_in_any_order(average):
    assert average([1, 3, 5, 9], [[1, 1], [0, 2], [3]]) == ([3, 3, 9], [1, 2, 1])
    assert average([1, 3, 5, 9], [[1, 0], [2, 0, 2, 0], [3, -1, 1, 3]]) == ([2, 3, 6], [2, 2, 2])


def test_without_causality_all_cached_tokens_count_but_padding_reads_none(average):
    indices = [[0, 3, 4], [2], [1]]
    assert average([1, 3, 5, 9], indices, queries=2, causal=False) == ([5, 5, 0], [2, 1, 0])


def check_attention(
    run, sizes, page_size, kv_lens, q_lens, count, dtype="bfloat16", layout=None, causal=True
):
    """Indices come in any order, and may be repeated, negative or in the future."""
    (heads, *widths), queries = sizes, queries_of(kv_lens, q_lens)
    tokens = len(queries) + (q_lens is not None)
    q = [normal(i, tokens, heads, width, dtype=dtype) for i, width in enumerate(widths)]
    latent, rope, table, lens = paged(2, kv_lens, page_size, *((n,) for n in widths), dtype=dtype)
    latent = to_layout(as_int8(latent), layout) if layout else latent
    indices = np.random.default_rng(3).integers(-1, max(kv_lens) + 2, (tokens, count))
    options = {"q_lens": q_lens and np.array(q_lens), "scale": SCALE, "return_lse": True}
    options |= {"indices": indices, "causal": causal}
    actual = run(mj.mla_attention, *q, latent, rope, table, lens, **options)
    rows, q = [], np.concatenate(q, -1).astype(float)
    keys = [
        np.concatenate([tokens_of(cache, pages, n) for cache in (latent, rope)], -1)
        for pages, n in zip(table, kv_lens, strict=True)
    ]
    for token, (b, t) in enumerate(queries):
        seen = keys[b][np.intersect1d(indices[token], np.arange(t + 1 if causal else kv_lens[b]))]
        weights = np.exp(SCALE * q[token] @ seen.T)
        total = weights.sum(-1)
        with np.errstate(divide="ignore"):
            rows.append(((weights / total[:, None]) @ seen[:, : widths[0]], np.log(total)))
    assert_dense(actual, rows)


@pytest.mark.parametrize(
    ("heads", "page_size", "kv_lens", "q_lens", "count", "layout"),
    [
        pytest.param(128, 64, [2600, 0, 70], None, 2048, None, id="decode"),
        pytest.param(20, 16, [400, 9, 140], [3, 0, 2], 256, None, id="prefill",
                     marks=pytest.mark.essential),
        pytest.param(16, 64, [400, 40], None, 256, "plain", id="int8"),
        pytest.param(16, 64, [400, 40], None, 256, "tpu_pages", id="int8 in tpu_pages"),
    ],
)  # fmt: skip
def test_attention_at_model_sizes(run, heads, page_size, kv_lens, q_lens, count, layout):
    check_attention(run, (heads, 512, 64), page_size, kv_lens, q_lens, count, layout=layout)


@seed(1)
@half_the_examples
@given(
    batch=batches(),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 20)),
    dtype=st.sampled_from(FLOATS),
    layout=st.sampled_from([None, "plain"]),
    causal=st.booleans(),
)
def test_attention_on_odd_shapes(quick, batch, sizes, dtype, layout, causal):
    check_attention(quick, sizes, *batch, dtype=dtype, layout=layout, causal=causal)


def test_the_references_on_several_sequences():
    check_choice(Runner("reference"), (3, 5), 7, [90, 0, 4], [3, 0, 5], 9, starts=True)
    check_attention(Runner("reference"), (3, 5, 2), 7, [90, 0, 4], [3, 0, 5], 40, layout="plain")


@pytest.mark.slow
def test_attention_over_all_tokens_is_dense_attention_with_its_gradients():
    *caches, table, kv_lens = paged(0, [40, 3], 8, (6,), (2,))
    floats = normal(1, 6, 3, 6), normal(2, 6, 3, 2), *caches
    paging = {"block_table": table, "kv_lens": kv_lens, "q_lens": np.array([4, 1])}

    def gradients(indices, implementation):
        def loss(*floats):
            options = {"indices": indices, "implementation": implementation, "return_lse": True}
            out, lse = mj.mla_attention(*floats, **paging, scale=0.3, **options)
            return (out**2).sum() + lse[:5].sum()

        return jax.jit(jax.value_and_grad(loss, range(4)))(*floats)

    assert_close(gradients(np.tile(np.arange(45), (6, 1)), None), gradients(None, "reference"))


def test_slots_at_the_end_of_int32():
    size = INT_MAX // 7  # With seven pages.
    indices = np.int32([[7 * size - 1, INT_MAX, size, INT_MIN, 7 * size, 7 * size - 1]])
    paging = np.int32([[0, INT_MIN, 0, 0, 0, 0, INT_MAX]]), np.int32([INT_MAX]), None
    slots, lens = selected_slots(indices, *paging, pages=(7, size), causal=True)
    assert lens.tolist() == [2] and slots.tolist() == [[0, 7 * size - 1, 0, 0, 0, 0]]


def choose_and_attend(q, cache, kv_lens, *, implementation):
    """Each row of the cache is a sequence of one page, as in training."""
    paging = np.arange(len(cache))[:, None], kv_lens
    how = {"q_lens": kv_lens, "implementation": implementation}
    indices = mj.choose_tokens(q, q[..., 0], cache, *paging, top_k=3, **how)
    return mj.mla_attention(q, q, cache, cache, *paging, indices=indices, scale=0.3, **how)


@pytest.mark.slow
def test_vmap_over_lengths(quick):
    operands = np.rint(normal(0, 14, 2, 4)), np.rint(normal(1, 2, 7, 4)), np.int32([[7, 7], [2, 0]])
    quick.check(mapped(choose_and_attend, (None, None, 0)), *operands)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_sequences(axis_type):
    operands = np.rint(normal(0, 14, 2, 4)), np.rint(normal(1, 2, 7, 4)), np.int32([7, 5])
    sharded = jax.device_put(operands, jax.NamedSharding(cpu_mesh(axis_type=axis_type), jax.P("x")))
    attend = jax.jit(choose_and_attend, static_argnames="implementation")
    expected = attend(*operands, implementation="reference")
    assert_close(attend(*sharded, implementation=None), expected)


@pytest.mark.parametrize(("tokens", "width", "count"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_no_queries_pages_or_indices(tokens, width, count):
    q, cache = np.ones((tokens, 2, 4), np.float32), np.ones((2, 2, 4), np.float32)
    paging = np.zeros((tokens, width), np.int32), np.full(tokens, width)
    options = {"indices": np.zeros((tokens, count), np.int32), "scale": 1.0, "return_lse": True}
    out, lse = mj.mla_attention(q, q, cache, cache, *paging, **options)
    assert_close((out, lse), (0 * q, np.full((tokens, 2), -np.inf, np.float32)))
    if count:
        assert (
            mj.choose_tokens(q, q[..., 0], cache, *paging, top_k=3).tolist() == [[-1] * 3] * tokens
        )

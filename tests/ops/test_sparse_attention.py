"""The compressed and selected branches, against dense masked attention in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import moe_jax as mj
from tests.ops.harness import FLOATS, Runner, as_float32, assert_close, normal, paged

PAPER = {"block": 32, "stride": 16, "select_block": 64, "num_selected": 16}
SCALE = 0.1


def queries_of(kv_lens, q_lens):
    """(sequence, position) of each packed query."""
    q_lens = [1] * len(kv_lens) if q_lens is None else q_lens
    return [(b, t) for b, n in enumerate(kv_lens) for t in range(n - q_lens[b], n)]


def dense(q, k_cache, v_cache, pages, masks):
    """One query over one sequence, with a mask [G, keys]. Returns output, lse and weights."""
    keys, values = (
        np.nan_to_num(c[np.clip(pages, 0, len(c) - 1)].astype(float)).reshape(-1, *c.shape[2:])
        for c in (k_cache, v_cache)
    )
    q = q.astype(float).reshape(keys.shape[1], -1, q.shape[-1])
    weights = np.exp(SCALE * q @ keys.transpose(1, 2, 0)) * masks[:, None]
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        return np.concatenate(weights @ values.swapaxes(0, 1)), np.log(total).ravel(), weights


def assert_dense(actual, rows):
    """Queries past `rows` are padding."""
    out, lse = np.zeros(actual[0].shape), np.full(actual[1].shape, -np.inf)
    for token, row in enumerate(rows):
        out[token], lse[token] = row[:2]
    assert_close(tuple(actual), (out.astype(actual[0].dtype), lse.astype(np.float32)))


def assert_best_blocks(blocks, weights, position, block, stride, select_block, num_selected):
    own, a, b = position // select_block, select_block // stride, block // stride
    count = int(np.clip(own + 1, 0, num_selected))
    chosen = blocks[:count].tolist()
    assert (blocks[count:] == -1).all() and chosen == sorted(set(chosen) & set(range(own + 1)))
    forced = {0, own - 1, own} & set(range(own + 1))
    assert forced <= set(chosen)
    padded = np.concatenate([weights, np.zeros(a + b + own * a)])  # Index -1 is a zero too.
    scores = [
        sum(padded[a * j + a - 1 - m - u] for m in range(a) for u in range(b))
        for j in range(own + 1)
    ]
    worst_taken = min((scores[j] for j in set(chosen) - forced), default=np.inf)
    best_left = max((scores[j] for j in set(range(own + 1)) - set(chosen)), default=0)
    assert best_left <= worst_taken * (1 + 1e-4)


def check_compressed(run, heads, page_size, kv_lens, q_lens, sizes, dtype="bfloat16"):
    (num_heads, kv_heads, key, value), block, stride = heads, sizes["block"], sizes["stride"]
    counts = [max((n - block) // stride + 1, 0) for n in kv_lens]
    *caches, table, _ = paged(0, counts, page_size, (kv_heads, key), (kv_heads, value), dtype=dtype)
    queries = queries_of(kv_lens, q_lens)
    q = normal(1, len(queries) + (q_lens is not None), num_heads, key, dtype=dtype)
    options = {"q_lens": q_lens and np.array(q_lens), "scale": SCALE, "return_lse": True}
    out, blocks, lse = run(
        mj.nsa_compressed_attention, q, *caches, table, np.array(kv_lens), **sizes, **options
    )
    entries, rows, blocks = np.arange(table.shape[1] * page_size), [], np.asarray(blocks)
    for token, (b, t) in enumerate(queries):
        rows.append(dense(q[token], *caches, table[b], (entries * stride + block - 1 <= t)[None]))
        for head in range(kv_heads):
            assert_best_blocks(blocks[token, head], rows[-1][2][head].sum(0), t, **sizes)
    assert_dense((out, lse), rows)
    assert (blocks[len(queries) :] == -1).all()


def check_selected(run, heads, page_size, kv_lens, q_lens, select_block, count, dtype="bfloat16"):
    """Blocks come in any order, and may be repeated, negative or in the future."""
    num_heads, kv_heads, key, value = heads
    operands = paged(0, kv_lens, page_size, (kv_heads, key), (kv_heads, value), dtype=dtype)
    queries = queries_of(kv_lens, q_lens)
    q = normal(1, len(queries) + (q_lens is not None), num_heads, key, dtype=dtype)
    rng = np.random.default_rng(2)
    blocks = rng.integers(-1, max(kv_lens) // select_block + 2, (len(q), kv_heads, count))
    for token, (_, t) in enumerate(queries):
        blocks[token, 0, 0] = t // select_block
    options = {"q_lens": q_lens and np.array(q_lens), "scale": SCALE, "return_lse": True}
    actual = run(
        mj.nsa_selected_attention, q, *operands, blocks, select_block=select_block, **options
    )
    keys, rows = np.arange(operands[2].shape[1] * page_size), []
    for token, (b, t) in enumerate(queries):
        masks = (keys // select_block == blocks[token, :, :, None]).any(1) & (keys <= t)
        rows.append(dense(q[token], *operands[:2], operands[2][b], masks))
    assert_dense(actual, rows)


@pytest.mark.parametrize(
    ("page_size", "kv_lens", "q_lens"),
    [
        pytest.param(64, [2600, 31, 0, 32], None, id="decode", marks=pytest.mark.essential),
        pytest.param(16, [1290, 9, 40], [13, 0, 11], id="prefill"),
    ],
)
def test_compressed_at_the_papers_sizes(every, page_size, kv_lens, q_lens):
    check_compressed(every, (32, 2, 192, 128), page_size, kv_lens, q_lens, PAPER)


@pytest.mark.parametrize(
    ("page_size", "kv_lens", "q_lens"),
    [
        pytest.param(64, [700, 0, 1], None, id="decode", marks=pytest.mark.essential),
        pytest.param(256, [322, 9, 64], [3, 0, 1], id="prefill"),
    ],
)
def test_selected_at_the_papers_sizes(every, page_size, kv_lens, q_lens):
    check_selected(every, (32, 2, 192, 128), page_size, kv_lens, q_lens, 64, 6)


@st.composite
def calls(draw):
    kv_heads, shared = draw(st.integers(1, 3)), draw(st.integers(1, 9))
    heads = (kv_heads * shared, kv_heads, draw(st.integers(1, 20)), draw(st.integers(1, 20)))
    kv_lens = draw(st.lists(st.integers(0, 700), min_size=1, max_size=3))
    q_lens = draw(st.none() | st.tuples(*(st.integers(0, 30) for _ in kv_lens)))
    return heads, draw(st.sampled_from([3, 1, 16, 100])), kv_lens, q_lens


@seed(0)
@given(
    call=calls(),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 4), st.integers(3, 7)),
    dtype=st.sampled_from(FLOATS),
)
def test_compressed_on_odd_shapes(quick, call, sizes, dtype):
    stride, per_entry, per_block, count = sizes
    sizes = (stride * per_entry, stride, stride * per_block, count)
    check_compressed(quick, *call, dict(zip(PAPER, sizes, strict=True)), dtype)


@seed(1)
@given(call=calls(), size=st.sampled_from([8, 1, 6, 50]), dtype=st.sampled_from(FLOATS))
def test_selected_on_odd_shapes(quick, call, size, dtype):
    check_selected(quick, *call, size, 5, dtype)


def test_entries_do_not_leak_the_future(every):
    x = np.broadcast_to(np.arange(8.0)[:, None, None], (8, 1, 128)).astype(jnp.bfloat16)
    cache = np.full((1, 64, 1, 128), np.nan, jnp.bfloat16)
    cache[0, :3] = [x[i : i + 4].astype(float).mean(0) for i in (0, 2, 4)]
    sizes = {"block": 4, "stride": 2, "select_block": 2, "num_selected": 3}
    q, options = np.zeros((8, 16, 128), jnp.bfloat16), {"scale": 1.0, "q_lens": np.array([8])}
    out, blocks = every(
        mj.nsa_compressed_attention, q, cache, cache, [[0]], [8], **sizes, **options
    )
    assert as_float32(out)[:, 0, 0].tolist() == [0, 0, 0, 1.5, 1.5, 2.5, 2.5, 3.5]
    assert np.asarray(blocks)[1::2, 0].tolist() == [[0, -1, -1], [0, 1, -1], [0, 1, 2], [0, 2, 3]]


def test_the_lower_block_wins_a_tie(quick):
    cache = np.zeros((1, 16, 1, 8), np.float32)
    sizes = {"block": 2, "stride": 2, "select_block": 4, "num_selected": 5}
    _, blocks = quick(
        mj.nsa_compressed_attention, cache[0, :1], cache, cache, [[0]], [32], scale=1.0, **sizes
    )
    assert blocks.ravel().tolist() == [0, 1, 2, 6, 7]


def test_sequences_with_no_page_of_entries_still_select_their_blocks():
    cache, table = np.full((1, 4, 1, 8), np.nan, np.float32), np.zeros((2, 0), np.int32)
    sizes = {"block": 8, "stride": 2, "select_block": 4, "num_selected": 3}
    out, blocks, lse = mj.nsa_compressed_attention(
        normal(0, 2, 1, 8), cache, cache, table, [7, 0], scale=1.0, return_lse=True, **sizes
    )
    assert blocks[:, 0].tolist() == [[0, 1, -1], [-1, -1, -1]]
    assert not np.any(out) and np.isneginf(lse).all()


def test_a_block_may_be_far_longer_than_the_cache():
    check_selected(Runner("native"), (2, 1, 4, 4), 4, [9, 2], None, 2**31 - 1, 2)


def test_selected_attention_takes_explicitly_sharded_arrays():
    q, (*caches, table, kv_lens) = normal(0, 2, 4, 8), paged(1, [9, 5], 4, (2, 8), (2, 6))
    operands = (q, *caches, table, kv_lens, np.int32([[[0, 4], [1, 3]], [[2, 0], [1, -1]]]))
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))
    specs = [jax.P("x"), jax.P(None, None, "x"), *[jax.P("x")] * 4]
    split = jax.device_put(operands, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    attend = jax.jit(lambda *xs: mj.nsa_selected_attention(*xs, scale=SCALE, select_block=2))
    assert_close(np.asarray(attend(*split)), np.asarray(attend(*operands)))


def test_all_blocks_selected_is_full_attention(quick):
    q, operands = normal(0, 9, 4, 8), paged(1, [37, 5], 8, (2, 8), (2, 6))
    options = {"scale": SCALE, "q_lens": np.array([6, 3])}
    blocks = np.broadcast_to(np.arange(10), (9, 2, 10))
    actual = quick(mj.nsa_selected_attention, q, *operands, blocks, select_block=4, **options)
    assert_close(actual, mj.paged_attention(q, *operands, implementation="reference", **options))


def test_unselected_blocks_are_not_read(every):
    cache = np.full((3, 64, 2, 128), np.nan, jnp.bfloat16)
    cache[0, :, 0], cache[1, :, 1] = 3, 5
    q, options = np.zeros((1, 32, 128), jnp.bfloat16), {"scale": 1.0, "select_block": 64}
    blocks = np.array([[[0, -1], [1, 1]]])
    out = every(mj.nsa_selected_attention, q, cache, cache, [[0, 1, 2]], [192], blocks, **options)
    assert as_float32(out)[0, :, 0].tolist() == [3] * 16 + [5] * 16


@pytest.mark.parametrize("branch", ["window", "compressed", "selected"])
def test_changing_a_token_never_changes_an_earlier_output(every, branch):
    """Not even to NaN, which a weight of zero does not remove."""
    q, cache = normal(0, 4, 16, 128, dtype="bfloat16"), normal(1, 1, 64, 1, 128, dtype="bfloat16")
    blocks = np.zeros((4, 1, 1), np.int32)
    op, extra, options = {
        "window": (mj.paged_attention, (), {"window": 30}),
        "compressed": (mj.nsa_compressed_attention, (), PAPER | {"block": 1, "stride": 1}),
        "selected": (mj.nsa_selected_attention, (blocks,), {"select_block": 64}),
    }[branch]

    def outputs(third_token):
        changed = cache.copy()
        changed[0, 42] = third_token
        operands = (q, cache, changed, np.array([[0]]), np.array([44]), *extra)
        results = every(op, *operands, scale=SCALE, q_lens=np.array([4]), **options)
        return as_float32(jax.tree.leaves(results)[0])

    before, after = outputs(1), outputs(np.nan)
    np.testing.assert_allclose(after[:2], before[:2], rtol=0, atol=0, equal_nan=False)
    assert np.isnan(after[2:]).all()


@pytest.mark.parametrize("implementation", ["xla", "native"])
def test_prefill_memory_is_linear(implementation):
    def temporary_bytes(length):
        def branches(q, cache, entries, table, lens):
            options = {"scale": SCALE, "q_lens": lens, "implementation": implementation}
            out, blocks = mj.nsa_compressed_attention(
                q, entries, entries, table, lens, **PAPER, **options
            )
            return out + mj.nsa_selected_attention(
                q, cache, cache, table, lens, blocks, select_block=64, **options
            )

        pages = length // 64
        shapes = [(length, 2, 8), (pages, 64, 2, 8), (pages, 4, 2, 8), (1, pages), (1,)]
        specs = map(jax.ShapeDtypeStruct, shapes, ["float32"] * 3 + ["int32"] * 2)
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(branches).lower(*specs).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**17) < 8.5 * temporary_bytes(2**14)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stride": 64}, "stride=64 must divide block=32"),
        ({"select_block": 24}, "must divide select_block=24"),
        ({"num_selected": 2}, "at least 3"),
        ({"block": 0}, "block must be a positive"),
    ],
)
def test_bad_sizes_are_named(change, cause):
    cache = np.zeros((1, 4, 1, 8), np.float32)
    with pytest.raises(ValueError, match=cause):
        mj.nsa_compressed_attention(
            cache[0, :1], cache, cache, [[0]], [32], scale=1.0, **PAPER | change
        )

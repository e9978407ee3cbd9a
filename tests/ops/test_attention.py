import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import moe_jax as mj
from tests.ops.harness import DATA, FLOATS, as_float32, assert_close, normal, paged

LATENT, ROPE, PAGE = 512, 64, 64


@pytest.fixture(params=["mla", "paged", "int8 mla"])
def average(request, every):
    """Attends with zero queries over the values at the start of page 1; all else is NaN.

    The sizes and dtype are ones that every kernel takes. Returns a value and an lse per query.
    """

    if request.param == "int8 mla" and every.interpreter:
        pytest.skip("test_int8_cache.py has the interpreters' cases")

    def attend(values, kv_lens, q_lens=None, **options):
        cache = np.full((3, PAGE, LATENT), np.nan, jnp.bfloat16)
        cache[1, : len(values)] = np.array(values)[:, None]
        q = np.zeros((2 if q_lens is None else 3, 16, LATENT), jnp.bfloat16)
        if request.param == "mla":
            op, operands = mj.mla_attention, (q, q[..., :ROPE], cache, cache[..., :ROPE])
        elif request.param == "int8 mla":
            scales = np.float32(cache[..., :1]) / -128
            codes = mj.QArray.from_codes(np.full(cache.shape, -128), scales, "int8", axis=-1)
            op, operands = mj.mla_attention, (q, q[..., :ROPE], codes, cache[..., :ROPE])
        else:
            op, operands = mj.paged_attention, (q[..., :128], *[cache[:, :, None, :128]] * 2)
        table = np.array([[1 if length else -1, 2**30] for length in kv_lens])
        q_lens = None if q_lens is None else np.array(q_lens)
        options |= {"scale": 1.0, "q_lens": q_lens, "return_lse": True}
        out, lse = map(as_float32, every(op, *operands, table, np.array(kv_lens), **options))
        assert (out == out[:, :1, :1]).all() and (lse == lse[:, :1]).all()
        return out[:, 0, 0].tolist(), pytest.approx(lse[:, 0].tolist(), abs=1e-5)

    return attend


def test_nan_in_unused_cache(average):
    assert average([1, 3, np.nan, np.inf], [2, 1]) == ([2, 1], [np.log(2), 0])


def test_empty_sequence(average):
    assert average([5], [0, 1]) == ([0, 5], [-np.inf, 0])


@pytest.mark.essential
def test_several_queries_and_one_past_the_end(average):
    assert average([1, 3, 5], [1, 3], [0, 2]) == ([2, 3, 0], [np.log(2), np.log(3), -np.inf])


def test_more_queries_than_keys(average):
    assert average([1, 3], [2, 0], [3, 0]) == ([0, 1, 2], [-np.inf, 0, np.log(2)])


def test_not_causal(average):
    assert average([1, 3, 5], [3, 1], [2, 1], causal=False)[0] == [3, 3, 1]


def test_window_needs_no_earlier_pages(every):
    cache = np.float32([np.nan, np.nan, np.nan, 3, 5, 9]).reshape(3, 2, 1, 1)
    options = {"scale": 1.0, "q_lens": np.array([2]), "window": 2}
    sequences = (np.array([[-1, 1, 2]]), np.array([6]))
    out = every(mj.paged_attention, np.zeros((2, 1, 1)), cache, cache, *sequences, **options)
    assert out.ravel().tolist() == [4, 7]


def test_reference_against_dense_attention():
    q, k, v = normal(0, 1, 6, 4, 8), normal(1, 1, 6, 2, 8), normal(2, 1, 6, 2, 8)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, k, v, scale=0.3, is_causal=True)[0]
    caches = [x.reshape(3, 2, 2, 8)[::-1] for x in (k, v)]
    options = {"scale": 0.3, "q_lens": [6], "implementation": "reference"}
    assert_close(mj.paged_attention(q[0], *caches, [[2, 1, 0]], [6], **options), expected)


@pytest.mark.essential
def test_cann_vectors(every):
    data = np.load(DATA / "mla_post.npz")
    names = ["q_latent", "q_rope", "latent_cache", "rope_cache"]

    def attend(*args, implementation):
        options = {"scale": data["scale"], "implementation": implementation}
        return jax.jit(lambda *xs: mj.mla_attention(*xs, **options))(*args)

    operands = [data[name].astype(jnp.bfloat16) for name in names]
    out = every(attend, *operands, data["block_table"], data["kv_lens"])
    assert_close(out, data["attention"].astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("heads", "page_size", "kv_lens", "q_lens"),
    [
        pytest.param(16, 64, [1, 330, 64], None, id="decode"),
        pytest.param(20, 4096, [300, 0], None, id="huge pages"),
        pytest.param(128, 128, [131, 2], [2, 1], id="speculative"),
        pytest.param(16, 64, [150, 9, 70], [21, 0, 1], id="prefill"),
    ],
)
def test_mla_at_model_sizes(run, heads, page_size, kv_lens, q_lens):
    tokens = len(kv_lens) if q_lens is None else sum(q_lens)
    run.check(
        mj.mla_attention,
        normal(0, tokens, heads, LATENT, dtype="bfloat16"),
        normal(1, tokens, heads, ROPE, dtype="bfloat16"),
        *paged(2, kv_lens, page_size, (LATENT,), (ROPE,), dtype="bfloat16"),
        scale=0.1,
        q_lens=q_lens and np.array(q_lens),
        max_q_len=q_lens and max(q_lens),
        return_lse=True,
    )


def test_huge_logits_and_a_narrower_cache(quick):
    operands = paged(1, [600, 3], 1, (2, 8), (2, 8), dtype="bfloat16")
    q = np.round(normal(0, 2, 4, 8, scale=1000))
    quick.check(mj.paged_attention, q, *operands, scale=1.0, return_lse=True)


def test_wild_lengths_and_pages_are_clamped(quick):
    q, cache = normal(0, 3, 2, 4), normal(1, 4, 2, 1, 4)
    table, kv_lens = np.array([[-7, 2**31 - 1], [0, 9], [1, 2]]), np.array([4, 2**31 - 1, -3])
    for q_lens in ([1, 1, 1], [-1, 2, 1]):
        options = {"scale": 1.0, "q_lens": np.array(q_lens)}
        quick.check(mj.paged_attention, q, cache, cache, table, kv_lens, **options)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_query_whose_logits_are_all_minus_infinity_gives_nan(every, dtype):
    if every.implementation == "pallas" and dtype != "float16":
        pytest.skip("the Pallas kernels may give zeros")
    q, cache = np.zeros((2, 1, 128), dtype), np.ones((1, PAGE, 1, 128), dtype)
    q[0, 0, 0] = -np.inf
    sequences = (np.zeros((2, 1), int), np.array([3, 3]))
    out = as_float32(every(mj.paged_attention, q, cache, cache, *sequences, scale=1.0))
    assert np.isnan(out[0]).all() and (out[1] == 1).all()


def test_a_sequence_above_max_q_len_leaves_later_ones_alone(run):
    q, cache = normal(0, 24, 1, 128, dtype="bfloat16"), normal(1, 2, PAGE, 1, 128, dtype="bfloat16")

    def attend(lens, implementation):
        options = {"scale": 0.1, "max_q_len": 2, "implementation": implementation}
        table = np.array([[0], [1]])
        return jax.jit(
            lambda n: mj.paged_attention(q, cache, cache, table, n, q_lens=n, **options)
        )(lens)[22:]

    run.check(attend, np.array([22, 2]))


@st.composite
def batches(draw):
    kv_lens = draw(st.lists(st.integers(0, 400), min_size=1, max_size=4))
    q_lens = draw(st.none() | st.tuples(*(st.integers(0, 20) for _ in kv_lens)))
    tokens = len(kv_lens) if q_lens is None else sum(q_lens) + 1
    options = {"q_lens": q_lens and np.array(q_lens), "causal": draw(st.booleans())}
    page_size = draw(st.sampled_from([3, 1, 16, 100, 257, 4096]))
    return tokens, kv_lens, page_size, options | {"scale": 0.3, "return_lse": True}


@seed(0)
@given(
    batch=batches(),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 20)),
    dtype=st.sampled_from(FLOATS),
)
def test_mla_on_odd_shapes(quick, batch, sizes, dtype):
    (tokens, kv_lens, page_size, options), (heads, latent, rope) = batch, sizes
    queries = [normal(i, tokens, heads, n, dtype=dtype) for i, n in enumerate((latent, rope))]
    operands = paged(2, kv_lens, page_size, (latent,), (rope,), dtype=dtype)
    quick.check(mj.mla_attention, *queries, *operands, **options)


@seed(1)
@given(
    batch=batches(),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 40), st.integers(1, 40)),
    window=st.none() | st.integers(1, 300),
    dtype=st.sampled_from(FLOATS),
)
def test_paged_attention_on_odd_shapes(quick, batch, sizes, window, dtype):
    (tokens, kv_lens, page_size, options), (kv_heads, shared, key, value) = batch, sizes
    q = normal(0, tokens, kv_heads * shared, key, dtype=dtype)
    operands = paged(1, kv_lens, page_size, (kv_heads, key), (kv_heads, value), dtype=dtype)
    quick.check(mj.paged_attention, q, *operands, window=window, **options)


@pytest.mark.parametrize("slot", [-1, 4, 2**31 - 1, -(2**31)])
def test_padding_is_not_written_to_the_cache(every, slot):
    cache = np.arange(4.0).reshape(2, 2)
    written = every(mj.write_cache, cache, np.array([10.0, 99]), np.array([1, slot]))
    assert written.ravel().tolist() == [0, 10, 2, 3]


def test_write_cache_rounds_rows_to_the_cache(run):
    cache = normal(0, 5, 3, 2, 7, dtype="bfloat16")
    run.check(mj.write_cache, cache, normal(1, 4, 2, 7), np.array([14, 0, -1, 7]))


def test_what_a_float16_cache_cannot_hold_is_written_as_nan(every):
    rows = np.float32([65504, 65520, -1e6, np.inf])
    written = every(mj.write_cache, np.zeros((1, 4), np.float16), rows, np.arange(4))
    np.testing.assert_array_equal(written[0], [65504, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_donated_cache_is_written_in_place(dtype):
    cache = jax.ShapeDtypeStruct((1024, 64, 512), dtype)
    write = jax.jit(mj.write_cache, donate_argnums=0)
    compiled = write.lower(cache, normal(0, 1, 512), np.zeros(1, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20

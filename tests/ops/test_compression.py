import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec

import moe_jax as mj
from moe_jax.ops.xla.compression import window_starts
from tests.ops.harness import Runner, as_float32, assert_close, normal, paged

INT32_MAX = 2**31 - 1


def dense(tokens, weight, lens, stride):
    """Compression as a float64 matrix `[rows, tokens, G]`, and each sequence's count."""
    block, first, row, counts = len(weight), 0, 0, []
    matrix = np.zeros((tokens // stride, tokens, weight.shape[1]))
    for length in lens:
        end = min(first + max(int(length), 0), tokens)
        starts = range(first, end - block + 1, stride)
        for start in starts:
            matrix[row, start : start + block] = weight.astype(np.float64)
            row += 1
        counts.append(len(starts))
        first = end
    return matrix, counts


def expected(x, weight, lens, stride):
    matrix, counts = dense(len(x), weight, lens, stride)
    out = matrix.transpose(2, 0, 1) @ x.astype(np.float64).swapaxes(0, 1)
    return out.swapaxes(0, 1), counts, matrix.any(axis=2)


def check(runner, x, weight, lens, stride):
    """Tokens of no window hold NaN. Each value is within half a step of its own dtype."""
    want, counts, holds = expected(x, weight, lens, stride)
    x = np.where(holds.any(axis=0)[:, None, None], x, np.nan).astype(x.dtype)
    out, actual_counts = runner(mj.nsa_compress, x, weight, np.int32(lens), stride=stride)
    assert (out.dtype, out.shape, actual_counts.tolist()) == (x.dtype, want.shape, counts)
    half_step = float(jnp.finfo(x.dtype).eps) / 2
    np.testing.assert_allclose(as_float32(out), want, rtol=half_step, atol=1e-5)
    assert not as_float32(out)[sum(counts) :].any()


def small(dtype="float32"):
    return normal(0, 24, 2, 64, dtype=dtype), normal(1, 5, 2)


@pytest.mark.essential
def test_any_lengths(every):
    for lens in ([10, 0, 4, 5], [-7, 6, INT32_MAX, INT32_MAX], [0, 0, 3, -INT32_MAX]):
        check(every, *small("bfloat16"), lens, stride=2)


def test_a_nan_reaches_only_its_own_windows(every):
    (x, weight), lens = small("bfloat16"), np.int32([10, 0, 9, 5])
    holds = expected(x, weight, lens, 2)[2]
    x[[4, 10], 1, 7] = np.nan
    is_nan = np.isnan(as_float32(every(mj.nsa_compress, x, weight, lens, stride=2)[0]))
    assert np.argwhere(is_nan).tolist() == [[r, 1, 7] for r in np.where(holds[:, [4, 10]])[0]]


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "block", "stride"),
    [("bfloat16", 4, 192, 32, 16), ("float32", 2, 256, 3, 3), ("float16", 3, 5, 7, 1)],
)
def test_blocks_strides_and_dtypes(run, dtype, heads, width, block, stride):
    x = normal(0, block + stride + 3, heads, width, dtype=dtype)
    check(run, x, normal(1, block, heads, dtype="bfloat16"), [1, block + stride + 1], stride)


@pytest.mark.pallas
def test_hopper_carries_open_windows_within_a_sequence_only():
    x, weight = normal(0, 27, 3, 2), normal(1, 5, 3)
    with mj.tuning.override(mj.tuning.Entry("*", "nsa_compress", "*", "pallas", {"rows": 4})):
        check(Runner("pallas", "hopper"), x, weight, [9, 1, 5, 12], stride=2)


@pytest.mark.pallas
@pytest.mark.parametrize(("heads", "width"), [(4, 64), (2, 128)], ids=["transposed", "plain"])
def test_tpu_windows_span_tiles_of_tokens_and_of_rows(heads, width):
    x, weight = normal(0, 600, heads, width, dtype="bfloat16"), normal(1, 9, heads)
    with mj.tuning.override(mj.tuning.Entry("*", "nsa_compress", "*", "pallas", {"tokens": 128})):
        # The second tile of tokens ends no window, and the last tile of rows holds none.
        check(Runner("pallas", "tpu"), x, weight, [20, *[8] * 29, 5, 300], stride=2)


@pytest.mark.pallas
@pytest.mark.parametrize(
    ("backend", "width", "block", "message"),
    [
        ("hopper", 128, 17, "at most 64 tokens and 8 strides, got block 17 and stride 2"),
        ("tpu", 96, 4, "a multiple of 128 up to 4096, got 1 x 96"),
        ("tpu", 128, 129, "at most 128, got 129"),
    ],
    ids=["hopper overlap", "tpu width", "tpu block"],
)
def test_kernels_say_what_they_refuse(backend, width, block, message):
    with Runner("pallas", backend).context(), pytest.raises(ValueError, match=message):
        x, weight = np.ones((200, 1, width)), np.ones((block, 1))
        mj.nsa_compress(x, weight, [200], stride=2, implementation="pallas")


def test_several_tiles_forward_and_backward():
    (x, weight), lens, stride = (normal(0, 200, 2, 2048), normal(1, 19, 2)), [70, 18, 101], 2
    want, _, holds = expected(x, weight, lens, stride)
    dy = normal(2, *want.shape)
    cotangents = dy.astype(np.float64).swapaxes(0, 1)
    dx = (dense(200, weight, lens, stride)[0].T @ cotangents).swapaxes(0, 1)
    pairs = cotangents @ x.astype(np.float64).transpose(1, 2, 0)
    dweight = sum(pairs[:, r, row].T for r, row in enumerate(holds) if row.any())
    x[~holds.any(axis=0)], dy[~holds.any(axis=1)] = np.nan, np.nan

    @jax.jit
    def both(x, weight, lens, dy):
        compress = functools.partial(mj.nsa_compress, stride=stride, implementation="xla")
        out, pull_back = jax.vjp(lambda *xs: compress(*xs, lens)[0], x, weight)
        return out, *pull_back(dy)

    assert_close(both(x, weight, np.int32(lens), dy), tuple(map(as_float32, (want, dx, dweight))))


def test_too_few_tokens_or_no_sequences():
    for tokens, lens in [(4, [4]), (1, [1]), (8, [])]:
        compress = jax.jit(functools.partial(mj.nsa_compress, stride=2))
        out, counts = compress(np.ones((tokens, 1, 3)), np.ones((5, 1)), np.int32(lens))
        assert out.shape == (tokens // 2, 1, 3) and not np.any(out)
        assert counts.tolist() == [0] * len(lens)


def test_windows_are_never_materialized():
    """Written out, they would take twice the input's 100 MB, and sequences x tokens more."""
    x, weight = Spec((65536, 4, 192), jnp.bfloat16), Spec((32, 4), jnp.float32)

    def both(x, weight, lens, dy):
        compress = functools.partial(mj.nsa_compress, stride=16, implementation="xla")
        out, pull_back = jax.vjp(lambda *xs: compress(*xs, lens)[0], x, weight)
        return out, pull_back(dy)

    args = (x, weight, Spec((4096,), jnp.int32), Spec((4096, 4, 192), jnp.bfloat16))
    assert jax.jit(both).lower(*args).compile().memory_analysis().temp_size_in_bytes < 25e6


def test_constant_lengths_are_not_folded_into_an_array_of_rows():
    """Folding the running sum took XLA ten seconds at 131,072 tokens."""
    starts = jax.jit(lambda: window_starts(jnp.array([999]), 999, 4, 1)).lower().compile()
    assert not re.search(r"\[999\]\S* constant", starts.as_text())


def grow(runner, x, weight, chunks, stride):
    """Feeds one sequence in these chunks, or token by token, beside a padding sequence."""
    order = np.random.default_rng(0).permutation(len(x) // 4)
    cache = x.reshape(-1, 4, *x.shape[1:])[order.argsort()]
    tables = np.int32([[0, 0, 0, 0], [2, 0, 3, 1]]), np.int32([order, order])
    q_lens = np.int32([[0, n] for n in chunks or [1] * len(x)])

    def feed(cache, weight, *, implementation):
        def step(entries, lens):
            new = {"q_lens": lens[1], "num_tokens": max(chunks)} if chunks else {}
            options = {"stride": stride, "implementation": implementation, **new}
            return mj.nsa_compress_cache(entries, cache, weight, *tables, lens[0], **options), None

        empty = jnp.zeros((4, 3, *x.shape[1:]), x.dtype)
        entries = jax.lax.scan(step, empty, (q_lens.cumsum(axis=0), q_lens))[0]
        return entries[tables[0][1]].reshape(-1, *x.shape[1:])

    return runner(jax.jit(feed, static_argnames="implementation"), cache, weight)


@pytest.mark.optimized  # LLVM's optimizations are what could round two calls differently.
def test_token_by_token_equals_one_call_bit_for_bit(quick):
    x, weight = small()
    whole = quick(mj.nsa_compress, x, weight, np.int32([24]), stride=2)[0]
    np.testing.assert_array_equal(grow(quick, x, weight, None, 2), whole)


def test_chunk_by_chunk_equals_one_call_bit_for_bit(every):
    x, weight = small("bfloat16")
    whole = every(mj.nsa_compress, x, weight, np.int32([24, 0, 0, 0]), stride=2)[0]
    np.testing.assert_array_equal(grow(every, x, weight, (3, 9, 0, 4, 8), 2), whole)


def test_only_new_entries_with_valid_pages_are_written():
    cache, table, kv_lens = paged(0, [12, 12, 12, 12, 0], 4, (1, 2))
    weight, before = normal(1, 4, 1), normal(2, 12, 2, 1, 2)
    tokens = cache[table[:4, :3]].reshape(48, 1, 2)
    want = expected(tokens, weight, [12] * 4, 2)[0][:20].reshape(4, 5, 1, 2)
    entry_table = np.arange(15, dtype=np.int32).reshape(5, 3) % 12
    entry_table[1], table[2, 1], kv_lens[3] = [-1, 4, INT32_MAX], len(cache), INT32_MAX

    after = before.copy().reshape(4, 6, 1, 2)
    for sequence, entries in enumerate([[3, 4], [2, 3], [0, 4]]):
        after[sequence, entries] = want[sequence, entries]
    write = jax.jit(functools.partial(mj.nsa_compress_cache, stride=2, num_tokens=40))
    q_lens = np.int32([3, 12, INT32_MAX, 8, 5])
    actual = write(before, cache, weight, entry_table, table, kv_lens, q_lens=q_lens)
    assert_close(actual, after.reshape(before.shape))


def test_a_decode_step_neither_copies_nor_converts_a_cache():
    cache, table = Spec((1024, 64, 4, 192), jnp.bfloat16), Spec((8, 128), jnp.int32)
    step = jax.jit(functools.partial(mj.nsa_compress_cache, stride=16), donate_argnums=0)
    args = (cache, cache, Spec((32, 4), jnp.float32), table, table, Spec((8,), jnp.int32))
    with jax.default_device(jax.devices("cpu")[0]):
        memory = step.lower(*args).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * cache.size and memory.temp_size_in_bytes < 2e6


@pytest.mark.parametrize(
    ("weight", "stride", "message"),
    [
        ((4, 2), 5, "stride must be at most the block, weight's 4 rows, got 5"),
        ((4, 2), 0, "stride must be a positive integer"),
        ((4, 3), 2, r"weight must have shape \[block, G\] with G=2"),
        ((4,), 2, r"weight must have shape \[block, G\]"),
        ((0, 2), 1, "with block above 0"),
    ],
)
def test_bad_strides_and_weights(weight, stride, message):
    cache, weight = np.ones((2, 4, 2, 3)), np.ones(weight)
    with pytest.raises(ValueError, match=message):
        mj.nsa_compress(cache[0], weight, [4], stride=stride)
    with pytest.raises(ValueError, match=message):
        mj.nsa_compress_cache(cache, cache, weight, [[0]], [[0]], [4], stride=stride)


def test_q_lens_need_a_bound_that_holds():
    cache = np.ones((2, 4, 2, 3))
    args = (cache, cache, np.ones((4, 2)), [[0]], [[0]], [4])
    with pytest.raises(ValueError, match="q_lens needs num_tokens"):
        mj.nsa_compress_cache(*args, stride=2, q_lens=[4])
    with pytest.raises(ValueError, match="add up to 4, which is more than num_tokens=3"):
        mj.nsa_compress_cache(*args, stride=2, q_lens=[4], num_tokens=3)

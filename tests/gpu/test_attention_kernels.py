"""Paths of the Hopper attention kernels that the shared suites' sizes do not reach."""

import functools

import jax
import numpy as np
import pytest

import moe_jax as mj
from tests.gpu.running import MARKS, check, run
from tests.ops.harness import assert_close, normal, paged

pytestmark = MARKS
GRANITE, PAPER, WIDE = (4, 2, 64, 64), (32, 2, 192, 128), (5, 1, 128, 128)


def operands(heads, page_size, kv_lens, tokens, dtype="bfloat16"):
    num_heads, kv_heads, key, value = heads
    caches = paged(0, kv_lens, page_size, (kv_heads, key), (kv_heads, value), dtype=dtype)
    return normal(1, tokens, num_heads, key, dtype=dtype), *caches


@pytest.mark.parametrize(
    ("heads", "page_size", "kv_lens", "q_lens", "options", "dtype"),
    [
        pytest.param(
            *(PAPER, 64, [330, 0, 2], [11, 0, 3], {"window": 150}, "bfloat16"),
            id="windowed ragged prefill",
            marks=pytest.mark.essential,
        ),
        pytest.param(GRANITE, 16, [600, 0, 65], None, {}, "float16", id="split decode"),
        pytest.param(
            *(WIDE, 4096, [200, 70], [30, 2], {"causal": False, "window": 100}, "bfloat16"),
            id="tiles that cut tokens, not causal",
        ),
    ],
)
def test_paged_attention(heads, page_size, kv_lens, q_lens, options, dtype):
    tokens = len(kv_lens) if q_lens is None else sum(q_lens) + 1
    arrays = operands(heads, page_size, kv_lens, tokens, dtype)
    tiles = {"blocks": 2 * heads[1], "least_share": 1}
    options = options | {"scale": 0.1, "q_lens": q_lens, "return_lse": True}
    check(mj.paged_attention, *arrays, **options, tiles=tiles)


def test_nan_reaches_only_the_queries_that_see_it():
    """In one call: past the window, in the future, and before the window in a wild page."""
    q, k, v, table, kv_lens = operands((4, 1, 64, 64), 24, [700], 40)
    table[0, :26] = -1
    v[table[0, 27], 4, 0], k[table[0, 28], 23, 0] = np.inf, np.nan  # Tokens 652 and 695.
    options = {"scale": 0.1, "q_lens": [40], "window": 20}
    out = run(mj.paged_attention, q, k, v, table, kv_lens, **options)
    expected = mj.paged_attention(q, k, v, table, kv_lens, **options, implementation="reference")
    assert np.isfinite(out).all(axis=(1, 2)).tolist() == [False] * 12 + [True] * 23 + [False] * 5
    assert_close(out[12:35], expected[12:35])


def test_selection_in_chunks():
    """Chunks cut through sequences, the last overlaps, and 3 heads are padded to 8."""
    sizes = {"block": 4, "stride": 2, "select_block": 8, "num_selected": 6}
    q, k, v, table, _ = operands((6, 2, 64, 64), 32, [74, 0, 29], 23)
    options = {"scale": 0.3, "q_lens": [13, 2, 7], "tiles": {"chunk": 12, "blocks": 2}}
    check(mj.nsa_compressed_attention, q, k, v, table, [150, 3, 61], **sizes, **options)


def trace_selection(tokens, kv_heads, pages, tiles):
    q = jax.ShapeDtypeStruct((tokens, kv_heads, 64), "bfloat16")
    cache = jax.ShapeDtypeStruct((1, 64, kv_heads, 64), "bfloat16")
    table, lens = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((1, pages), (1,)))
    sizes = {"block": 2, "stride": 1, "select_block": 64, "num_selected": 4}
    op = functools.partial(mj.nsa_compressed_attention, **sizes, scale=1.0, implementation="pallas")
    with run.context(), mj.tuning.override(mj.tuning.Entry("*", "*", "*", "pallas", tiles)):
        jax.jit(op).lower(q, cache, cache, table, lens, q_lens=lens)


def test_selection_stays_within_32_bit_indices(monkeypatch):
    def report(q, lse, cache, table, *_, **__):
        raise ValueError(f"{q.shape[0] * cache.shape[2] * table.shape[1] * 64} weights")

    selection = "moe_jax.ops.backends.hopper.selection"
    monkeypatch.setattr(f"{selection}.attention", lambda plan, q, *_, **__: (q, q[..., 0]))
    monkeypatch.setattr(f"{selection}.key_weights", report)
    with pytest.raises(ValueError, match=f"{2**25} weights"):
        trace_selection(2**16, 4, 2**8, {"chunk": 2**16})
    with pytest.raises(ValueError, match="32-bit"):
        trace_selection(9, 64, 2**20, {})


@pytest.mark.parametrize(
    ("heads", "page_size", "dtype", "cause"),
    [
        (PAPER, 64, "float32", "bfloat16 or all float16, got float32"),
        ((4, 2, 96, 64), 64, "float16", "key width .* got 96"),
        ((4, 2, 64, 256), 64, "float16", "value width .* got 256"),
        ((129, 1, 64, 64), 64, "float16", "at most 128 query heads, got 129"),
        (GRANITE, 12, "float16", "multiple of 8, got 12"),
    ],
)
def test_refusals_name_their_cause(heads, page_size, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        check(mj.paged_attention, *operands(heads, page_size, [5], 1, dtype), scale=1.0, tiles={})

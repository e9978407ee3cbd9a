"""Writing to an int8 latent cache, and attending over it. The shared suites have more cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import moe_jax as mj
from tests.ops.harness import as_float32, as_int8, assert_close, normal, paged
from tests.ops.test_transformations import cpu_mesh, mapped

LATENT, ROPE = 512, 64


def operands(tokens, heads, page_size, kv_lens, dtype="bfloat16", widths=(LATENT, ROPE)):
    queries = [normal(i, tokens, heads, n, dtype=dtype) for i, n in enumerate(widths)]
    latent, *rest = paged(2, kv_lens, page_size, *((n,) for n in widths), dtype=dtype)
    sizes = np.random.default_rng(3).uniform(0.2, 2, (*latent.shape[:2], 1))
    return *queries, as_int8(as_float32(latent) * sizes), *rest


@pytest.mark.parametrize(
    ("heads", "page_size", "kv_lens", "q_lens"),
    [
        pytest.param(16, 64, [150, 9, 70], [21, 0, 1], id="prefill", marks=pytest.mark.essential),
        pytest.param(128, 48, [1, 330, 0], None, id="decode"),
    ],
)
def test_attention_at_model_sizes(run, heads, page_size, kv_lens, q_lens):
    args = operands(sum(q_lens) if q_lens else len(kv_lens), heads, page_size, kv_lens)
    options = {"q_lens": q_lens and np.array(q_lens), "max_q_len": q_lens and max(q_lens)}
    run.check(mj.mla_attention, *args, scale=0.1, return_lse=True, **options)


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_spoiled_token_reaches_only_the_queries_that_see_it(run, scale):
    *queries, latent, rope, table, kv_lens = args = operands(22, 16, 64, [150, 9, 70])
    options = {"scale": 0.1, "q_lens": np.array([21, 0, 1]), "max_q_len": 21, "return_lse": True}
    before = as_float32(run(mj.mla_attention, *args, **options)[0])
    scales = np.array(latent.scales)
    scales[table[0, 2], 140 % 64] = scale
    latent = mj.QArray.from_codes(latent.codes, scales, "int8", axis=-1)
    out, _ = run(mj.mla_attention, *queries, latent, rope, table, kv_lens, **options)
    out, sees = as_float32(out), np.isin(np.arange(22), np.arange(11, 21))
    assert not np.isfinite(out[sees]).any()
    np.testing.assert_array_equal(out[~sees], before[~sees])


@pytest.mark.essential
def test_rows_are_written_as_quantize_gives_them(quick):
    cache, rows = as_int8(normal(0, 2, 3, 5)), normal(1, 7, 5, dtype="bfloat16")
    rows[1, 2], rows[2] = np.inf, 0
    written = quick(mj.write_cache, cache, rows, np.array([4, 0, 5, -1, 6, 2**31 - 1, -(2**31)]))
    new = mj.quantize(rows, "int8", axis=-1)
    for actual, old, part in zip(*map(jax.tree.leaves, (written, cache, new)), strict=True):
        expected = np.array(old).reshape(6, -1)
        expected[[4, 0, 5]] = np.asarray(part)[:3]
        np.testing.assert_array_equal(actual, expected.reshape(old.shape))
    assert np.isnan(np.asarray(written.scales)[0, 0])


@pytest.mark.parametrize("implementation", ["xla", None])
def test_a_donated_cache_is_written_in_place(implementation):
    cache = jax.eval_shape(lambda: mj.quantize(jnp.zeros((8192, 64, LATENT)), "int8", axis=-1))
    write = functools.partial(mj.write_cache, implementation=implementation)
    lowered = jax.jit(write, donate_argnums=0).lower(cache, normal(0, 1, LATENT), np.int32([0]))
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < 2**20  # The scales are 2 MiB.


def write_and_attend(latent, rows, *, implementation):
    q, q_rope, _, rope, table, kv_lens = operands(2, 3, 4, [9, 2], "float32", (7, 2))
    slots = table[[0, 1], [2, 0]] * 4 + [0, 1]
    latent = mj.write_cache(latent, rows, slots, implementation=implementation)
    options = {"scale": 0.3, "implementation": implementation}
    return mj.mla_attention(q, q_rope, latent, rope, table, kv_lens, **options)


def test_each_of_several_caches_under_vmap_and_shard_map():
    latent = operands(2, 3, 4, [9, 2], "float32", (7, 2))[2]
    caches, rows = jax.tree.map(lambda a: np.stack([a, a]), latent), normal(0, 2, 2, 7)
    each = mapped(write_and_attend, 0)
    expected = each(caches, rows, implementation="reference")
    assert np.isfinite(expected).all()
    assert_close(each(caches, rows, implementation="xla"), expected)
    local = functools.partial(each, implementation="native")
    sharded = jax.shard_map(local, mesh=cpu_mesh(), in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.jit(sharded)(caches, rows), expected)

"""Writing to an int8 latent cache, and attending over it. The shared suites have more cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import moe_jax as mj
from moe_jax import reference
from moe_jax.ops import xla
from moe_jax.quant import to_layout
from tests.ops.harness import as_float32, as_int8, assert_close, normal, paged
from tests.ops.test_transformations import cpu_mesh, mapped
from tests.ops.test_xla_attention import GPU

LATENT, ROPE = 512, 64


def operands(tokens, heads, page_size, kv_lens, dtype="bfloat16", widths=(LATENT, ROPE)):
    queries = [normal(i, tokens, heads, n, dtype=dtype) for i, n in enumerate(widths)]
    latent, *rest = paged(2, kv_lens, page_size, *((n,) for n in widths), dtype=dtype)
    sizes = np.random.default_rng(3).uniform(0.2, 2, (*latent.shape[:2], 1))
    return *queries, as_int8(as_float32(latent) * sizes), *rest


@pytest.mark.essential
def test_a_nan_scale_reaches_only_the_queries_that_see_it(run):
    *queries, latent, rope, table, kv_lens = operands(5, 16, 64, [200, 9, 7], widths=(128, ROPE))
    scales = np.array(latent.scales)
    scales[table[0, 3], 199 % 64] = np.nan
    latent = mj.QArray.from_codes(latent.codes, scales, "int8", axis=-1)
    options = {"scale": 0.1, "q_lens": np.array([3, 0, 1]), "max_q_len": 3, "return_lse": True}
    out, _ = run.check(mj.mla_attention, *queries, latent, rope, table, kv_lens, **options)
    assert np.isnan(as_float32(out)).mean((1, 2)).tolist() == [0, 0, 1, 0, 0]


def test_decode_at_model_sizes(run):
    run.check(mj.mla_attention, *operands(2, 20, 256, [270, 0]), scale=0.1, return_lse=True)


@pytest.mark.pallas
@pytest.mark.parametrize("page_size", [32, 256])
def test_scales_follow_their_pages_through_a_tpus_blocks_and_cores(page_size):
    from tests.tpu.test_kernels import both

    args = operands(2, 8, page_size, [790, 40], widths=(128, ROPE))
    tiles = {"step_keys": 128, "block_steps": 2, "key_splits": 2}
    assert_close(*both(mj.mla_attention, *args, scale=0.1, return_lse=True, tiles=tiles))


@pytest.mark.skipif(
    jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11),
    reason="this jax has no batched bfloat16 product on a CPU",
)
def test_the_xla_version_on_an_accelerator_does_not_round_the_keys():
    args = *operands(3, 2, 8, [20, 9], widths=(32, 8)), np.int32([2, 1])
    options = {"scale": 0.3, "max_q_len": 2, "causal": True}
    actual = jax.jit(functools.partial(xla.mla_attention, target=GPU, **options))(*args)
    assert_close(actual, jax.jit(functools.partial(reference.mla_attention, **options))(*args))


@pytest.mark.essential
@pytest.mark.parametrize("layout", ["plain", "tpu_pages"])
def test_rows_are_written_as_quantize_gives_them(quick, layout):
    cache, rows = to_layout(as_int8(normal(0, 2, 3, 5)), layout), normal(1, 7, 5, dtype="bfloat16")
    rows[1, 2], rows[2] = np.inf, 0
    written = quick(mj.write_cache, cache, rows, np.array([4, 0, 5, -1, 6, 2**31 - 1, -(2**31)]))
    new = mj.quantize(rows, "int8", axis=-1)
    for name in ("codes", "scales"):
        actual, old, part = (getattr(x, name) for x in (written, cache, new))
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
    latent = to_layout(operands(2, 3, 4, [9, 2], "float32", (7, 2))[2], "tpu_pages")
    caches, rows = jax.tree.map(lambda a: np.stack([a, a]), latent), normal(0, 2, 2, 7)
    each = mapped(write_and_attend, 0)
    expected = each(caches, rows, implementation="reference")
    assert np.isfinite(expected).all()
    assert_close(each(caches, rows, implementation="xla"), expected)
    local = functools.partial(each, implementation="native")
    sharded = jax.shard_map(local, mesh=cpu_mesh(), in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.jit(sharded)(caches, rows), expected)

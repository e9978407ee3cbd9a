"""What the XLA attentions promise beyond their values, and their schedules for accelerators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax import reference
from moe_jax.ops import xla
from moe_jax.ops.core.gradient import pull_through
from moe_jax.ops.core.target import Target
from moe_jax.ops.mla_prefill import mla_prefill
from moe_jax.ops.xla import latent_forms, tile_sizes, token_choice
from moe_jax.ops.xla.bounded_loops import looped
from moe_jax.ops.xla.tiles import Schedule
from moe_jax.quant import to_layout
from tests.ops.harness import as_int8, assert_close, normal, paged

GPU = Target("cuda", "NVIDIA A100")
MIB = 2**20
Spec = jax.ShapeDtypeStruct


def temporary_bytes(function, *operands):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes


def on_gpu(name, *operands, **options):
    return jax.jit(functools.partial(getattr(xla, name), target=GPU, **options))(*operands)


def check(name, *operands, **options):
    expected = jax.jit(functools.partial(getattr(reference, name), **options))(*operands)
    assert_close(on_gpu(name, *operands, **options), expected)


def test_attention_holds_neither_the_cache_nor_queries_by_keys():
    def attend(*operands):
        options = {"q_lens": operands[-1], "scale": 1.0, "implementation": "xla"}
        return mj.mla_attention(*operands[:-1], **options)

    pages, tokens = 60_000, 512  # Over 2^31 values in the cache, and 4 GiB of logits.
    shapes = [(tokens, 16, 512), (tokens, 16, 64), (pages, 64, 512), (pages, 64, 64)]
    floats = [Spec(shape, jnp.bfloat16) for shape in shapes]
    integers = [Spec(shape, jnp.int32) for shape in [(1, 2048), (1,), (1,)]]
    assert temporary_bytes(attend, *floats, *integers) < 64 * MIB


def test_an_int8_cache_is_not_dequantized_whole_even_for_gradients():
    def total(q_latent, q_rope, *rest):
        return mj.mla_attention(q_latent, q_rope, *rest, scale=1.0, implementation="xla").sum()

    def operands():
        q, latent = jnp.zeros((1, 16, 512)), mj.quantize(jnp.zeros((4096, 64, 512)), "int8", axis=2)
        rope, table = jnp.zeros((4096, 64, 2)), jnp.zeros((1, 99), int)
        return q, q[..., :2], latent, rope, table, jnp.array([9])

    # The codes are 128 MiB.
    assert temporary_bytes(jax.grad(total), *jax.eval_shape(operands)) < 16 * MIB


def test_the_choice_of_tokens_holds_neither_the_cache_nor_queries_by_keys():
    def choose(*operands):
        return mj.choose_tokens(*operands, q_lens=operands[-1], top_k=2048, implementation="xla")

    # The cache is 1 GiB, and the scores would be 2 GiB.
    floats = [Spec(s, jnp.bfloat16) for s in [(4096, 64, 128), (4096, 64), (2**16, 64, 128)]]
    integers = Spec((1, 2048), jnp.int32), Spec((1,), jnp.int32)
    assert temporary_bytes(choose, *floats, *integers) < 32 * MIB


def test_attention_over_chosen_tokens_copies_no_part_of_an_int8_cache():
    def attend(*operands, indices):
        return mj.mla_attention(*operands, indices=indices, scale=1.0, implementation="xla")

    def operands():
        latent = to_layout(mj.quantize(jnp.zeros((2**16, 64, 128)), "int8", axis=2), "tpu_pages")
        q, rope = jnp.zeros((1, 16, 128), jnp.bfloat16), jnp.zeros((2**16, 64, 2), jnp.bfloat16)
        return q, q[..., :2], latent, rope, jnp.zeros((1, 99), int), jnp.array([9])

    attend = functools.partial(attend, indices=np.arange(2048)[None])
    assert temporary_bytes(attend, *jax.eval_shape(operands)) < 4 * MIB  # The scales are 16 MiB.


def test_nested_loops_take_each_step_once_and_in_order():
    def steps(count):
        return looped(count, 21, lambda i, taken: jnp.where(i == taken, taken + 1, -99), 0)

    counts = np.arange(22)
    np.testing.assert_array_equal(jax.lax.map(steps, counts), counts)


def test_decoding_reads_at_most_twice_the_longest_sequence():
    def keys_read(longest):
        q, cache = Spec((32, 128, 512), jnp.bfloat16), Spec((9, 64, 576), jnp.bfloat16)
        sequences = jnp.zeros((32, 2560), int), jnp.ones(32, int).at[7].set(longest), None
        options = {"max_q_len": 1, "causal": True, "window": None, "target": GPU}
        schedule = Schedule.of(q, [cache], *sequences, **options)
        return schedule.fold_chunks(schedule.tiles, lambda c, n: n + c.is_seen.shape[-1], 0)

    lengths = np.array([163_840, *(2**n + more for n in range(7, 18) for more in (0, 1))])
    read = jax.lax.map(keys_read, lengths)
    assert (read >= lengths).all() and (read <= 2 * lengths).all()


@pytest.mark.parametrize("window", [None, 300])
def test_decoding_on_an_accelerator(monkeypatch, window):
    """Each short chunk, then one to three whole ones. A query's NaN spares the earlier ones."""
    monkeypatch.setattr(tile_sizes, "_UNROLLED_BYTES", 2**17)
    k, v, table, _ = paged(2, [1500, 30, 0, 200], 16, (2, 4), (2, 4))
    q, q_lens = normal(1, 8, 4, 4), np.int32([3, 1, 1, 2])
    v[table[3, 12], 7] = np.nan
    options = {"scale": 0.5, "max_q_len": 3, "causal": True, "window": window}
    actual = jax.jit(functools.partial(xla.paged_attention, target=GPU, **options))
    expected = jax.jit(functools.partial(reference.paged_attention, **options))
    for longest in (2, 256, 257, 512, 513, 1025, 1500):
        operands = (q, k, v, table, np.int32([longest, 30, 0, 200]), q_lens)
        assert_close(actual(*operands), expected(*operands))


@pytest.mark.parametrize("cache", [np.asarray, as_int8])
def test_latent_decoding_on_an_accelerator(cache):
    latent, rope, table, kv_lens = paged(2, [300, 5], 16, (8,), (4,))
    if cache is np.asarray:
        latent[table[1, 0], 4] = np.nan
    operands = (normal(0, 4, 2, 8), normal(1, 4, 2, 4), cache(latent), rope, table, kv_lens)
    check("mla_attention", *operands, np.int32([2, 2]), scale=0.5, max_q_len=2, causal=True)


def test_a_mixed_step_and_its_gradients_on_an_accelerator():
    """Several batches of sorted tiles, and two chunks of keys."""
    rng = np.random.default_rng(0)
    kv_lens, q_lens = [1500, *rng.integers(0, 40, 69)], rng.integers(0, 3, 70, dtype=np.int32)
    q_lens[0] = 90
    q = normal(1, int(q_lens.sum()) + 1, 2, 4)
    operands = (q, *paged(2, kv_lens, 32, (1, 4), (1, 4)), q_lens)
    options = {"scale": 0.5, "max_q_len": 90, "causal": True, "window": 1200}
    forward = functools.partial(reference.paged_attention, **options)
    results, cotangents = jax.jit(forward)(*operands), (q, q[..., 0])
    assert_close(on_gpu("paged_attention", *operands, **options), results)
    expected = jax.jit(functools.partial(pull_through, forward))(operands, cotangents)
    actual = on_gpu("paged_attention_backward", operands, results, cotangents, **options)
    assert_close(actual[:3], expected[:3])


def test_mapped_lengths_leave_the_conditionals_in_place():
    *paging, kv_lens = paged(2, [600, 9], 16, (1, 4), (1, 4))
    operands = jax.device_put((normal(1, 2, 2, 4), *paging))
    options = {"scale": 0.5, "max_q_len": 1, "causal": True, "window": None}

    def mapped(attend):
        return jax.jit(jax.vmap(lambda n: attend(*operands, n, None, **options)))

    lens = np.stack([kv_lens, kv_lens // 3])
    lowered = mapped(functools.partial(xla.paged_attention, target=GPU)).lower(lens)
    assert "stablehlo.case" in lowered.as_text()
    assert_close(lowered.compile()(lens), mapped(reference.paged_attention)(lens))


@pytest.mark.parametrize("sequences", [pytest.param(3, marks=pytest.mark.slow), 70])
def test_sparse_attention_on_an_accelerator(monkeypatch, sequences):
    """Two chunks of entries, with no loop or in sorted batches, and a key head for each tile."""
    monkeypatch.setattr(tile_sizes, "_UNROLLED_BYTES", 2**18)
    rng = np.random.default_rng(0)
    entries = np.array([1100, *rng.integers(0, 40, sequences - 1)])
    q_lens = np.int32([2, *rng.integers(0, 3, sequences - 1)])
    *caches, table, _ = paged(2, entries, 32, (2, 4), (2, 4))
    q, kv_lens = normal(1, int(q_lens.sum()) + 1, 4, 4), np.int32(2 * entries + 3)
    sizes = {"block": 4, "stride": 2, "select_block": 4, "num_selected": 5, "max_q_len": 2}
    check("nsa_compressed_attention", q, *caches, table, kv_lens, q_lens, scale=0.5, **sizes)
    pages = rng.choice(table[0, :34], (len(q), 2, 3))
    lens = rng.integers(0, 97, (len(q), 2), np.int32)
    check("nsa_selected_attention", q, *caches, pages, lens, scale=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("q_lens", [(2, 0, 1), (40, 0, 3)])
def test_the_choice_of_tokens_on_an_accelerator(monkeypatch, q_lens):
    """With no loop or in several batches: all tokens, then each width of the search."""
    monkeypatch.setattr(tile_sizes, "_MOST_SCORES", 2**14)
    monkeypatch.setattr(token_choice, "_NARROWEST", 100)
    tokens = sum(q_lens) + 1
    cache, table, _ = paged(2, [380 if tokens < 9 else 2500, 9, 200], 16, (2,))
    q, weights, cache = map(np.rint, (normal(0, tokens, 3, 2), normal(1, tokens, 3), cache))
    cache[table[0, 0], 3:9, 0] = [np.nan, np.inf, -np.inf] * 2
    table = np.pad(table, [(0, 0), (0, 2)])
    starts = np.int32(np.arange(tokens) * 19 % 150 - 20)
    options = {"top_k": 50, "max_q_len": max(q_lens)}
    actual = jax.jit(functools.partial(xla.choose_tokens, target=GPU, **options))
    expected = jax.jit(functools.partial(reference.choose_tokens, **options))
    for longest in (40, 90, 200, 380, 2500):
        lens = np.int32([longest, 9, min(longest, 200)]), np.int32(q_lens)
        operands = (q, weights, cache, table, *lens, starts)
        assert_close(actual(*operands), expected(*operands))


@pytest.mark.slow
def test_attention_over_chosen_tokens_and_its_gradients_on_an_accelerator(monkeypatch):
    """Several batches, and two chunks of keys, from pages of a prime size."""
    monkeypatch.setattr(tile_sizes, "_UNROLLED_BYTES", 2**18)
    rng, q = np.random.default_rng(0), normal(0, 70, 2, 4)
    chosen = rng.integers(0, 2 * 131, (70, 1100), np.int32), rng.integers(0, 1101, 70, np.int32)
    operands = (q, normal(1, 70, 2, 2), normal(2, 2, 131, 4), normal(3, 2, 131, 2), *chosen)
    forward = functools.partial(reference.mla_selected_attention, scale=0.5)
    results, cotangents = jax.jit(forward)(*operands), (q, q[..., 0])
    assert_close(on_gpu("mla_selected_attention", *operands, scale=0.5), results)
    expected = jax.jit(functools.partial(pull_through, forward))(operands, cotangents)
    actual = on_gpu("mla_selected_attention_backward", operands, results, cotangents, scale=0.5)
    assert_close(actual[:4], expected[:4])


@pytest.mark.slow
def test_compression_and_its_gradients_on_an_accelerator():
    operands, dy = (
        (normal(0, 60, 2, 4), normal(1, 10, 2), np.int32([31, 4, 20])),
        normal(2, 15, 2, 4),
    )
    check("nsa_compress", *operands, stride=4)
    expected = pull_through(functools.partial(reference.nsa_compress, stride=4), operands, dy)
    assert_close(on_gpu("nsa_compress_backward", operands, None, dy, stride=4)[:2], expected[:2])


def test_draws_on_an_accelerator():
    rng, rows = np.random.default_rng(0), 300
    logits = np.round(normal(0, rows, 40, scale=2), 1)  # With ties.
    logits[::5, 3:] = rng.choice([-np.inf, np.finfo(np.float32).min], (rows // 5, 37))
    logits[1], logits[2, 5], logits[3, 5] = -np.inf, np.nan, np.inf
    temperatures = np.float32(rng.choice([0, 1e-3, 0.7, 5], rows))
    top_ps = np.float32(rng.choice([1e-30, 0.31, 0.93, 1], rows))
    top_ks = np.int32(rng.choice([0, 1, 7, 39, 99], rows))
    keys = rng.integers(0, 2**32, (rows, 2), np.uint32)
    check("draw", logits, temperatures, top_ps, top_ks, keys, np.arange(rows, dtype=np.int32))


@pytest.mark.parametrize("cache", [np.asarray, pytest.param(as_int8, marks=pytest.mark.slow)])
def test_each_sequence_of_a_step_takes_a_form_of_latent_attention(monkeypatch, cache):
    """Long ones with and without a prefix, among short, decoding, empty and padding ones."""
    monkeypatch.setattr(latent_forms, "_LONGEST_TILE", 32)
    q_lens = np.int32([1, 70, 0, 9, 30, 1, 20])
    latent, rope, table, kv_lens = paged(0, [50, 1100, 7, 9, 30, 3, 0], 16, (16,), (2,))
    queries = normal(1, 134, 2, 4), normal(2, 134, 2, 2)
    weights = normal(3, 2, 4, 16, scale=0.5), normal(4, 2, 16, 6, scale=0.25)
    assert latent_forms.long_tile(134, queries[1], *weights) == (27, 15)
    operands = (*queries, *weights, cache(latent), rope, table, kv_lens)
    expected = mla_prefill(*operands, q_lens=q_lens, scale=0.5, implementation="reference")
    assert_close(on_gpu("mla_prefill", *operands, q_lens, scale=0.5, max_q_len=134), expected)


def latent_step(layer, x):
    table, lens = np.arange(8).reshape(2, 4), np.int32([250, 1])
    return layer.step(x, layer.init_cache(8, 64), table, lens, q_lens=lens)[0]


def latent_layer():
    return mj.nn.MLA(8, 2, kv_rank=16, nope_dim=4, rope_dim=2, v_dim=4, rngs=nnx.Rngs(0))


def test_a_cpu_never_expands_a_prefill(monkeypatch):
    layer, x = jax.eval_shape(latent_layer), Spec((256, 8), jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        assert "mla_prefill" not in {choice.op for choice in mj.explain(latent_step, layer, x)}
        monkeypatch.setattr(Target, "expected_for", lambda arrays: GPU)
        traced = jax.jit(latent_step).trace(layer, x)
        assert "mla_prefill" in str(traced.jaxpr)
        text = traced.lower().as_text(debug_info=True)
    assert "mla_attention_native" in text and "mla_prefill_xla" not in text


@pytest.mark.slow
def test_an_expanded_step_has_the_absorbed_one_s_values_and_gradients(monkeypatch):
    def results():
        def total(layer, x):
            return ((y := latent_step(layer, x)) ** 2).sum(), y

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(latent_layer(), normal(0, 256, 8))

    absorbed = results()
    monkeypatch.setattr(Target, "expected_for", lambda arrays: GPU)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, cpu, default: default(*xs))
    assert_close(results(), absorbed)

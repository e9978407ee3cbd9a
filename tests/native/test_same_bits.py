"""A token's result has the same bits however its step is batched, padded or shared by threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.native import library, limits
from tests.native import harness
from tests.native.harness import normal

# Past the position at which attention's stretches first double in length.
LENGTH, PAGE, QUERIES = 3400, 40, 70


def with_each_thread_count(fn, *args):
    try:
        for threads in (1, 2):
            library.limit_threads(threads)
            yield jax.block_until_ready(fn(*args))
    finally:
        library.limit_threads(limits.cpu_count())


def assert_chunks_change_no_bit(op, queries, caches, **options):
    """Runs some queries in one chunk, and then in shorter ones, alone and beside a neighbour."""
    attend = harness.native(op, scale=0.3, return_lse=True, **options)
    table = np.tile(np.arange(LENGTH // PAGE, dtype=np.int32), (2, 1))

    def chunk(last, start, count, neighbour=0):
        rows = [np.roll(q, neighbour - start, axis=0) for q in queries]
        kv_lens = np.int32([2000 * bool(neighbour), last - QUERIES + start + count])
        q_lens = np.int32([neighbour, count])
        run = jax.tree_util.Partial(attend, q_lens=q_lens)
        for result in with_each_thread_count(run, *rows, *caches, table, kv_lens):
            yield [np.asarray(x)[neighbour : neighbour + count] for x in result]

    def compare():
        for last in (QUERIES, 230, LENGTH):
            whole = next(chunk(last, 0, QUERIES))
            for start, count, neighbour in [
                (0, 1, 0),
                (69, 1, 0),
                (32, 1, 9),
                (29, 3, 0),
                (5, 30, 1),
            ]:
                for results in chunk(last, start, count, neighbour):
                    for actual, expected in zip(results, whole, strict=True):
                        assert actual.tobytes() == expected[start : start + count].tobytes()

    list(harness.on_each_instruction_set(compare))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "dtype", "options"),
    [
        (4, 2, 64, jnp.bfloat16, {}),
        (2, 2, 141, jnp.float16, {"window": 333}),
        (18, 2, 64, jnp.bfloat16, {"window": 333}),
        (9, 1, 24, jnp.float32, {"window": 50}),
    ],
)
def test_paged_attention(heads, kv_heads, width, dtype, options):
    rng = np.random.default_rng(0)
    caches = [normal(rng, (LENGTH // PAGE, PAGE, kv_heads, width), dtype) for _ in range(2)]
    queries = [normal(rng, (QUERIES, heads, width), jnp.bfloat16 if heads > 16 else jnp.float32)]
    assert_chunks_change_no_bit(mj.paged_attention, queries, caches, **options)


@pytest.mark.parametrize(("heads", "is_int8"), [(3, True), (16, False)])
def test_mla_attention(heads, is_int8):
    rng = np.random.default_rng(0)
    queries = [normal(rng, (QUERIES, heads, width), jnp.bfloat16) for width in (40, 8)]
    latent, rope = (normal(rng, (LENGTH // PAGE, PAGE, width), jnp.bfloat16) for width in (40, 8))
    latent = mj.quantize(latent, "int8", axis=-1) if is_int8 else latent
    assert_chunks_change_no_bit(mj.mla_attention, queries, [latent, rope])


def sparse_mla(q_latent, q_rope, q, weights, latent, rope, keys, *paging, top_k, **options):
    shared = {name: options[name] for name in ("q_lens", "implementation")}
    chosen = mj.choose_tokens(q, weights, keys, *paging, top_k=top_k, **shared)
    operands = (q_latent, q_rope, latent, rope, *paging)
    return chosen, *mj.mla_attention(*operands, indices=chosen, **options)


def sparse_mla_operands(heads, dtype, pages):
    """Index keys differ only in their last bits, so the order of a score's sum decides."""
    rng = np.random.default_rng(0)
    floats = "bfloat16" if dtype == "int8" else dtype
    queries = [normal(rng, (QUERIES, heads, width), floats) for width in (40, 8, 24)]
    latent, rope, keys = (normal(rng, (*pages, width), floats) for width in (40, 8, 24))
    keys[..., 1:], keys[..., 0] = keys[0, 0, 1:], keys[..., 0] / 2**20
    latent = mj.quantize(latent, "int8", axis=-1) if dtype == "int8" else latent
    return [*queries, normal(rng, (QUERIES, heads))], [latent, rope, keys]


def test_chosen_tokens_and_attention_over_them():
    operands = sparse_mla_operands(12, "bfloat16", (LENGTH // PAGE, PAGE))
    assert_chunks_change_no_bit(sparse_mla, *operands, top_k=100)


@pytest.mark.parametrize(("heads", "dtype"), [(3, "int8"), (16, "bfloat16"), (70, "bfloat16")])
def test_choosing_every_token_gives_the_bits_of_dense_attention(heads, dtype):
    queries, caches = sparse_mla_operands(heads, dtype, (30, PAGE))
    table = np.random.default_rng(0).permutation(np.int32(range(30))).reshape(2, -1)
    paging, options = (table, np.int32([500, 60])), {"scale": 0.3, "return_lse": True}
    # Threads share out the heads of one query that has many.
    options["q_lens"] = np.int32([1, 0] if heads > 64 else [9, 60])
    sparse = harness.native(sparse_mla, top_k=500, **options)
    dense = harness.native(mj.mla_attention, **options)

    def compare():
        expected = dense(*queries[:2], *caches[:2], *paging)
        for _, *results in with_each_thread_count(sparse, *queries, *caches, *paging):
            for actual, wanted in zip(results, expected, strict=True):
                assert np.asarray(actual).tobytes() == np.asarray(wanted).tobytes()

    list(harness.on_each_instruction_set(compare))


def test_compressed_attention_picks_the_same_blocks():
    rng = np.random.default_rng(0)
    caches = [normal(rng, (LENGTH // PAGE, PAGE, 2, 16), jnp.bfloat16) for _ in range(2)]
    sizes = {"block": 4, "stride": 2, "select_block": 8, "num_selected": 6}
    queries = [normal(rng, (QUERIES, 4, 16))]
    assert_chunks_change_no_bit(mj.nsa_compressed_attention, queries, caches, **sizes)


@pytest.mark.parametrize(
    ("kind", "group"), [("int8", 64), ("int4", 32), ("bfloat16", None), ("fp8", 64)]
)
def test_moe_ffn(kind, group):
    rng = np.random.default_rng(0)
    shapes = (5, 200, 90), (5, 200, 90), (5, 90, 200)
    experts = [harness.weights(rng, shape, kind, group) for shape in shapes]
    x, weights = normal(rng, (300, 200), jnp.bfloat16), normal(rng, (300, 3))
    ids = np.argsort(rng.random((300, 5)))[:, :3].astype(np.int32)
    ffn = harness.native(mj.moe_ffn, activation_group=group)

    def compare():
        whole = np.asarray(ffn(x, mj.Routing(ids, weights), *experts))
        for count in (1, 2, 5, 9, 14, 40):
            routing = mj.Routing(np.where(np.arange(300)[:, None] < count, ids, -1), weights)
            for y in with_each_thread_count(ffn, x, routing, *experts):
                assert np.asarray(y)[:count].tobytes() == whole[:count].tobytes()

    list(harness.on_each_instruction_set(compare))

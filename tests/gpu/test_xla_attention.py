"""What the XLA versions of attention, routing and sampling compile to, with no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.ops.sampling import draw
from tests.gpu.cards import A100, CARDS, H100
from tests.gpu.programs import loops, products, temporary_bytes

pytestmark = pytest.mark.compile_gpu
on_every_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)

PAGES = 4099  # No other axis is so long.
BF16 = {"param_dtype": jnp.bfloat16}


def floats(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def sequences(count, limit):
    return integers(count, limit // 64), integers(count), integers(count)


def launches(program):
    """The result types and the operation of each launch."""
    computations = program.as_text().split("\n\n")
    fused = set(re.findall(r"calls=(%[\w.-]+)", "".join(computations)))
    unfused = "\n".join(
        c for c in computations if c.split(maxsplit=1)[:1] not in [[f] for f in fused]
    )
    return re.findall(r" = (.*?) (fusion|copy|custom-call)\(", unfused)


def copies_a_cache(program):
    return any(op == "copy" and f"[{PAGES}," in types for types, op in launches(program))


def has_short_fixed_loops(program):
    return all(length and length <= 4 for length in loops(program))


def product_types(program):
    return [dtype for dtype, *_ in products(program)]


def step(layer, x, cache, table, kv_lens, q_lens):
    return layer.step(x, cache, table, kv_lens, q_lens=q_lens)


def with_cache(make_layer, tokens):
    layer = jax.eval_shape(make_layer)
    return layer, floats(tokens, layer.hidden), jax.eval_shape(lambda: layer.init_cache(PAGES, 64))


def latent_layer():
    return mj.nn.MLA(256, 128, q_rank=128, rngs=nnx.Rngs(0), **BF16)


@on_every_card
def test_decoding_is_one_graph_of_16_bit_products_that_gathers_each_key_once(card, as_one_graph):
    def attend(q, k, v, q_latent, q_rope, latent, codes, rope, table, kv_lens, q_lens):
        one, few = {"scale": 0.1}, {"scale": 0.1, "q_lens": q_lens, "max_q_len": 4}
        return (
            mj.paged_attention(q, k, v, table, kv_lens, window=100, **one),
            mj.mla_attention(q_latent, q_rope, latent, rope, table, kv_lens, **few),
            mj.mla_attention(q_latent[:32], q_rope[:32], codes, rope, table, kv_lens, **one),
        )

    grouped = floats(32, 16, 64), floats(PAGES, 64, 8, 64), floats(PAGES, 64, 8, 64)
    latent, rope = floats(PAGES, 64, 512), floats(PAGES, 64, 64)
    codes = jax.eval_shape(functools.partial(mj.quantize, kind="int8", axis=-1), latent)
    operands = (*grouped, floats(128, 16, 512), floats(128, 16, 64), latent, codes, rope)
    program = as_one_graph(card, attend, *operands, *sequences(32, 384))
    assert not copies_a_cache(program) and temporary_bytes(program) < 2**26
    assert product_types(program) == ["bf16"] * (2 + 2 * 3 + 2 * 3)
    written = " ".join(types for types, _ in launches(program))
    for keys in (256, 384):
        assert sorted(re.findall(rf"(\w+)\[32,{keys},(?:1,)?512\]", written)) == ["bf16", "s8"]


@pytest.mark.lengthy
def test_a_step_of_nsa_with_four_tokens_a_sequence_is_one_graph(as_one_graph):
    sizes = {"num_kv_heads": 4, "head_dim": 128, "num_selected": 4, "window": 64}
    layer = functools.partial(mj.nn.NSA, 256, 64, **sizes, **BF16)
    operands = (*with_cache(lambda: layer(rngs=nnx.Rngs(0)), 128), *sequences(32, 4096))
    program = as_one_graph(A100, step, *operands, donate_argnums=2)
    assert not copies_a_cache(program) and temporary_bytes(program) < 2**27


def choose_and_attend(top_k, index_q, weights, index_keys, q, q_rope, latent, rope, *paging):
    table, kv_lens, q_lens = paging
    options = {"top_k": top_k, "q_lens": q_lens}
    indices = mj.choose_tokens(index_q, weights, index_keys, table, kv_lens, **options)
    options = {"scale": 0.1, "q_lens": q_lens, "indices": indices}
    return mj.mla_attention(q, q_rope, latent, rope, table, kv_lens, **options)


def indexed_operands(tokens, latent):
    index = floats(tokens, 64, 128), floats(tokens, 64), floats(PAGES, 64, 128)
    return *index, floats(tokens, 128, 512), floats(tokens, 128, 64), latent, floats(PAGES, 64, 64)


def test_decoding_over_chosen_tokens_is_one_graph_that_gathers_only_them(as_one_graph):
    codes = jax.eval_shape(lambda x: mj.quantize(x, "int8", axis=-1), floats(PAGES, 64, 512))
    operands = (*indexed_operands(32, codes), *sequences(32, 1024)[:2], None)
    program = as_one_graph(H100, functools.partial(choose_and_attend, 256), *operands)
    assert not copies_a_cache(program) and temporary_bytes(program) < 2**25
    assert set(product_types(program)) == {"bf16"}
    written = " ".join(types for types, _ in launches(program))
    assert set(re.findall(r"s8\[32,(\d+),(?:1,)?512\]", written)) == {"256"}


@pytest.mark.lengthy
def test_a_prefill_over_chosen_tokens_and_its_gradients_take_short_fixed_loops():
    def total(*operands):
        return (choose_and_attend(2048, *operands).astype(jnp.float32) ** 2).sum()

    operands = (*indexed_operands(2048, floats(PAGES, 64, 512)), *sequences(4, 16_384))
    program = H100.compile(jax.grad(total, (3, 4, 5, 6)), *operands)
    assert has_short_fixed_loops(program) and not copies_a_cache(program)
    assert set(product_types(program)) == {"bf16"}
    # The gradients are 1.1 GiB in float32. All the chosen latents would be 4.5 GiB.
    assert temporary_bytes(program) < 2.25 * 2**30


@on_every_card
def test_routing_and_sampling_are_one_graph(card, as_one_graph):
    def choose(scores, *settings):
        return mj.route(scores, 8, scoring="sigmoid", num_groups=8, top_groups=4), draw(*settings)

    scores, logits, row = (floats(32, *n, dtype=jnp.float32) for n in ([256], [129_280], []))
    keys = jax.ShapeDtypeStruct((32, 2), jnp.uint32)
    program = as_one_graph(card, choose, scores, logits, row, row, integers(32), keys, integers(32))
    assert temporary_bytes(program) < 6 * 4 * logits.size


@pytest.mark.lengthy
def test_decoding_at_v3_s_limit_takes_bounded_memory_in_a_bounded_program(as_one_graph):
    operands = (*with_cache(latent_layer, 32), *sequences(32, 163_840)[:2], None)
    program = as_one_graph(H100, step, *operands, donate_argnums=2)
    assert temporary_bytes(program) < 1.25 * 2**30
    assert not copies_a_cache(program)
    # The rotary logits' products are the only large ones of that depth.
    rotary = [size for _, depth, size in products(program) if depth == 64 and size > 2**24]
    lengths = sorted(size // (32 * 128 * 64) for size in rotary)
    assert lengths == [256, 512, 1024, 2048, 4096, 8192] + [16_384] * 10


@on_every_card
def test_a_long_latent_prefill_is_expanded_in_short_fixed_loops(card):
    operands = (*with_cache(latent_layer, 640), *sequences(32, 163_840))
    program = card.compile(step, *operands, donate_argnums=2)
    assert has_short_fixed_loops(program)
    assert set(product_types(program)) == {"bf16"}
    assert temporary_bytes(program) < 640 * 2**20  # A MiB for each token.
    written = " ".join(types for types, _ in launches(program))
    assert re.search(r"bf16\[(1,)?(512,128|128,512),192\]", written)  # Each head's keys.
    assert not re.search(r"\[(640,128,512|128,512,640)\]", written)  # All queries, absorbed.
    depths = {size: depth for _, depth, size in products(program)}
    assert depths[128 * 640 * 512 * 192] == 192 and 128 * 640 * 512 * 512 not in depths


@on_every_card
@pytest.mark.lengthy
def test_gradients_take_short_fixed_loops_and_add_to_the_caches_in_place(card):
    def total(q, k, v, table, kv_lens, q_lens):
        out = mj.paged_attention(q, k, v, table, kv_lens, q_lens=q_lens, scale=0.1)
        return (out.astype(jnp.float32) ** 2).sum()

    cache = floats(PAGES, 64, 8, 64)
    operands = (floats(2048, 16, 64), cache, cache, *sequences(4, 8192))
    program = card.compile(jax.grad(total, (0, 1, 2)), *operands)
    assert has_short_fixed_loops(program)
    assert product_types(program) == ["bf16"] * (2 + 5)
    assert not copies_a_cache(program)


@pytest.mark.parametrize("how", ["named", "tuned", "untuned"])
def test_a_long_latent_prefill_keeps_a_kernel_that_is_named_or_tuned(how):
    layer, *operands = with_cache(latent_layer, 512)
    layer.implementation = "pallas" if how == "named" else None
    tuned = [mj.tuning.Entry(H100.kind, "mla_attention", "*", "pallas")] * (how == "tuned")
    with mj.tuning.override(*tuned), jax.sharding.use_abstract_mesh(H100.mesh().abstract_mesh):
        choices = mj.explain(step, layer, *operands, *sequences(32, 4096))
    taken = {choice.op: choice.implementation for choice in choices}
    assert taken["mla_attention"] == ("xla" if how == "untuned" else "pallas")
    assert ("mla_prefill" in taken) == (how == "untuned")

"""Calls at real sizes, as shapes, which the tests lower and compile for TPUs.

A case gives a function, its arguments, and the names of the kernels that it should run.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec

import moe_jax as mj
from moe_jax.quant import to_layout
from moe_jax.quant.qarray import encode

BF16, F32, I32 = jnp.bfloat16, jnp.float32, jnp.int32


def with_bfloat16_scales(q):
    """As `load` gives integer weights."""
    return encode(q.codes, q.scales, dataclasses.replace(q.format, scale_dtype="bfloat16"))


def weight(shape, kind, group=None):
    if not isinstance(kind, str):
        return Spec(shape, kind)

    def packed(w):
        q = mj.quantize(w, kind, axis=-2, group_size=group)
        q = q if kind == "fp8" else with_bfloat16_scales(q)
        return mj.pack(q, device_kind="TPU")

    return jax.eval_shape(packed, Spec(shape, F32))


@dataclasses.dataclass(frozen=True)
class Sizes:
    hidden: int
    width: int
    experts: int
    top_k: int
    heads: int


V3 = Sizes(7168, 2048, 32, 8, 128)  # the experts of one chip in eight
LITE = Sizes(2048, 1408, 64, 6, 16)
GLM = Sizes(2048, 1536, 64, 4, 20)
GRANITE = Sizes(1024, 512, 32, 8, 16)


def moe_ffn(m, tokens, kind, group=None, *, is_rounded=False):
    """Rows that are rounded to bfloat16 are not quantized, so XLA gathers them."""
    activation_group = None if kind == "fp8" else group
    routing = mj.Routing(Spec((tokens, m.top_k), I32), Spec((tokens, m.top_k), F32))
    up = weight((m.experts, m.hidden, m.width), kind, group)
    down = weight((m.experts, m.width, m.hidden), kind, group)
    kernels = {"gated_matmul", "grouped_matmul", "combine"}
    return (
        functools.partial(mj.moe_ffn, activation_group=activation_group),
        (Spec((tokens, m.hidden), BF16), routing, up, up, down),
        kernels | {"dispatch"} if kind in ("int8", "int4") and not is_rounded else kernels,
    )


def moe_ffn_with_only_up_padded():
    m = Sizes(128, 200, 2, 2, 1)
    fn, (x, routing, gate, _, down), kernels = moe_ffn(m, 4, BF16)
    return fn, (x, routing, gate, weight(gate.shape, "fp8"), down), kernels


def gradients(case):
    """The backward pass of a product's case, for its activations and any float weights."""
    fn, args, _ = case
    floats = [i for i, a in enumerate(args) if isinstance(a, Spec) and a.dtype != I32]

    def total(*args):
        return fn(*args).astype(F32).sum()

    kernels = {"grouped_matmul"} | ({"weight_gradient"} if len(floats) > 1 else set())
    return jax.grad(total, floats), args, kernels


def grouped_matmul(m, rows, shape, kind, group=None, dtype=BF16):
    w, sizes = weight((m.experts, *shape), kind, group), Spec((m.experts,), I32)
    return mj.grouped_matmul, (Spec((rows, shape[0]), dtype), w, sizes), {"grouped_matmul"}


def dispatch(m, tokens, group):
    fn = functools.partial(mj.dispatch, num_experts=m.experts, quantize="int8", group_size=group)
    return fn, (Spec((tokens, m.hidden), BF16), Spec((tokens, m.top_k), I32)), {"dispatch"}


def compression(width):
    args = Spec((65536, 4, width), BF16), Spec((32, 4), F32), Spec((8,), I32)
    return functools.partial(mj.nsa_compress, stride=16), args, {"nsa_compress"}


def combine(m, tokens):
    slots = (tokens, m.top_k)
    dispatch = mj.Dispatch(None, None, Spec(slots, I32))
    y = Spec((tokens * m.top_k, m.hidden), BF16)
    return mj.combine, (y, dispatch, Spec(slots, F32)), {"combine"}


def matmul(tokens, shape, kind, group=None, activation_group=None, dtype=BF16):
    fn = functools.partial(mj.matmul, activation_group=activation_group)
    return fn, (Spec((tokens, shape[0]), dtype), weight(shape, kind, group)), {"grouped_matmul"}


def mla(m, sequences, max_q_len, page_size, tokens=None, dtype=BF16):
    def attend(*args):
        return mj.mla_attention(*args[:-1], q_lens=args[-1], scale=0.1, max_q_len=max_q_len)

    pages = 4096 // page_size
    queries = [Spec((tokens or sequences * max_q_len, m.heads, n), dtype) for n in (512, 64)]
    caches = [Spec((sequences * pages, page_size, n), dtype) for n in (512, 64)]
    lens = Spec((sequences,), I32)
    return attend, (*queries, *caches, Spec((sequences, pages), I32), lens, lens), {"mla_attention"}


def choice(heads, sequences, max_q_len, length=163840, page_size=64, dtype=BF16, top_k=2048):
    def choose(*args):
        return mj.choose_tokens(*args[:-1], q_lens=args[-1], top_k=top_k, max_q_len=max_q_len)

    tokens, pages, lens = max(sequences, max_q_len), length // page_size, Spec((sequences,), I32)
    queries = Spec((tokens, heads, 128), dtype), Spec((tokens, heads), F32)
    cache, table = Spec((sequences * pages, page_size, 128), dtype), Spec((sequences, pages), I32)
    return choose, (*queries, cache, table, lens, lens), {"choose_tokens"}


def chosen_mla(heads, tokens, page_size=64, *, is_int8=False, dtype=BF16, top_k=2048):
    def attend(*args):
        return mj.mla_attention(*args[:-2], q_lens=args[-2], indices=args[-1], scale=0.1)

    pages, lens = 163840 // page_size, Spec((8,), I32)
    queries = [Spec((tokens, heads, n), dtype) for n in (512, 128)]
    latent, rope = (Spec((8 * pages, page_size, n), dtype) for n in (512, 128))
    if is_int8:
        latent = jax.eval_shape(
            lambda x: to_layout(mj.quantize(x, "int8", axis=-1), "tpu_pages"), latent
        )
    paging = Spec((8, pages), I32), lens, lens, Spec((tokens, top_k), I32)
    return attend, (*queries, latent, rope, *paging), {"mla_selected_attention"}


def post_projection(m, tokens, kind, group=None, value=128):
    w_o = weight((m.heads * value, m.hidden), kind, group)
    return (
        functools.partial(mj.post_projection, activation_group=group),
        (Spec((tokens, m.heads, 512), BF16), Spec((m.heads, 512, value), BF16), w_o),
        {"project_heads", "split_k_matmul" if tokens <= 64 else "grouped_matmul"},
    )


def route(tokens, experts, top_k, **rule):
    def choose(logits, bias):
        return mj.route(logits, top_k, bias=bias, **rule)

    return choose, (Spec((tokens, experts), F32), Spec((experts,), F32)), {"route"}


DSA = {
    "v3.2 choice decode": lambda: choice(64, 32, 1),
    "v3.2 choice prefill": lambda: choice(64, 8, 512),
    "glm-5 choice prefill": lambda: choice(32, 2, 2048, 2**20, 256),
    "v3.2 chosen decode": lambda: chosen_mla(128, 8),
    "glm-5 chosen int8 prefill": lambda: chosen_mla(64, 512, is_int8=True),
    "v3.2 chosen int8 small pages": lambda: chosen_mla(128, 8, 16, is_int8=True),
}
V3_UP, V3_DOWN = (7168, 2048), (2048, 7168)
CASES = {
    "v3 int8 decode": lambda: moe_ffn(V3, 16, "int8", 128),
    "v3 int4 decode": lambda: moe_ffn(V3, 16, "int4", 32),
    "v3 int8 per channel prefill": lambda: moe_ffn(V3, 1040, "int8"),
    "v3 int4 prefill": lambda: moe_ffn(V3, 2048, "int4", 32, is_rounded=True),
    "granite int8 mixed": lambda: moe_ffn(GRANITE, 256, "int8", 32, is_rounded=True),
    "lite int8 prefill": lambda: moe_ffn(LITE, 512, "int8", 128),
    "lite bf16 decode": lambda: moe_ffn(LITE, 1, BF16),
    "v3 bf16 gradients": lambda: gradients(grouped_matmul(V3, 16384, V3_UP, BF16)),
    "v3 float32 gradients": lambda: gradients(grouped_matmul(V3, 16384, V3_DOWN, F32, dtype=F32)),
    "v3 int4 gradient": lambda: gradients(grouped_matmul(V3, 16384, V3_DOWN, "int4", 32)),
    "v3 fp8 gradient": lambda: gradients(grouped_matmul(V3, 4096, V3_DOWN, "fp8", 128)),
    "lite bf16 training": lambda: gradients(moe_ffn(LITE, 4096, BF16)),
    "v3 dispatch": lambda: dispatch(V3, 4096, 32),
    "v3 mla decode": lambda: mla(V3, 48, 1, 4096),
    "v3 mla prefill": lambda: mla(V3, 8, 1024, 128, tokens=1024),
    "lite mla decode": lambda: mla(LITE, 128, 1, 64),
    "glm mla two queries": lambda: mla(GLM, 16, 2, 64),
    "v3 post decode": lambda: post_projection(V3, 32, "int8"),
    "v3 post 64 tokens": lambda: post_projection(V3, 64, "int8", 32),
    "lite post decode": lambda: post_projection(LITE, 4, "int8", 128),
    "v3 route": lambda: route(4096, 256, 8, num_groups=8, top_groups=4),
    "lite route": lambda: route(32, 64, 6, scoring="softmax", normalize=False),
    **DSA,
}


ODD = Sizes(72, 40, 5, 2, 3)
RARER = {
    "v3 int4 product prefill": lambda: matmul(1024, (2048, 7168), "int4", 32, 128),
    "v3 fp8 product": lambda: matmul(32, (18432, 7168), "fp8", 128),
    "lite odd product": lambda: matmul(13, (10944, 2048), "int8", 128, 128),
    "lite odd gradients": lambda: gradients(matmul(300, (2048, 10944), BF16)),
    "odd int4 gradient": lambda: gradients(matmul(45, (1203, 130), "int4", 16)),
    "rank 16 gradients": lambda: gradients(matmul(45, (72, 16), BF16)),
    "glm post prefill": lambda: post_projection(GLM, 512, "int8", 128, value=256),
    "one value": lambda: matmul(1, (1, 1), F32, dtype=F32),
    "odd int4 product": lambda: matmul(45, (1203, 130), "int4", 16, 64),
    "odd experts": lambda: moe_ffn(dataclasses.replace(ODD, hidden=384), 23, "int8"),
    "only up padded": moe_ffn_with_only_up_padded,
    "odd combine": lambda: combine(ODD, 23),
    "odd heads": lambda: mla(ODD, 3, 5, 48, dtype=F32),
    "odd values": lambda: post_projection(ODD, 70, "int8", value=12),
    "odd groups": lambda: route(3, 160, 6, num_groups=8, top_groups=3, group_score="max"),
    "odd choice": lambda: choice(3, 3, 5, 4800, 48, F32, top_k=100),
    "odd chosen": lambda: chosen_mla(3, 5, 48, dtype=F32, top_k=100),
}


PAPER = (64, 4, 256, 128)  # keys of 192, padded
SIZES = {"block": 32, "stride": 16, "select_block": 64, "num_selected": 16}
LENGTH, SEQUENCES = 65536, 8
PAGED, COMPRESSED, SELECTED = OPS = [
    "paged_attention",
    "nsa_compressed_attention",
    "nsa_selected_attention",
]


def step_of(op, heads=PAPER, page_size=64, tokens=SEQUENCES, dtype=BF16, **options):
    def step(cache, rows, q, slots, table, lens, blocks):
        cache = [mj.write_cache(c, new, slots) for c, new in zip(cache, rows, strict=True)]
        attend = functools.partial(getattr(mj, op), q, *cache, table, lens, scale=0.1, **options)
        q_lens = None if tokens == SEQUENCES else lens
        if op == SELECTED:
            return cache, attend(blocks, q_lens=q_lens, select_block=64)
        return cache, attend(q_lens=q_lens, **SIZES if op == COMPRESSED else {})

    num_heads, kv_heads, *widths = heads
    pages = LENGTH // page_size
    return (
        step,
        [Spec((SEQUENCES * pages, page_size, kv_heads, n), dtype) for n in widths],
        [Spec((tokens, kv_heads, n), dtype) for n in widths],
        Spec((tokens, num_heads, widths[0]), dtype),
        Spec((tokens,), I32),
        Spec((SEQUENCES, pages // SIZES["stride"] if op == COMPRESSED else pages), I32),
        Spec((SEQUENCES,), I32),
        Spec((tokens, kv_heads, 16), I32),
    )


OTHER_ATTENTION = [
    ("v5p", COMPRESSED, {"tokens": 1024}),
    ("7x", PAGED, {"tokens": 1024, "page_size": 4096, "window": 512}),
    ("v6e", SELECTED, {"tokens": 1024, "page_size": 16}),
    ("v5e", PAGED, {"heads": (7, 1, 256, 256), "tokens": 20}),
    ("v5e", SELECTED, {"heads": (48, 16, 128, 128), "dtype": F32}),
]

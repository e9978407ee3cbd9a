"""What the TPU back end refuses and offers. These only trace, so they need no interpreter."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Spec

import moe_jax as mj
from moe_jax.measure import workloads
from moe_jax.ops.backends import tpu
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.explain import trace_calls
from moe_jax.ops.product_gradients import TRANSPOSED_MATMUL, WEIGHT_GRADIENT
from tests.ops.harness import needs_pallas

pytestmark = [
    needs_pallas,
    pytest.mark.usefixtures("every_tpu_kernel"),
]
BF16, F32, I32 = jnp.bfloat16, jnp.float32, jnp.int32


def quantized(*shape, group=None):
    quantize = functools.partial(mj.quantize, kind="int8", axis=-2, group_size=group)
    return jax.eval_shape(quantize, Spec(shape, F32))


def mla(latent=128, page_size=64, pages=4, heads=8):
    queries = (Spec((2, heads, n), BF16) for n in (latent, 64))
    caches = (Spec((9, page_size, n), BF16) for n in (latent, 64))
    fn = functools.partial(mj.mla_attention, scale=0.1)
    return fn, *queries, *caches, Spec((2, pages), I32), Spec((2,), I32)


def chosen(pages=4, count=8):
    fn, *args = mla(pages=pages)
    args[2:4] = (Spec((2 * pages, *cache.shape[1:]), BF16) for cache in args[2:4])
    return lambda *xs, **how: fn(*xs[1:], indices=xs[0], **how), Spec((2, count), I32), *args


def indexer(heads=8, pages=4, page_size=64):
    args = Spec((2, heads, 128), BF16), Spec((2, heads), F32), Spec((9, page_size, 128), BF16)
    return (
        functools.partial(mj.choose_tokens, top_k=8),
        *args,
        Spec((2, pages), I32),
        Spec((2,), I32),
    )


def attention(op, kv_heads=2, width=128, page_size=64, pages=4, shared=8, dtype=BF16, **options):
    """Two sequences decode."""
    cache = Spec((2 * pages, page_size, kv_heads, width), dtype)
    q = Spec((2, kv_heads * shared, width), BF16)
    args = [q, cache, cache, Spec((2, pages), I32), Spec((2,), I32)]
    if op is mj.nsa_selected_attention:
        args.append(Spec((2, kv_heads, options.pop("count", 4)), I32))
    return functools.partial(op, scale=0.1, **options), *args


paged = functools.partial(attention, mj.paged_attention)
selected = functools.partial(attention, mj.nsa_selected_attention, select_block=64)
compressed = functools.partial(
    attention, mj.nsa_compressed_attention, block=32, stride=16, select_block=64, num_selected=16
)


def matmul(w, dtype=BF16, **options):
    return functools.partial(mj.matmul, **options), Spec((4, w.shape[0]), dtype), w


def transposed(w):
    fn = functools.partial(apply, TRANSPOSED_MATMUL, implementation=None, out_dtype=jnp.dtype(BF16))
    return fn, Spec((4, w.shape[1]), BF16), w, None


def weight_gradient(dtype):
    fn = functools.partial(apply, WEIGHT_GRADIENT, implementation=None, out_dtype=jnp.dtype(dtype))
    return fn, Spec((4, 128), dtype), Spec((4, 128), dtype), None


def dispatch(tokens, hidden, **options):
    fn = functools.partial(mj.dispatch, num_experts=4, **options)
    return fn, Spec((tokens, hidden), BF16), Spec((tokens, 2), I32)


def combine(tokens):
    moved = jax.eval_shape(*dispatch(tokens, 128))
    return mj.combine, moved.rows, moved, Spec((tokens, 2), F32)


def moe_ffn(tokens, gate):
    routing = mj.Routing(Spec((tokens, 2), I32), Spec((tokens, 2), F32))
    w = quantized(2, 128, 128)
    return mj.moe_ffn, Spec((tokens, 128), BF16), routing, gate, w, w


def post_projection(w_uv):
    return mj.post_projection, Spec((4, 16, 128), BF16), w_uv, quantized(2048, 128)


REFUSED = {
    "bfloat16 or float32, not float16": lambda: matmul(quantized(256, 128), jnp.float16),
    "group_size must be .*, got 48": lambda: matmul(quantized(256, 128, group=48)),
    "activation_group must .*, got 8": lambda: matmul(quantized(256, 128), activation_group=8),
    "with 65536 inputs do not fit VMEM": lambda: matmul(Spec((65536, 128), F32)),
    "cannot be bfloat16 and int8": lambda: moe_ffn(4, Spec((2, 128, 128), BF16)),
    "latent rank .*, got 96": lambda: mla(latent=96),
    "page size .*, got 24": lambda: mla(page_size=24),
    "at most 512 heads": lambda: mla(heads=1024),
    r"\(2, 131072\), .* does not fit SMEM": lambda: mla(pages=2**17),
    "65536 tokens that one query selects": lambda: chosen(count=2**16),
    "pad it .* to a width of 128": lambda: chosen(pages=2048),
    "at most 128 heads .*, got 256": lambda: indexer(heads=256),
    "page size .*, got 40": lambda: indexer(page_size=40),
    "scores for 16777216 tokens": lambda: indexer(pages=2**12, page_size=2**12),
    "multiple of 8 key heads, got 6": lambda: paged(kv_heads=6),
    "multiple of 64, got 80": lambda: paged(width=80),
    "pad it .* to a width of 256": lambda: paged(width=192, pages=1024),
    "lone float32 key head": lambda: paged(kv_heads=1, width=256, dtype=F32),
    "got 512 and 128": lambda: paged(shared=512),
    "page size .*, got 8": lambda: selected(kv_heads=1, select_block=8),
    "65536 pages that one query selects": lambda: selected(count=2**16),
    "at most 128 blocks": lambda: compressed(num_selected=129),
    "at most 64 strides": lambda: compressed(select_block=2048),
    "logits for 1048576 entries": lambda: compressed(pages=2**14),
    "w_uv must be a float array": lambda: post_projection(quantized(16, 128, 128)),
    "would save no pass": lambda: dispatch(4, 128),
    "or a multiple of 128, got 48": lambda: dispatch(4, 128, quantize="int8", group_size=48),
    "1024 rows of weights with 32768 outputs": lambda: transposed(
        quantized(2048, 32768, group=128)
    ),
    "float32, not float16": lambda: weight_gradient(jnp.float16),
    "multiple of 128, got 72": lambda: dispatch(4, 72, quantize="int8"),
    "8192 tokens of 7168 values do not fit": lambda: dispatch(8192, 7168, quantize="int8"),
    "sums of 8192 tokens do not fit": lambda: combine(8192),
    "got 8192 in 1": lambda: (functools.partial(mj.route, top_k=2), Spec((4, 8192), F32)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_its_reason_and_the_default_is_xla(reason):
    fn, *args = REFUSED[reason]()
    [choice] = mj.explain(fn, *args, device_kind="TPU v6 lite")
    assert choice.implementation == "xla"
    with pytest.raises(ValueError, match=reason):
        mj.explain(fn, *args, device_kind="TPU v6 lite", implementation="pallas")


def test_a_chip_with_too_little_vmem_is_refused():
    chip = jax.sharding.AbstractDevice("TPU v4", 2, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        [choice] = mj.explain(*mla())
    assert choice.implementation == "xla"
    assert "TPU v4 has 16" in choice.reason


@pytest.mark.parametrize(
    "name", [name for name in workloads.ACCELERATOR if "attention/" in name or "tokens/" in name]
)
def test_the_kernels_take_the_surveys_attention(name):
    case, chip = workloads.ACCELERATOR[name], "TPU v6 lite"
    operands = jax.eval_shape(lambda: case.operands(jax.random.key(0), chip))
    call = functools.partial(case.call, implementation=None)
    [choice] = mj.explain(call, *operands, device_kind=chip)
    assert choice.implementation == "pallas", choice.reason


def trace_kernel(tiles, fn, *args):
    [call] = trace_calls(fn, *args)
    run = functools.partial(tpu.kernel(call.op.name).run, tiles=tiles, **call.options)
    return jax.make_jaxpr(run)(*call.operands)


@pytest.mark.parametrize(
    ("tiles", "message"),
    [({"rows": 40}, "rows=40 is not a positive multiple of 32"), ({"stages": 2}, "stages")],
)
def test_a_bad_tile_setting_is_named(tiles, message):
    with pytest.raises(ValueError, match=message):
        trace_kernel(tiles, *matmul(quantized(128, 128)))


def test_moe_ffn_leaves_only_the_moves_to_xla_when_tokens_outgrow_vmem():
    traced = str(trace_kernel({}, *moe_ffn(65536, quantized(2, 128, 128))))
    assert traced.count("pallas_call") == 2


@pytest.mark.parametrize(
    "make",
    [
        mla,
        paged,
        selected,
        chosen,
        indexer,
        lambda: moe_ffn(4, quantized(2, 128, 128)),
        lambda: matmul(quantized(128, 128)),
        lambda: post_projection(Spec((16, 128, 128), BF16)),
        lambda: dispatch(4, 128, quantize="int8"),
        lambda: combine(4),
        lambda: transposed(quantized(128, 128, group=32)),
        lambda: weight_gradient(BF16),
    ],
    ids=[
        "mla",
        "paged",
        "selected",
        "chosen",
        "indexer",
        "ffn",
        "matmul",
        "post",
        "dispatch",
        "combine",
        "dx",
        "dw",
    ],
)
@pytest.mark.pallas
def test_every_candidate_tiling_is_accepted(make):
    fn, *args = make()
    [call] = trace_calls(fn, *args)
    default, *others = tpu.kernel(call.op.name).candidates(*call.operands, **call.options)
    assert default == {}
    assert others
    for tiles in others:
        assert "pallas_call" in str(trace_kernel(tiles, fn, *args))

"""`mj.attention`. It has no Pallas kernels, so these run "xla" and "native"."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax import reference
from moe_jax.ops import xla
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.target import Target
from moe_jax.ops.sequence_attention import ATTENTION_BACKWARD
from moe_jax.ops.xla import shipped_attention
from tests.ops.harness import FLOATS, assert_close, needs_pallas, normal


def operands(batch, length, heads, groups, width, value_width, dtype="float32"):
    sizes = [(heads, width), (groups, width), (groups, value_width), (heads, value_width)]
    return [normal(i, batch, length, *size, dtype=dtype) for i, size in enumerate(sizes)]


def with_gradients(q, k, v, d_out, attend=mj.attention, **options):
    @jax.jit
    def run(q, k, v, d_out):
        out, pull_back = jax.vjp(functools.partial(attend, **options), q, k, v)
        return out, pull_back(d_out)

    return run(q, k, v, d_out)


def test_the_reference_is_jax_s_attention():
    arrays = operands(2, 9, 4, 2, 8, 8)
    how = {"is_causal": True, "local_window_size": (2, 0), "attend": jax.nn.dot_product_attention}
    expected = with_gradients(*arrays, scale=0.3, **how)
    assert_close(with_gradients(*arrays, scale=0.3, window=3, implementation="reference"), expected)


@pytest.mark.essential
def test_zero_queries_give_running_means_across_tiles(quick):
    v = np.arange(600, dtype=np.float32).reshape(1, -1, 1, 1)
    assert_close(quick(mj.attention, 0 * v, v, v, scale=1.0), v / 2)


@given(data=st.data())
def test_odd_shapes_and_masks(quick, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    batch, length, groups = pick(2, 1), pick(530, 1, 17, 257), pick(2, 1)
    arrays = operands(batch, length, groups * pick(3, 1), groups, pick(5, 24), 7, pick(*FLOATS))
    options = pick({"window": 258}, {}, {"causal": False}, {"window": 2})
    if run := pick(100, None, 3):  # Ids come back, so a segment may lie in several pieces.
        options |= {"segment_ids": np.arange(batch * length).reshape(batch, -1) // run % 4}
    quick.check(with_gradients, *arrays, scale=0.3, **options)


@pytest.mark.parametrize(
    ("options", "spoiled"),
    [
        ({}, [2, 3, 4, 5, 6]),
        ({"window": 2}, [2, 3]),
        ({"causal": False}, [0, 1, 2, 3, 4, 5, 6]),
        ({"segment_ids": [[7, 1, 7, 1, 1, 7, 7]]}, [2, 5, 6]),
        ({"segment_ids": [[7, 1, 7, 1, 1, 7, 7]], "window": 4}, [2, 5]),
        ({"segment_ids": [[7, 1, 7, 1, 1, 7, 9]], "causal": False}, [0, 2, 5]),
    ],
)
def test_nan_reaches_only_the_tokens_that_see_it(options, spoiled):
    q, k, v, d_out = operands(1, 7, 2, 1, 4, 4)
    d_out[0, spoiled] = 0
    clean, expected = with_gradients(q, k, v, d_out, scale=1.0, **options)
    v[0, 2, 0, 1] = np.inf
    out, gradients = with_gradients(q, k, v, d_out, scale=1.0, **options)
    assert_close((out, gradients), (clean.at[0, np.array(spoiled)].set(np.nan), expected))


def test_the_backward_op_matches_its_reference(quick):
    q, k, v, d_out = operands(1, 9, 2, 2, 4, 6)
    q, d_out, mask = q[:, :, :, None], d_out[:, :, :, None], {"causal": True, "window": 4}
    results = reference.sequence_attention(q, k, v, None, scale=0.3, **mask)
    quick.check(
        functools.partial(apply, ATTENTION_BACKWARD),
        q,
        k,
        v,
        None,
        *results,
        d_out,
        scale=0.3,
        **mask,
    )


def test_memory_is_linear_in_the_length(quick):
    def loss(q):
        return mj.attention(q, q, q, scale=1.0, implementation=quick.implementation).sum()

    with quick.context():
        program = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((1, 2**15, 1, 8), "float32"))
        assert program.compile().memory_analysis().temp_size_in_bytes < 2**25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 2, "causal": False}, "window=2 needs causal=True"),
        ({"window": 0}, "window must be a positive integer"),
        ({"segment_ids": np.zeros((1, 4), int)}, r"segment_ids must have shape \[B, T\] with T=5"),
        ({"q": np.zeros((1, 5, 3, 4), np.float32)}, "3 heads, not a multiple of k's 2"),
        ({"v": np.zeros((1, 5, 2, 4), np.float16)}, "must have the same dtype"),
    ],
)
def test_bad_arguments(change, message):
    arrays = dict(zip("qkv", operands(1, 5, 4, 2, 4, 4), strict=False))
    with pytest.raises(ValueError, match=message):
        mj.attention(**arrays | change, scale=1.0)


def test_no_tokens():
    q, k, v, _ = operands(2, 0, 4, 2, 4, 6)
    assert mj.attention(q, k, v, scale=1.0, segment_ids=np.zeros((2, 0), int)).shape == (2, 0, 4, 6)


def assert_same_as_reference(attend, q, k, v, d_out, segments, **mask):
    def plain(*arrays):
        return reference.sequence_attention(*arrays, segments, **mask)[0]

    q, d_out = (x.reshape(*k.shape[:3], -1, x.shape[-1]) for x in (q, d_out))
    assert_close(*(with_gradients(q, k, v, d_out, each) for each in (attend(q), plain)))


def test_the_call_for_cudnn_means_the_same():
    mask = {"scale": 0.3, "causal": True, "window": 3}
    attend = functools.partial(shipped_attention.through_jax_nn, implementation="xla", **mask)
    assert_same_as_reference(lambda q: attend, *operands(2, 9, 4, 2, 8, 6), None, **mask)


def test_tiles_do_not_trust_the_log_sum_exp_of_a_forward_pass_that_was_handed_on(monkeypatch):
    def on_one_device(q, k, v, segments, *, target, **mask):
        attend = functools.partial(shipped_attention.through_jax_nn, implementation="xla", **mask)
        return None if target.is_sharded else attend

    monkeypatch.setattr(
        sys.modules[xla.sequence_attention.__module__], "shipped_attention", on_one_device
    )
    q, k, v, d_out = operands(1, 9, 2, 2, 4, 4)
    arrays, d_out = (q[:, :, :, None], k, v, None), d_out[:, :, :, None]
    mask = {"scale": 0.3, "causal": True, "window": None}
    given = *arrays, *xla.sequence_attention(*arrays, target=Target("cpu", "cpu"), **mask), d_out
    actual = xla.sequence_attention_backward(*given, target=Target("cpu", "cpu", True), **mask)
    assert_close(actual, reference.sequence_attention_backward(*given, **mask))


def test_a_gpu_without_cudnn_gets_tiles(monkeypatch):
    monkeypatch.setattr(shipped_attention, "_is_ampere_or_later", lambda: True)
    q, k = jnp.zeros((1, 8, 1, 1, 7), "bfloat16"), jnp.zeros((1, 8, 1, 7), "bfloat16")
    mask = {"scale": 1.0, "causal": True, "window": None, "target": Target.of_kind("NVIDIA A100")}
    assert shipped_attention.shipped_attention(q, k, k, None, **mask) is None


@pytest.mark.parametrize("devices", [1, 2])
def test_a_gpu_with_cudnn_gets_both_its_passes(devices, monkeypatch):
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(shipped_attention, "_is_ampere_or_later", lambda: True)
    mesh = jax.make_mesh((devices,), ("x",), devices=jax.devices("cpu"))
    q = jnp.zeros((2, 64, 2, 64), "bfloat16")
    q = q if devices == 1 else jax.device_put(q, jax.NamedSharding(mesh, jax.P("x")))
    both = jax.jit(jax.value_and_grad(lambda q: mj.attention(q, q, q, scale=1.0).sum()))
    text = both.trace(q).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax(" in text.replace('"', "") and "fmhaSoftmaxBackward" in text


@needs_pallas
@pytest.mark.pallas
@pytest.mark.parametrize("window", [None, 70])
def test_splash_means_the_same(window):
    mask = {"scale": 0.1, "causal": True, "window": window}
    segments = None if window else jnp.arange(256).reshape(2, 128) // 50
    attend = functools.partial(shipped_attention.splash, segments=segments, interpret=True, **mask)
    assert_same_as_reference(
        attend, *operands(2, 128, 4, 2, 192, 128, "bfloat16"), segments, **mask
    )

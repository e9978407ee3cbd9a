"""Offsets past 2^31 elements. The arrays are mapped, so only the part in use takes memory."""

import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj
from tests.ops.harness import normal, weight


def zeros_ending_in(last, count):
    memory = mmap.mmap(-1, count * last.nbytes, flags=mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, last.dtype).reshape(count, *last.shape)
    array[-1] = last
    return jax.device_put(array, jax.devices("cpu")[0], may_alias=True)


def test_the_last_of_many_experts(quick):
    x, w = normal(0, 2, 1024), weight(1, 1024, 256, kind="int8")
    count = 2**31 // math.prod(w.shape) + 2
    stacked = jax.tree.map(lambda leaf: zeros_ending_in(np.asarray(leaf), count), w)
    y = quick(mj.grouped_matmul, x, stacked, np.eye(1, count, count - 1, dtype=int)[0] * 2)
    np.testing.assert_allclose(y, mj.matmul(x, w, implementation="reference"), atol=1e-5)


def test_the_last_of_many_pages(quick):
    count = 2**31 // (64 * 512) + 2
    latent, rope = (zeros_ending_in(np.full((64, n), 3, jnp.bfloat16), count) for n in (512, 64))
    q = np.zeros((1, 2, 512), np.float32)
    out = quick(mj.mla_attention, q, q[..., :64], latent, rope, [[count - 1]], [64], scale=1.0)
    np.testing.assert_array_equal(out, q + 3)


def test_the_last_of_many_int8_pages(quick):
    count = 2**31 // (64 * 512) + 2
    page = mj.QArray.from_codes(
        np.full((64, 512), 6, np.int8), np.full((64, 1), 0.5), "int8", axis=1
    )
    latent = jax.tree.map(lambda leaf: zeros_ending_in(np.asarray(leaf), count), page)
    rope, q = (
        zeros_ending_in(np.ones((64, 2), np.float32), count),
        np.zeros((1, 2, 512), np.float32),
    )
    out = quick(mj.mla_attention, q, q[..., :2], latent, rope, [[count - 1]], [64], scale=1.0)
    np.testing.assert_array_equal(out, q + 3)

"""Runs one compiled program on every instruction set. `make asan` runs these tests too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj
from moe_jax.native import library

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
WILD = [INT32_MIN, -1, INT32_MAX, 2**30, 1000]


def on_each_instruction_set(fn, *args):
    """Yields fn(*args) on every instruction set that this processor has."""
    assert library.unavailable() is None
    try:
        for name in library.instruction_sets():
            assert library.use_instruction_set(name) == name
            yield jax.block_until_ready(fn(*args))
    finally:
        library.use_instruction_set(library.requested_instruction_set())


def native(op, **options):
    return jax.jit(functools.partial(op, implementation="native", **options))


def reference(op, **options):
    return jax.jit(functools.partial(op, implementation="reference", **options))


def assert_close(actual, expected, tolerance):
    """Within `tolerance` of the largest finite value, with NaN and Inf in the same places."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        largest = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * largest)


def assert_matches_reference(op, *args, tolerance, **options):
    expected = reference(op, **options)(*args)
    for actual in on_each_instruction_set(native(op, **options), *args):
        assert_close(actual, expected, tolerance)


def normal(rng, shape, dtype=jnp.float32):
    return rng.normal(size=shape).astype(dtype)


def weights(rng, shape, kind, group_size=None, packed=True):
    """Float weights of dtype `kind`, or codes over the whole range with scales of either sign."""
    if kind not in ("int8", "int4", "fp8"):
        return normal(rng, shape, jnp.dtype(kind))
    limit = 8 if kind == "int4" else 128
    *leading, inputs, outputs = shape
    scales = normal(rng, (*leading, -(-inputs // (group_size or inputs)), outputs)) / limit
    codes = rng.integers(-limit, limit, shape, np.int8)
    if kind == "fp8":
        codes = np.where(codes & 127 == 127, 0, codes).view(jnp.float8_e4m3fn)  # Without NaN.
    return quantized(codes, scales, kind, group_size, packed)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def quantized(codes, scales, kind, group_size, packed):
    w = mj.QArray.from_codes(codes, scales, kind, axis=-2, group_size=group_size)
    return mj.pack(w) if packed else w

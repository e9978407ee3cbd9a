"""Runs an op in a named implementation, and compares it with the reference."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.ops.core import choice
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.accelerator_product import has_groups
from tests.ops import refusals

DATA = Path(__file__).parent.parent / "data"
FLOATS = ["float32", "bfloat16", "float16"]

# Relative to the largest expected value: a few roundings of the result's type.
TOLERANCE = {"float32": 1e-5, "bfloat16": 2.0**-6, "float16": 2.0**-9}
# Where a computed value is quantized, its last bit can move a code by one step in 127.
REQUANTIZED = 1 / 127
# An accelerator may round both operands to bfloat16 if they have scales in groups.
ROUNDED_GROUPS = 2.0**-8
# It then does not quantize the activations, as the reference does. `moe-jax check` allows this too.
UNQUANTIZED = 3e-2
_PRODUCTS = (mj.matmul, mj.grouped_matmul, mj.moe_ffn, mj.post_projection)

HAS_ACCELERATOR = jax.default_backend() != "cpu" or "MOE_JAX_TEST_AS" in os.environ

# The back ends are not asked, or one that called itself unavailable would skip its own tests.
PALLAS_IS_TOO_OLD = jax.__version_info__ < (0, 11, 2)
needs_pallas = pytest.mark.skipif(PALLAS_IS_TOO_OLD, reason="jax is too old for Pallas")


@dataclasses.dataclass(frozen=True)
class Runner:
    implementation: str
    interpreter: str | None = None

    def __call__(self, op, *args, **kwargs):
        with self.context():
            if self.implementation == "pallas":
                self.check_refusal(op, *args, **kwargs)
            return jax.block_until_ready(op(*args, implementation=self.implementation, **kwargs))

    def check(self, op, *args, tolerance=None, **kwargs):
        """Asserts that the op gives what the reference does, and returns it."""
        actual = self(op, *args, **kwargs)
        if self.is_on_accelerator and op in _PRODUCTS and any(map(has_groups, args)):
            tolerance = UNQUANTIZED
        assert_close(actual, op(*args, implementation="reference", **kwargs), tolerance)
        return actual

    @property
    def is_on_accelerator(self):
        return self.implementation != "native" and not self.interpreter and HAS_ACCELERATOR

    @property
    def group_tolerance(self):
        return ROUNDED_GROUPS if self.interpreter == "hopper" or self.is_on_accelerator else None

    def pack(self, w):
        kinds = {"tpu": "TPU v6 lite", "hopper": "NVIDIA H100"}
        kind = "cpu" if self.implementation == "native" else kinds.get(self.interpreter)
        return mj.pack(w, device_kind=kind, implementation=self.implementation if kind else None)

    @contextlib.contextmanager
    def context(self):
        with contextlib.ExitStack() as stack:
            if self.implementation == "native" or self.interpreter:
                stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            if self.interpreter:
                stack.enter_context(choice.interpreting(self.interpreter))
            yield

    def check_refusal(self, op, *args, **kwargs):
        """By tracing alone. A refusal skips the test if it is listed, and otherwise fails it."""
        backend = self.interpreter or Target.expected_for(()).backend
        if backend is None or PALLAS_IS_TOO_OLD:
            pytest.skip("this device or this jax has no Pallas kernels")
        refusal = None
        try:
            mj.explain(lambda: op(*args, implementation="pallas", **kwargs))
        except ValueError as error:
            if not (match := re.match(r"(\w+) cannot use implementation.*?: (.*)", str(error))):
                raise
            refusal = match.groups()
        refusals.check(backend, refusal, refusals.current_case())


def assert_close(actual, expected, tolerance=None):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if want.dtype.name not in TOLERANCE:
            chex.assert_trees_all_equal(np.asarray(got), np.asarray(want))
            continue
        relative = max(TOLERANCE[want.dtype.name], tolerance or 0)
        got, want = as_float32(got), as_float32(want)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        chex.assert_trees_all_close(got, want, rtol=0, atol=relative * largest)


def as_float32(x):
    return np.asarray(x).astype(np.float32)


def normal(seed, *shape, dtype="float32", scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(jnp.dtype(dtype))


def weight(seed, *shape, kind="float32", group_size=None):
    """Float weights, or a QArray whose codes cover their whole range, -128 and -8 included."""
    scale = shape[-2] ** -0.5
    if kind in FLOATS:
        return normal(seed, *shape, dtype=kind, scale=scale)
    rng = np.random.default_rng(seed)
    limit = {"int8": 128, "int4": 8, "fp8": 128}[kind]
    codes = rng.integers(-limit, limit, shape).astype(np.int8)
    if kind == "fp8":
        codes = codes.astype(np.float32).astype(jnp.float8_e4m3fn)
    groups = -(-shape[-2] // (group_size or shape[-2]))
    scales = rng.uniform(0.5, 2, (*shape[:-2], groups, shape[-1])) * scale / limit
    scales *= rng.choice([-1, 1], scales.shape)
    return mj.QArray.from_codes(codes, scales, kind, axis=-2, group_size=group_size)


def random_routing(seed, tokens, top_k, num_experts):
    """Ids that may repeat within a token, and may be out of range on either side."""
    rng = np.random.default_rng(seed)
    experts = rng.integers(-1, num_experts + 1, (tokens, top_k), dtype=np.int32)
    return mj.Routing(experts, rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32))


def paged(seed, kv_lens, page_size, *row_shapes, dtype="float32"):
    """Caches and a block table: pages shuffled, NaN in unused slots, wild unused entries."""
    rng = np.random.default_rng(seed)
    needed = [-(-length // page_size) for length in kv_lens]
    pages = list(rng.permutation(sum(needed) + 1))
    table = rng.choice([-1, -(2**31), 2**31 - 1, 10**6], (len(kv_lens), max(needed) + 1))
    is_used = np.zeros((len(pages), page_size), bool)
    for sequence, length in enumerate(kv_lens):
        table[sequence, : needed[sequence]] = [pages.pop() for _ in range(needed[sequence])]
        tokens = np.arange(length)
        is_used[table[sequence, tokens // page_size], tokens % page_size] = True
    caches = [rng.standard_normal((*is_used.shape, *shape)) for shape in row_shapes]
    for cache in caches:
        cache[~is_used] = np.nan
    caches = [cache.astype(jnp.dtype(dtype)) for cache in caches]
    return *caches, table.astype(np.int32), np.array(kv_lens, np.int32)


def as_int8(cache):
    """A float cache in int8, -128 included. Rows with NaN get wild codes and scale NaN or Inf."""
    cache, rng = as_float32(cache), np.random.default_rng(0)
    scales = np.abs(cache).max(-1, keepdims=True) / 128
    wild = rng.integers(-128, 128, cache.shape)
    codes = np.where(np.isnan(scales), wild, np.rint(cache / scales).clip(max=127))
    scales = np.where(np.isnan(scales), rng.choice([np.nan, np.inf], scales.shape), scales)
    return mj.QArray.from_codes(codes.astype(np.int8), np.float32(scales), "int8", axis=-1)

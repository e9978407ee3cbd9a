"""Runs the Hopper kernels with given tiles: on a GPU if there is one, or else interpreted."""

import contextlib

import jax
import pytest

import moe_jax as mj
from moe_jax.ops import backends
from tests.ops.harness import Runner, assert_close, needs_pallas

MARKS = [pytest.mark.pallas, pytest.mark.timeout(300), needs_pallas]
run = Runner("pallas", None if jax.default_backend() == "gpu" else "hopper")


def kernel_mode():
    """For a kernel that is called without its op."""
    if jax.default_backend() == "gpu":
        return contextlib.nullcontext()
    return backends.load_interpreter("hopper").interpret_mode()


def check(op, *args, tiles, **options):
    with run.context(), mj.tuning.override(mj.tuning.Entry("*", "*", "*", "pallas", tiles)):
        actual = jax.block_until_ready(op(*args, implementation="pallas", **options))
    assert_close(actual, op(*args, implementation="reference", **options))
    return actual

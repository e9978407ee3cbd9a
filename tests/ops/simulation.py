"""Runs on a CPU the XLA programs that an accelerator would get, with its roundings."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.ops.core.target import Target

GPU, TPU = "NVIDIA B200", "TPU v4"  # Neither has kernels.


@contextlib.contextmanager
def lowering_for(device_kind):
    """Functions that are first compiled in this context take that device's XLA versions."""
    of_lowering, einsum = Target.of_lowering, jnp.einsum
    platform = Target.of_kind(device_kind).platform

    def simulated(*args):
        return dataclasses.replace(of_lowering(*args), platform=platform, device_kind=device_kind)

    def in_float32(spec, *operands, precision=None, **options):
        """A CPU lacks some 16-bit products, and may skip a rounding that it is not made to do."""
        if options.get("preferred_element_type") == jnp.float32:
            operands = [_widened(x, precision == "BF16_BF16_F32") for x in operands]
            precision = None
        return einsum(spec, *operands, precision=precision, **options)

    with (
        mock.patch.object(Target, "of_lowering", simulated),
        mock.patch.object(jnp, "einsum", in_float32),
    ):
        yield


def _widened(x, is_rounded):
    wide = x.astype(jnp.float32)
    return lax.reduce_precision(wide, 8, 7) if is_rounded or x.dtype == jnp.bfloat16 else wide


def as_on(device_kind, function, *args):
    with lowering_for(device_kind):
        return jax.jit(lambda *args: function(*args))(*args)

"""Work whose speed is the processor's limit, on XLA's threads and the current instruction set."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float, Int, UInt32

from moe_jax.native.calls import call


class ReadPattern(NamedTuple):
    """How a thread walks through memory. Processors differ in which way is the fastest."""

    streams: int  # read side by side; a power of two
    prefetch_bytes: int = 0  # how far ahead
    prefetch_level: int = 1  # into which cache: 1 or 2


def read(memory: UInt32[Array, " words"], pattern: ReadPattern) -> UInt32[Array, ""]:
    """Sums the first word of every 64 bytes. `memory` is a whole number of MiB."""
    return call("probe_read", ShapeDtypeStruct((), jnp.uint32), memory, **pattern._asdict())


def multiply(steps: int, *, int8: bool) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """Runs `steps` of a loop of exact int8 or float multiply-adds for each thread.

    Floats are bfloat16 if the processor has instructions for that, and otherwise float32.

    Returns the count of multiplications plus additions, and that of the threads.
    """
    results = ShapeDtypeStruct((), jnp.float32), ShapeDtypeStruct((), jnp.int32)
    return call("probe_arithmetic", results, steps=steps, int8=int8)

"""Probes of the most that the device can do: reading memory, and float and int8 arithmetic."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.measure.timing import Run, Summary, Timer
from moe_jax.measure.values import place
from moe_jax.native import library, probes
from moe_jax.native.probes import ReadPattern

_CPU_READ_BYTES, _ACCELERATOR_READ_BYTES = 2**29, 2**31
_CPU_MATRIX, _ACCELERATOR_MATRIX = 2048, 8192
_SPIN_STEPS = 2**22  # some tens of milliseconds
_READ_PATTERNS = (
    ReadPattern(1, 4096, 2),
    ReadPattern(4),
    ReadPattern(4, 1024, 1),
    ReadPattern(4, 2048, 2),
    ReadPattern(8),
    ReadPattern(8, 512, 1),
    ReadPattern(8, 1024, 2),
)
_PATTERN_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Probe:
    run: Run
    work: float  # in bytes, or in multiplications plus additions

    def rate(self, seconds: Summary) -> Summary:
        return Summary(*(self.work / s for s in (seconds.median, seconds.high, seconds.low)))


def is_native() -> bool:
    return jax.default_backend() == "cpu" and not library.unavailable()


def make_probes(timer: Timer) -> dict[str, Probe]:
    """The probes of "read", "float" and "int8", compiled and warm."""
    if is_native():
        made = {"read": _native_read(timer), "float": _spin(int8=False), "int8": _spin(int8=True)}
    else:
        floats = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        made = {
            "read": _reduction(),
            "float": _matmul(floats, jnp.float32),
            "int8": _matmul(jnp.int8, jnp.int32),
        }
    jax.block_until_ready([probe.run() for probe in made.values()])
    return made


def _memory() -> jax.Array:
    size = _CPU_READ_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_READ_BYTES
    return place(np.uint32(1), jax.ShapeDtypeStruct((size // 4,), np.uint32))


def _native_read(timer: Timer) -> Probe:
    memory, read = _memory(), jax.jit(probes.read, static_argnums=1)
    runs = {p: functools.partial(read.lower(memory, p).compile(), memory) for p in _READ_PATTERNS}
    seconds = timer.in_turns(runs, _PATTERN_ROUNDS)
    return Probe(runs[min(runs, key=lambda pattern: seconds[pattern].low)], memory.nbytes)


def _spin(*, int8: bool) -> Probe:
    run = jax.jit(lambda: probes.multiply(_SPIN_STEPS, int8=int8)[0])
    return Probe(run, float(run()))


def _reduction() -> Probe:
    memory = _memory()
    return Probe(functools.partial(jax.jit(jnp.max), memory), memory.nbytes)


def _matmul(dtype: Any, sums: Any) -> Probe:
    size = _CPU_MATRIX if jax.default_backend() == "cpu" else _ACCELERATOR_MATRIX
    # Random values, because an accelerator clocks higher on constant ones.
    x = (32 * jax.random.normal(jax.random.key(0), (size, size))).astype(dtype)
    product = jax.jit(lambda a, b: jnp.einsum("mi,oi->mo", a, b, preferred_element_type=sums))
    return Probe(functools.partial(product, x, x), 2 * size**3)

"""Physical layouts of quantized arrays: one module each, found by name."""

import dataclasses
import importlib
from typing import Literal, Protocol, cast

import jax.numpy as jnp
from jaxtyping import Array

Kind = Literal["int8", "int4", "fp8"]


@dataclasses.dataclass(frozen=True)
class Format:
    """What the codes mean, whatever their layout. `axis` is negative."""

    kind: Kind
    axis: int
    group_size: int | None


class Layout(Protocol):
    """A module that maps logical codes and scales to stored leaves and back.

    Logical codes are int8 (for int4 too) or float8_e4m3fn, and scales are float32. A layout may
    pad, tile and transpose the last two axes, and leaves the axes before them alone.
    """

    def encode(self, codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
        """Returns the stored codes and the stored scales."""

    def decode(self, codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
        """Inverts `encode`. Padding at the end of an axis may stay; the caller crops it."""

    def padded_shape(self, stored_shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
        """The logical shape, padding included, of stored codes with this shape."""


def named(name: str) -> Layout:
    return cast(Layout, importlib.import_module(f"{__name__}.{name}"))


def round_up(x: Array, *multiples: int) -> Array:
    """Pads the last axes with zeros, each to its multiple."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    return jnp.pad(x, [(0, -size % m) for size, m in zip(x.shape, multiples, strict=True)])

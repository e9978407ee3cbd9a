"""Physical layouts of quantized arrays: one module each, found by name."""

import dataclasses
import importlib
from typing import Literal, Protocol, cast

import jax.numpy as jnp
from jaxtyping import Array

Kind = Literal["int8", "int4", "fp8"]
ScaleDType = Literal["float32", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class Format:
    """What the codes mean, whatever their layout.

    Attributes:
        axis: a negative number.
        scale_dtype: the scales' precision. Only weights may have them in bfloat16.
    """

    kind: Kind
    axis: int
    group_size: int | None
    scale_dtype: ScaleDType = "float32"


class Layout(Protocol):
    """A module that maps logical codes and scales to stored leaves and back.

    Logical codes are int8 (for int4 too) or float8_e4m3fn, and scales have the format's dtype.
    A layout may widen the scales. It may pad, tile and transpose the last two axes, and leaves the
    axes before them alone.
    """

    def encode(self, codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
        """Returns the stored codes and the stored scales."""

    def decode(self, codes: Array, scales: Array, format: Format) -> tuple[Array, Array]:
        """Inverts `encode`. Padding at the end of an axis may stay; the caller crops it."""

    def columns(
        self, codes: Array, scales: Array, format: Format, indices: Array
    ) -> tuple[Array, Array]:
        """Logical codes and scales of some columns of a matrix `[in, out]`, each column as a row.

        The indices are in range, and padding may stay. The matrix must not be copied.
        """

    def padded_shape(self, stored_shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
        """The logical shape, padding included, of stored codes with this shape."""


def named(name: str) -> Layout:
    return cast(Layout, importlib.import_module(f"{__name__}.{name}"))


def round_up(x: Array, *multiples: int) -> Array:
    """Pads the last axes with zeros, each to its multiple."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    return jnp.pad(x, [(0, -size % m) for size, m in zip(x.shape, multiples, strict=True)])

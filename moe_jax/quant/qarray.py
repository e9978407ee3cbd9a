"""The quantized array."""

import dataclasses
import functools
import itertools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from moe_jax.quant import layouts
from moe_jax.quant.layouts import Format, Kind, ScaleDType

CODE_DTYPES = {"int8": jnp.int8, "int4": jnp.int8, "fp8": jnp.float8_e4m3fn}


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["stored_codes", "stored_scales"],
    meta_fields=["kind", "axis", "group_size", "layout", "padding", "scale_dtype"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class QArray:
    """Low-precision codes with a scale for each group along one axis.

    Make one with `quantize` or `from_codes`, and read it with `codes`, `scales` or `dequantize`.
    The stored leaves belong to the layout. Their leading axes are the array's own, so they can be
    indexed, stacked, mapped and sharded.
    """

    stored_codes: Array
    stored_scales: Array
    kind: Kind
    axis: int
    group_size: int | None = None
    layout: str = "plain"
    padding: tuple[int, ...] = ()  # What the layout added to each of the trailing axes.
    scale_dtype: ScaleDType = "float32"  # `load` rounds scales to bfloat16, to store them so.

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        kind: Kind,
        *,
        axis: int,
        group_size: int | None = None,
    ) -> "QArray":
        """Wraps codes quantized elsewhere, so that value = code * scale.

        Args:
            codes: integers in -128..127 (int8) or -8..7 (int4), or float8_e4m3fn (fp8).
            scales: shaped like `codes`, with `axis` cut to its number of groups.
            kind: "int8", "int4" or "fp8".
            axis: the axis along which codes share a scale.
            group_size: how many share one; None for the whole axis. The last group may be short.
        """
        codes = codes if isinstance(codes, jax.Array) else np.asarray(codes)
        scales = jnp.asarray(scales, jnp.float32)
        format = checked_format(kind, axis, group_size, codes.ndim)
        _check_codes(codes, kind)
        if scales.shape != (expected := _scales_shape(codes.shape, format)):
            raise ValueError(
                f"scales must have shape {expected} for codes of shape {codes.shape} with "
                f"axis={axis} and group_size={group_size}, got {scales.shape}"
            )
        return encode(jnp.asarray(codes, CODE_DTYPES[kind]), scales, format)

    @property
    def format(self) -> Format:
        return Format(self.kind, self.axis, self.group_size, self.scale_dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        padded = layouts.named(self.layout).padded_shape(self.stored_codes.shape, self.format)
        padding = (0,) * (len(padded) - len(self.padding)) + self.padding
        return tuple(size - extra for size, extra in zip(padded, padding, strict=True))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return total_bytes(self)

    @property
    def codes(self) -> Array:
        """The codes in logical order: int8 for int8 and int4, float8_e4m3fn for fp8."""
        return _crop(self._decoded()[0], self.shape)

    @property
    def scales(self) -> Array:
        """The float32 scales, shaped like `codes` with `axis` cut to its number of groups."""
        scales = _crop(self._decoded()[1], _scales_shape(self.shape, self.format))
        return scales.astype(jnp.float32)

    def _decoded(self) -> tuple[Array, Array]:
        return layouts.named(self.layout).decode(self.stored_codes, self.stored_scales, self.format)


Weight = Array | QArray


def encode(codes: Array, scales: Array, format: Format, layout: str = "plain") -> QArray:
    """Builds a QArray from logical codes and scales that are known to be valid.

    The scales must be exact in the format's dtype.
    """
    stored = layouts.named(layout).encode(codes, scales.astype(format.scale_dtype), format)
    padded = layouts.named(layout).padded_shape(stored[0].shape, format)
    extras = (after - before for after, before in zip(padded, codes.shape, strict=True))
    padding = tuple(itertools.dropwhile(lambda extra: extra == 0, extras))
    return QArray(*stored, layout=layout, padding=padding, **dataclasses.asdict(format))


def to_layout(q: QArray, layout: str) -> QArray:
    """The same values in another layout; `q` itself if it is there already."""
    return q if q.layout == layout else _reencode(q, layout)


@functools.partial(jax.jit, static_argnums=1)
def _reencode(q: QArray, layout: str) -> QArray:
    return encode(q.codes, q.scales, q.format, layout)


def total_bytes(tree: Any) -> int:
    """On all devices. The leaves may be shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_integer(w: Any) -> bool:
    """Whether products with this weight quantize their activations and accumulate in int32."""
    return isinstance(w, QArray) and w.kind != "fp8"


def effective_group(group_size: int | None, length: int) -> int | None:
    """A group that covers the whole axis is no group."""
    return group_size if group_size and group_size < length else None


def checked_format(kind: Kind, axis: int, group_size: int | None, ndim: int) -> Format:
    if kind not in tuple(CODE_DTYPES):
        raise ValueError(f"kind must be one of {tuple(CODE_DTYPES)}, got {kind!r}")
    if not isinstance(axis, numbers.Integral) or not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis!r} is out of range for an array of rank {ndim}")
    if group_size is not None and (not isinstance(group_size, numbers.Integral) or group_size < 1):
        raise ValueError(f"group_size must be a positive integer or None, got {group_size!r}")
    return Format(kind, int(axis) % ndim - ndim, group_size and int(group_size))


def _check_codes(codes: Array | np.ndarray, kind: Kind) -> None:
    if kind == "fp8":
        if codes.dtype != jnp.float8_e4m3fn:
            raise ValueError(f"fp8 codes must be float8_e4m3fn, got {codes.dtype}")
        return
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise ValueError(f"{kind} codes must be integers, got {codes.dtype}")
    if isinstance(codes, jax.core.Tracer) or codes.size == 0 or codes.dtype.name == kind:
        return
    limit = 128 if kind == "int8" else 8
    with jax.ensure_compile_time_eval():
        low, high = int(codes.min()), int(codes.max())
    if low < -limit or high >= limit:
        raise ValueError(f"{kind} codes must lie in {-limit}..{limit - 1}, got {low}..{high}")


def _scales_shape(shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[format.axis] = -(-shape[format.axis] // format.group_size) if format.group_size else 1
    return tuple(sizes)


def _crop(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else lax.slice(x, (0,) * x.ndim, shape)

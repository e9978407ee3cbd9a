"""Argument checks. Each error names the argument and what it held."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.quant import Adapted, QArray, effective_group

_FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))
_INT32 = np.iinfo(np.int32)
_MAY_BE_EMPTY = frozenset("TMKBW")


def array(name: str, x: Any) -> Array:
    if isinstance(x, jax.Array):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array, got {type(x).__name__}") from error


def floats(name: str, x: Any) -> Array:
    x = array(name, x)
    float_dtype(name, x.dtype)
    return x


def float_dtype(name: str, dtype: Any) -> np.dtype:
    if jnp.dtype(dtype) not in _FLOATS:
        raise ValueError(f"{name} must be float32, bfloat16 or float16, got {jnp.dtype(dtype)}")
    return jnp.dtype(dtype)


def integers(name: str, x: Any) -> Array:
    """As int32. Wider values saturate, since wrapping could turn them into valid ids."""
    x = x if isinstance(x, np.ndarray) else array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers, got {x.dtype}")
    if (limits := jnp.iinfo(x.dtype)).max > _INT32.max:
        x = x.clip(max(limits.min, _INT32.min), _INT32.max)
    return array(name, x if x.dtype == jnp.int32 else x.astype(jnp.int32))


def weight(name: str, w: Any) -> Any:
    if isinstance(w, Adapted):  # Only the layers make these.
        return w
    if not isinstance(w, QArray):
        return floats(name, w)
    if w.axis != -2:
        raise ValueError(f"{name} must be quantized along its input axis, -2, got axis {w.axis}")
    return w


def rows(name: str, x: Any) -> Array | QArray:
    if not isinstance(x, QArray):
        return floats(name, x)
    if x.axis != -1:
        raise ValueError(f"{name} must be quantized along its last axis, got axis {x.axis}")
    return x


def int8_cache(name: str, cache: QArray) -> QArray:
    is_grouped = effective_group(cache.group_size, cache.shape[cache.axis])
    if cache.kind != "int8" or cache.axis != -1 or is_grouped or cache.ndim < 3:
        raise ValueError(
            f"a quantized {name} must be int8 [P, S, ..., width] with one scale along its last "
            f"axis, got {cache.kind}{list(cache.shape)} with axis={cache.axis} and "
            f"group_size={cache.group_size}"
        )
    return cache


def positive(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) > 0:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a positive integer known at trace time, got {value!r}")


def optional_positive(name: str, value: Any) -> int | None:
    return None if value is None else positive(name, value)


def finite(name: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a finite number known at trace time, got {value!r}")


def one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, got {value!r}")


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise ValueError(f"{name} must be {article} {kind.__name__}, got {type(value).__name__}")


def same_dtype(**arrays: Array) -> None:
    if len({x.dtype for x in arrays.values()}) > 1:
        found = " and ".join(str(x.dtype) for x in arrays.values())
        raise ValueError(f"{' and '.join(arrays)} must have the same dtype, got {found}")


def indexable(name: str, count: int) -> None:
    if count > _INT32.max:
        raise ValueError(f"{name} must fit in int32, got {count}")


def shapes(**arguments: tuple[Any, str]) -> dict[str, int]:
    """Matches arrays against axis names, as in `x=(x, "T H")`, and returns each name's size.

    An argument that is None is skipped. Only axes that count tokens or sequences may be empty.
    """
    seen: dict[str, tuple[int, str]] = {}
    for name, (x, pattern) in arguments.items():
        if x is None:
            continue
        axes, shape, condition = pattern.split(), x.shape, None
        if len(shape) != len(axes):
            condition = ""
        for axis, size in zip(axes, shape, strict=False):
            expected, source = seen.setdefault(axis, (size, name))
            if condition is None and size != expected:
                condition = f" with {axis}={expected} as in {source}"
            elif condition is None and size == 0 and axis not in _MAY_BE_EMPTY:
                condition = f" with {axis} above 0"
        if condition is not None:
            raise ValueError(f"{name} must have shape [{', '.join(axes)}]{condition}, got {shape}")
    return {axis: size for axis, (size, _) in seen.items()}

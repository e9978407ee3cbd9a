"""Keeps float16's narrow range, which ends at 65,504, from changing a result."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array


def activation_dtype(dtype: DTypeLike) -> np.dtype:
    """What values are held in between the products of a computation in `dtype`."""
    return jnp.dtype(jnp.float32 if jnp.dtype(dtype) == jnp.float16 else dtype)


def overflow_to_nan(x: Array) -> Array:
    """An infinite query or key can make a logit -inf, which would only drop the key."""
    return jnp.where(jnp.isinf(x), jnp.nan, x) if x.dtype == jnp.float16 else x

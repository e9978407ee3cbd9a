"""What layers do to each token between their products."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def rms_norm(
    x: Float[Array, "T H"], scale: Float[Array, " H"], *, eps: float, out_dtype: DTypeLike
) -> Float[Array, "T H"]:
    x = x.astype(jnp.float32)
    x *= lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    return (x * scale.astype(jnp.float32)).astype(out_dtype)


def rotate(
    x: Float[Array, "T N D"], turns: Float[Array, "T 2 pairs"], *, interleaved: bool
) -> Float[Array, "T N D"]:
    pairs = turns.shape[-1]
    turned, rest = jnp.split(x, [2 * pairs], axis=-1)
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    features = turned.astype(jnp.float32).reshape(*x.shape[:-1], *shape)
    cos, sin = turns[:, None, 0], turns[:, None, 1]
    cosines, sines = jnp.stack([cos, cos], axis), jnp.stack([-sin, sin], axis)
    features = features * cosines + jnp.flip(features, axis) * sines
    return jnp.concatenate([features.reshape(turned.shape).astype(x.dtype), rest], axis=-1)

"""Finds where each row's largest values end, without sorting. NaN reaches no floor."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

_SIGN = np.uint32(1 << 31)


def top_k_floors(values: Float[Array, "B N"], ks: Int[Array, " B"]) -> Float[Array, " B"]:
    """A floor that only the k largest values reach, or NaN, which no value is below, for k = 0.

    It is found a bit at a time, from the highest, among integers that are ordered like floats.
    """

    def try_bit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bit, floors, is_open = state
        counts = jnp.sum(values >= _as_float(floors | bit)[:, None], axis=-1, dtype=jnp.int32)
        floors = jnp.where(is_open & (counts >= ks), floors | bit, floors)
        return bit >> 1, floors, is_open & (counts != ks) & (bit > 1)

    start = (jnp.asarray(_SIGN), jnp.zeros(len(ks), jnp.uint32), (ks > 0) & (ks < values.shape[-1]))
    return _as_float(lax.while_loop(lambda state: jnp.any(state[2]), try_bit, start)[1])


def weight_floors(
    values: Float[Array, "B N"], weights: Array, least: Float[Array, " B"]
) -> Float[Array, "B 1"]:
    """The highest floor that values of the `least` total weight reach, found four bits a pass."""
    floors = jnp.zeros((len(values), 1), jnp.uint32)
    for shift in range(28, -1, -4):
        tried = floors | np.arange(1, 16, dtype=np.uint32) << shift
        is_above = values[:, None] >= _as_float(tried)[..., None]
        totals = jnp.where(is_above, weights[:, None], 0).sum(-1)
        is_reached = (totals > 0) & (totals >= least[:, None])
        floors = jnp.where(is_reached, tried, floors).max(-1, keepdims=True)
    return _as_float(floors)


def _as_float(ordered: UInt32[Array, "..."]) -> Float[Array, "..."]:
    bits = jnp.where(ordered >= _SIGN, ordered ^ _SIGN, ~ordered)
    return lax.bitcast_convert_type(bits, jnp.float32)

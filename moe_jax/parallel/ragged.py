"""Sends each device its own number of rows. Call it under `shard_map`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from moe_jax.parallel.meshes import Axes


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4, 5))
def all_to_all(
    rows: Shaped[Array, "sent H"],
    counts: Int[Array, "D D"],
    axes: Axes,
    most: int,
    sent: int,
    received: int,
) -> Shaped[Array, "received H"]:
    """Turns rows sorted by destination into rows sorted by source, followed by zeros.

    Device s sends `counts[s, d]` rows to device d, and never more than `most`. Every device holds
    the same `counts`, so no sizes or offsets travel. `counts.T` sends the rows back.
    """

    @jax.custom_batching.sequential_vmap  # JAX cannot map the ragged collective's rows alone.
    def trade(rows: Array, counts: Array) -> Array:
        starts = jnp.cumsum(counts, axis=1) - counts  # In the source's rows.
        landings = jnp.cumsum(counts, axis=0) - counts  # In the destination's.
        return lax.platform_dependent(
            rows,
            counts,
            starts,
            landings,
            cpu=functools.partial(_padded, axes=axes, most=most, received=received),
            default=functools.partial(_ragged, axes=axes, received=received),
        )

    return trade(rows, counts)


def _ragged(
    rows: Array, counts: Array, starts: Array, landings: Array, *, axes: Axes, received: int
) -> Array:
    me = lax.axis_index(axes)
    out = jnp.zeros_like(rows, shape=(received, rows.shape[1]))
    return lax.ragged_all_to_all(
        rows, out, starts[me], counts[me], landings[me], counts[:, me], axis_name=axes
    )


def _padded(
    rows: Array,
    counts: Array,
    starts: Array,
    landings: Array,
    *,
    axes: Axes,
    most: int,
    received: int,
) -> Array:
    """The CPU has no ragged collective, so every pair of devices trades `most` rows."""
    me, offsets = lax.axis_index(axes), jnp.arange(most)
    blocks = rows.at[starts[me, :, None] + offsets].get(mode="clip")
    blocks = lax.all_to_all(blocks, axes, 0, 0)
    places = jnp.where(offsets < counts[:, me, None], landings[:, me, None] + offsets, received)
    return jnp.zeros_like(rows, shape=(received, rows.shape[1])).at[places].set(blocks, mode="drop")


def _forward(rows: Array, counts: Array, *static: Any) -> tuple[Array, Array]:
    return all_to_all(rows, counts, *static), counts


def _backward(
    axes: Axes, most: int, sent: int, received: int, counts: Array, cotangent: Array
) -> tuple[Array, None]:
    return all_to_all(cotangent, counts.T, axes, most, received, sent), None


all_to_all.defvjp(_forward, _backward)

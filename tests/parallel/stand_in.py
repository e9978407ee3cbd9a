"""The ragged collective does not run on a CPU, so this follows its documentation."""

import jax.numpy as jnp
from jax import lax


def ragged_all_to_all(rows, out, starts, sizes, landings, arrivals, *, axis_name):
    everyones = lax.all_gather((rows, starts, sizes, landings), axis_name)
    me, index = lax.axis_index(axis_name), jnp.arange(len(out))
    for source, (rows, starts, sizes, landings) in enumerate(zip(*everyones, strict=True)):
        offset = index - landings[me]
        lands = (offset >= 0) & (offset < sizes[me]) & (sizes[me] == arrivals[source])
        out = jnp.where(lands[:, None], rows[starts[me] + offset], out)
    return out

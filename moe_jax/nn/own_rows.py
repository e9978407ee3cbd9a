"""Runs a function on each device's own rows of a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from moe_jax.ops.core.jax_private import has_mapped_explicit_axis


def is_split(array: Array) -> bool:
    """Along explicit axes. Automatic ones do not show while a function is traced."""
    return any(jax.typeof(array).sharding.spec)


def on_own_rows(function: Callable[..., Any], weights: PyTree, *batch: PyTree) -> Any:
    """`function(weights, *batch)`, whose results are split as the batch is.

    Every array of the batch and of the results starts with the axes of the batch's first.
    """
    arrays = jax.tree.leaves(batch)
    if (leader := next(filter(is_split, arrays), None)) is None:
        return function(weights, *batch)
    split = jax.typeof(leader).sharding
    split = split.update(spec=jax.P(*split.spec[: arrays[0].ndim]))
    mesh, axes, rows = split.mesh, split.mesh.explicit_axes, jax.P(split.spec[0])

    def on_device(weights: PyTree, batch: PyTree) -> Any:
        return function(varying_like(jax.tree.leaves(batch)[0], weights), *batch)

    @jax.jit  # A shard_map over some of a mesh's axes needs it.
    def mapped(weights: PyTree, batch: PyTree) -> Any:
        specs = (jax.P(), rows)
        operands = jax.reshard((weights, batch), tuple(split.update(spec=spec) for spec in specs))
        return jax.shard_map(on_device, in_specs=specs, out_specs=rows, axis_names={*axes})(
            *operands
        )

    with jax.sharding.use_abstract_mesh(mesh):
        is_tangled = any(split.spec[1:]) or any(map(is_split, jax.tree.leaves(weights)))
        if is_tangled or has_mapped_explicit_axis():
            # No device can go on alone, so XLA partitions the work.
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=split)(weights, *batch)
        return mapped(weights, batch)


def varying_like(rows: Array, weights: PyTree) -> PyTree:
    """Under `shard_map`, has the devices sum these weights' gradients here.

    They would otherwise do so at each use: in every turn of a loop, and after rounding.
    """

    def cast(leaf: Array) -> Array:
        wanted, present = (jax.typeof(a).manual_axis_type.varying for a in (rows, leaf))
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or wanted <= present:
            return leaf
        return lax.pcast(leaf, tuple(sorted(wanted - present, key=str)), to="varying")

    return jax.tree.map(cast, weights)

"""Meshes whose axes may be explicit or automatic."""

import math
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

Axes = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh


def checked_axes(mesh: AnyMesh, axis: str | Axes) -> Axes:
    if not isinstance(mesh, AnyMesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"axis must be among the mesh's axes {mesh.axis_names}, got {axis!r}")
    return axes


def size_of(mesh: AnyMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def split_rows(tree: Any, mesh: AnyMesh, axes: Axes) -> Any:
    """Retypes arrays as split along their first axis, which `shard_map` needs of explicit axes."""
    if not mesh.explicit_axes:
        return tree
    explicit = tuple(name for name in axes if name in mesh.explicit_axes)
    return jax.reshard(tree, jax.NamedSharding(mesh, jax.P(explicit) if explicit else jax.P()))

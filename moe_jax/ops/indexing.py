"""Runs the index arithmetic that precedes an op on arrays of any sharding."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from moe_jax.ops.core import primitive


def on_any_sharding(compute: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `compute`, whose keywords are static. Under explicit axes its results are replicated."""

    @functools.partial(jax.jit, static_argnums=0)
    def run(options: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
        bound = functools.partial(compute, **dict(options))
        mesh = primitive.mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(operands)])
        if not mesh.explicit_axes:
            return bound(*operands)
        whole = jax.NamedSharding(mesh, jax.P())
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(bound, axes=mesh.explicit_axes, out_sharding=whole)
            return automatic(*operands)

    return lambda *operands, **options: run(tuple(options.items()), *operands)

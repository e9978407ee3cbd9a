"""Runs an op on checked operands, adding what every implementation shares.

That is `jit`, gradients, the types of sharded arrays, and empty arrays.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.ops.core import choice, jax_private, primitive, tuning
from moe_jax.ops.core.axes import Cut
from moe_jax.ops.core.call import Call, Implementation, Invocation, Op, check_implementation
from moe_jax.ops.core.gradient import Operands, differentiable
from moe_jax.ops.core.target import NO_HINTS, Hints


def apply(
    op: Op, *operands: Any, implementation: Implementation, hints: Hints = NO_HINTS, **options: Any
) -> Any:
    check_implementation(implementation)
    is_pallas = implementation == "pallas"
    interpreters = choice.interpreters_for(jax.tree.leaves(operands)) if is_pallas else ()
    items, table = tuple(options.items()), tuning.snapshot()
    invocation = Invocation(op, items, implementation, table, interpreters, hints=hints)
    return _apply(invocation, operands)


@functools.partial(jax.jit, static_argnums=0)
def _apply(invocation: Invocation, operands: Operands) -> Any:
    leaves = jax.tree.leaves(operands)
    results = (call := Call.of(invocation, operands)).results
    if any(leaf.size == 0 for leaf in leaves):
        return jax.tree.map(lambda result: jnp.zeros(result.shape, result.dtype), results)

    mesh = primitive.mesh_of([jax.typeof(leaf) for leaf in leaves])
    if not mesh.explicit_axes:
        return _run(invocation, operands)

    # A result with the first operand's rows is split as they are.
    def sharding(result: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        axes = jax.typeof(leaves[0]).sharding.spec
        if result.shape != leaves[0].shape:
            axes = jax.P(axes[0] if len(result) == len(leaves[0]) else None)
        return jax.NamedSharding(mesh, axes)

    shardings = jax.tree.map(sharding, results)
    with jax.sharding.use_abstract_mesh(mesh):
        if invocation.op.axes and not invocation.interpreters and _can_map_all(mesh):
            return jax.reshard(_on_each_device(call, leaves, mesh), shardings)
        run = functools.partial(_run, invocation)
        automatic = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
        return automatic(_vary_alike(operands))


def _run(invocation: Invocation, operands: Operands) -> Any:
    return differentiable(invocation, _vary_alike(operands))


def _can_map_all(mesh: Any) -> bool:
    """Whether a `shard_map` here can take all of a mesh's axes, as explicit ones."""
    return not (mesh.auto_axes or mesh.manual_axes or jax_private.has_mapped_explicit_axis())


def _on_each_device(call: Call, leaves: list[Any], mesh: Any) -> Any:
    cut = Cut.following(call, [jax.typeof(leaf).sharding.spec for leaf in leaves], mesh.shape)
    specs = tuple(cut.specs(cut.axes.operands))
    results = jax.shard_map(
        cut.on_each_device(_run),
        in_specs=specs,
        out_specs=tuple(cut.specs(cut.axes.results)),
    )(*jax.reshard(tuple(leaves), tuple(jax.NamedSharding(mesh, spec) for spec in specs)))
    return jax.tree.unflatten(jax.tree.structure(call.results), results)


def _vary_alike(operands: Operands) -> Operands:
    """Under shard_map, this cast is what sums a replicated operand's gradient over devices."""

    def varying(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(axes - varying(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands)

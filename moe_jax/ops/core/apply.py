"""Runs an op on checked operands, adding what every implementation shares.

That is `jit`, gradients, the types of sharded arrays, and empty arrays.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.ops.core import choice, primitive, tuning
from moe_jax.ops.core.call import Call, Implementation, Invocation, Op, check_implementation, spec
from moe_jax.ops.core.target import Target
from moe_jax.quant import QArray

Operands = tuple[Any, ...]


def apply(op: Op, *operands: Any, implementation: Implementation, **options: Any) -> Any:
    check_implementation(implementation)
    is_pallas = implementation == "pallas"
    interpreters = choice.interpreters_for(jax.tree.leaves(operands)) if is_pallas else ()
    invocation = Invocation(
        op, tuple(options.items()), implementation, tuning.snapshot(), interpreters
    )
    return _apply(invocation, operands)


@functools.partial(jax.jit, static_argnums=0)
def _apply(invocation: Invocation, operands: Operands) -> Any:
    leaves = jax.tree.leaves(operands)
    results = Call.of(invocation, operands).results
    if any(leaf.size == 0 for leaf in leaves):
        return jax.tree.map(lambda result: jnp.zeros(result.shape, result.dtype), results)

    run = functools.partial(_differentiable, invocation)
    mesh = primitive.mesh_of([jax.typeof(leaf) for leaf in leaves])
    if not mesh.explicit_axes:
        return run(_vary_alike(operands))

    # XLA partitions the op. A result with the first operand's rows is split as they are.
    def sharding(result: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        axes = jax.typeof(leaves[0]).sharding.spec
        if result.shape != leaves[0].shape:
            axes = jax.P(axes[0] if len(result) == len(leaves[0]) else None)
        return jax.NamedSharding(mesh, axes)

    shardings = jax.tree.map(sharding, results)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
        return automatic(_vary_alike(operands))


def _vary_alike(operands: Operands) -> Operands:
    """Under shard_map, this cast is what sums a replicated operand's gradient over devices."""

    def varying(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(axes - varying(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands)


def _differentiable(invocation: Invocation, operands: Operands) -> Any:
    results = primitive.bind(invocation, lax.stop_gradient(operands))
    if not any(map(_is_float, operands)):
        return results
    # The op stays outside the custom_vjp, which could not hold an interpreter's side effects.
    frozen = tuple(x if _is_float(x) else lax.stop_gradient(x) for x in operands)
    return _with_gradient(invocation, frozen, results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(invocation: Invocation, operands: Operands, results: Any) -> Any:
    return results


def _forward(invocation: Invocation, operands: Operands, results: Any) -> tuple[Any, Any]:
    return _with_gradient(invocation, operands, results), (operands, results)


def _backward(invocation: Invocation, saved: Any, cotangents: Any) -> tuple[Operands, None]:
    operands, results = saved
    backward = dataclasses.replace(
        invocation,
        op=_backward_of(invocation.op),
        implementation="reference" if invocation.implementation == "reference" else "xla",
        interpreters=(),
    )
    return primitive.bind(backward, (operands, results, _floats(cotangents))), None


_with_gradient.defvjp(_forward, _backward)


@functools.cache
def _backward_of(op: Op) -> Op:
    """The op from (operands, results, cotangents) to a gradient for each float operand."""

    def shapes(operands: Operands, *_: Any, **options: Any) -> Operands:
        return jax.tree.map(spec, _floats(operands))

    def reference(operands: Operands, results: Any, cotangents: Any, **options: Any) -> Operands:
        return _pull_back(functools.partial(op.reference, **options), operands, cotangents)

    def xla(
        operands: Operands, results: Any, cotangents: Any, *, target: Target, **options: Any
    ) -> Operands:
        if op.backward is not None:
            return op.backward(operands, results, cotangents, target=target, **options)
        return _pull_back(functools.partial(op.xla, target=target, **options), operands, cotangents)

    return Op(f"{op.name}_backward", shapes, reference, xla)


def _pull_back(forward: Callable[..., Any], operands: Operands, cotangents: Any) -> Operands:
    def of_floats(floats: Operands) -> Any:
        merged = (x if f is None else f for x, f in zip(operands, floats, strict=True))
        return _floats(forward(*merged))

    return jax.vjp(of_floats, _floats(operands))[1](cotangents)[0]


def _floats(tree: Any) -> Any:
    """Replaces with None whatever has no gradient: integers and QArrays."""
    return jax.tree.map(
        lambda x: x if _is_float(x) else None, tree, is_leaf=lambda x: isinstance(x, QArray)
    )


def _is_float(x: Any) -> bool:
    return x is not None and not isinstance(x, QArray) and jnp.issubdtype(x.dtype, jnp.floating)

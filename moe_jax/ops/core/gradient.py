"""Gives an op its gradient. A backward pass is made of ops, which choose their own kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from moe_jax.ops.core import primitive
from moe_jax.ops.core.call import Invocation, Op, spec
from moe_jax.ops.core.target import Target
from moe_jax.quant import QArray

Operands = tuple[Any, ...]


def differentiable(invocation: Invocation, operands: Operands) -> Any:
    operands = _map_arrays(lambda x: x if _is_float(x) else lax.stop_gradient(x), operands)
    if invocation.implementation == "reference" or not jax.tree.leaves(_floats(operands)):
        return primitive.bind(invocation, operands)
    # A custom_vjp could not hold the side effects of a Pallas interpreter.
    is_interpreted = bool(invocation.interpreters)
    results = primitive.bind(invocation, lax.stop_gradient(operands)) if is_interpreted else None
    return _with_gradient(invocation, operands, results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(invocation: Invocation, operands: Operands, results: Any) -> Any:
    return primitive.bind(invocation, operands) if results is None else results


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    """For each leaf of the operands, whether it is differentiated."""

    flags: tuple[bool, ...]


def _forward(invocation: Invocation, operands: Operands, results: Any) -> tuple[Any, Any]:
    wanted = _Wanted(tuple(leaf.perturbed for leaf in jax.tree.leaves(operands)))
    operands, results = custom_vjp_primal_tree_values((operands, results))
    if (keeping := invocation.op.keeping) is None:
        kept = results = _with_gradient(invocation, operands, results)
    else:
        own, kept = primitive.bind(dataclasses.replace(invocation, op=keeping), operands)
        results = own if results is None else results
    return results, (operands, kept, wanted)


def _backward(invocation: Invocation, saved: Any, cotangents: Any) -> tuple[Operands, None]:
    operands, kept, wanted = saved
    op, backward = invocation.op, _for_backward(invocation)
    cotangents = jax.tree.map(
        lambda y: jnp.zeros(y.shape, y.dtype) if isinstance(y, SymbolicZero) else y,
        _floats(cotangents),
    )
    if op.pull_back is None:
        backward = dataclasses.replace(
            backward, op=_backward_of(op), implementation="xla", interpreters=()
        )
        return primitive.bind(backward, (operands, kept, cotangents)), None

    def run(op: Op, *operands: Any, **options: Any) -> Any:
        call = dataclasses.replace(backward, op=op, option_items=tuple(options.items()))
        return differentiable(call, operands) if op.pull_back else primitive.bind(call, operands)

    flags = jax.tree.unflatten(jax.tree.structure(operands), wanted.flags)
    options = dict(invocation.option_items)
    return op.pull_back(run, operands, kept, cotangents, wanted=flags, **options), None


_with_gradient.defvjp(_forward, _backward, symbolic_zeros=True)


def _for_backward(invocation: Invocation) -> Invocation:
    """The Pallas kernels of a backward pass take fewer calls than the forward ones."""
    return dataclasses.replace(invocation, may_fall_back=invocation.implementation == "pallas")


@functools.cache
def _backward_of(op: Op) -> Op:
    """The op from (operands, results, cotangents) to a gradient for each float operand."""

    def shapes(operands: Operands, *_: Any, **options: Any) -> Operands:
        return jax.tree.map(spec, _floats(operands))

    def reference(operands: Operands, results: Any, cotangents: Any, **options: Any) -> Operands:
        return pull_through(functools.partial(op.reference, **options), operands, cotangents)

    def xla(
        operands: Operands, results: Any, cotangents: Any, *, target: Target, **options: Any
    ) -> Operands:
        if op.backward is not None:
            return op.backward(operands, results, cotangents, target=target, **options)
        forward = functools.partial(op.xla, target=target, **options)
        return pull_through(forward, operands, cotangents)

    return Op(f"{op.name}_backward", shapes, reference, xla)


def pull_through(forward: Callable[..., Any], operands: Operands, cotangents: Any) -> Operands:
    """JAX's gradient of `forward`, with None for integers and QArrays."""

    def of_floats(floats: Operands) -> Any:
        merged = _map_arrays(lambda x, given: x if given is None else given, operands, floats)
        return _floats(forward(*merged))

    return jax.vjp(of_floats, _floats(operands))[1](cotangents)[0]


def _map_arrays(fn: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(fn, *trees, is_leaf=lambda x: isinstance(x, QArray))


def _floats(tree: Any) -> Any:
    return _map_arrays(lambda x: x if _is_float(x) else None, tree)


def _is_float(x: Any) -> bool:
    return not isinstance(x, QArray) and jnp.issubdtype(x.dtype, jnp.floating)

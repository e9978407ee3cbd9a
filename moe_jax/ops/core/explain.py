"""Tells which implementations a function's ops take, without running it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from moe_jax.ops.core import automatic, choice
from moe_jax.ops.core.call import Call
from moe_jax.ops.core.choice import Choice
from moe_jax.ops.core.primitive import op_p
from moe_jax.ops.core.target import Target, spans_devices


def explain(
    fn: Callable[..., Any], /, *args: Any, device_kind: str | None = None, **kwargs: Any
) -> list[Choice]:
    """Lists the implementation that each op in `fn(*args, **kwargs)` takes, and why.

    >>> import jax.numpy as jnp, moe_jax as mj
    >>> [choice] = mj.explain(mj.route, jnp.zeros((4, 64)), 8, device_kind="NVIDIA A100")
    >>> choice.implementation, choice.reason
    ('xla', 'there are no kernels for NVIDIA A100')

    Args:
        fn: an op, or any function that calls ops. It is traced, not run.
        *args: its arguments, as `**kwargs` are. A `jax.ShapeDtypeStruct` can stand for an array.
        device_kind: the device to answer for; by default the one that the call would run on.

    Raises:
        ValueError: if an op names an implementation that cannot take its call.
    """
    expected = Target.expected_for(jax.tree.leaves((args, kwargs)))
    device = expected if device_kind is None else Target.of_kind(device_kind)
    choices = []
    for equation in _trace(fn, args, kwargs):
        call, mesh = equation.params["call"], equation.outvars[0].aval.sharding.mesh
        is_sharded = expected.is_sharded if mesh.empty else spans_devices(mesh)
        target = Target(device.platform, device.device_kind, is_sharded, bool(mesh.manual_axes))
        if not equation.params["maps"] and automatic.can_cut(call, target, mesh):
            target = Target(device.platform, device.device_kind, in_shard_map=True)
        choices.append(choice.plan(call, target).choice)
    return choices


def trace_calls(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Call]:
    """The calls that `fn` makes, as back ends see them."""
    return [equation.params["call"] for equation in _trace(fn, args, kwargs)]


def _trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Any]:
    leaves, tree = jax.tree.flatten((args, kwargs))
    array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)

    def of_arrays(arrays: list[Any]) -> Any:
        merged = (x if a is None else a for x, a in zip(leaves, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(tree, merged)
        return fn(*args, **kwargs)

    arrays = [leaf if isinstance(leaf, array_types) else None for leaf in leaves]
    return _ops_in(jax.make_jaxpr(of_arrays)(arrays).jaxpr)


def _ops_in(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive is op_p:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _ops_in(inner)

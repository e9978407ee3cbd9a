"""One JAX primitive for all ops, which picks an implementation when it is lowered.

Only then are the platform and the number of devices known. `lax.platform_dependent` would trace
every platform's kernels on every call, and let one platform's refusal break another's program.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh
from jaxtyping import Array

from moe_jax.ops import backends
from moe_jax.ops.core import automatic, choice, jax_private
from moe_jax.ops.core.call import Call, Invocation
from moe_jax.ops.core.target import Target

# For each enclosing vmap, outermost first: its size, and which leaves it maps.
Maps = tuple[tuple[int, tuple[bool, ...]], ...]

_ANY = Target("other", "any device")

op_p = Primitive("moe_jax")
op_p.multiple_results = True


def bind(invocation: Invocation, operands: tuple[Any, ...]) -> Any:
    """Stages the op. Only its reference can be differentiated."""
    call = Call.of(invocation, operands)
    results = op_p.bind(*jax.tree.leaves(operands), call=call, maps=())
    return jax.tree.unflatten(jax.tree.structure(call.results), results)


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    """The mesh in force, or else that of the operands."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in meshes if not mesh.empty or mesh.abstract_device), meshes[0])


@functools.partial(jax.jit, static_argnames=("call", "maps"))
def _run_eagerly(*leaves: Array, call: Call, maps: Maps) -> list[Array]:
    return op_p.bind(*leaves, call=call, maps=maps)


@op_p.def_impl
def _impl(*leaves: Array, call: Call, maps: Maps) -> list[Array]:
    with jax.disable_jit(False):
        return _run_eagerly(*leaves, call=call, maps=maps)


@op_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, call: Call, maps: Maps) -> tuple[list[Any], Any]:
    sizes = tuple(size for size, _ in maps)
    most_varying = max(avals, key=lambda aval: len(aval.manual_axis_type.varying))
    sharding = jax.NamedSharding(mesh_of(avals), jax.P())
    results = [
        most_varying.update(
            shape=sizes + result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
        )
        for result in jax.tree.leaves(call.results)
    ]
    return results, _interpreter_effects() if call.invocation.interpreters else frozenset()


@functools.cache
def _interpreter_effects() -> frozenset[Any]:
    traced = jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))()
    return frozenset(traced.effects)


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call, maps: Maps
) -> tuple[list[Array], list[int]]:
    is_mapped = tuple(axis is not None for axis in axes)
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    size = len(leaves[is_mapped.index(True)])
    count = len(jax.tree.leaves(call.operands[: call.op.row_operands]))
    if maps or any(is_mapped[count:]) or size == 0:
        results = op_p.bind(*leaves, call=call, maps=((size, is_mapped), *maps))
    else:  # The batch is just more rows, so the weights are read once.
        for i in range(count):
            rows = leaves[i] if is_mapped[i] else lax.broadcast(leaves[i], (size,))
            leaves[i] = lax.collapse(rows, 0, 2)
        folded = jax.tree.leaves(bind(call.invocation, call.tree.unflatten(leaves)))
        results = [y.reshape(size, -1, *y.shape[1:]) for y in folded]
    return results, [0] * len(results)


def _derivative(primals: Any, tangents: Any, *, call: Call, maps: Maps) -> tuple[Any, Any]:
    """The reference is plain jnp, so JAX can differentiate it in any mode and to any order."""
    if call.invocation.implementation != "reference":
        raise NotImplementedError(
            f"{call.op.name} has first derivatives only; for more, pass implementation='reference'"
        )
    run = _mapped(functools.partial(_run, call, choice.plan(call, _ANY), _ANY), maps)
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return run(*(values.get(i, x) for i, x in enumerate(primals)))

    with _standard_modes():
        derivatives = jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))[1]
    derivatives = [
        ad.Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t for t in derivatives
    ]
    return op_p.bind(*primals, call=call, maps=maps), derivatives


def _lower(ctx: Any, *values: Any, platform: str, call: Call, maps: Maps) -> Any:
    mesh = mesh_of(ctx.avals_in)
    target = Target.of_lowering(ctx, platform, mesh)
    if is_cut := not maps and automatic.can_cut(call, target, mesh):
        target = dataclasses.replace(target, is_sharded=False, in_shard_map=True)
    plan = choice.plan(call, target)
    if target.is_exported and plan.choice.implementation == "native":
        raise ValueError(
            f"jax.export cannot hold the native kernel of {call.op.name}; pass "
            "implementation='xla', or for all ops trace the function under "
            "mj.tuning.override(mj.tuning.Entry('*', '*', '*', 'xla'))"
        )

    def on_device(invocation: Invocation, operands: tuple[Any, ...]) -> list[Array]:
        share = Call.of(invocation, operands)
        own_plan = choice.plan(share, target)
        with _tracing(own_plan, jax.sharding.get_abstract_mesh()):
            return _run(share, own_plan, target, *jax.tree.leaves(operands))

    avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    inner = dataclasses.replace(ctx, avals_in=avals)
    if is_cut:
        return automatic.lower(inner, values, call, mesh, on_device)
    if platform == "cuda":
        inner.module_context = automatic.with_devices(ctx.module_context)
    run = _mapped(functools.partial(_run, call, plan, target), maps, plan.kernel is not None)
    with _tracing(plan, mesh):
        results = mlir.lower_fun(run, multiple_results=True)(inner, *values)
    ctx.set_tokens_out(inner.tokens_out)
    return results


@contextlib.contextmanager
def _standard_modes() -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def _tracing(plan: choice.Plan, mesh: AbstractMesh) -> Iterator[None]:
    with _standard_modes(), jax.disable_jit(False), contextlib.ExitStack() as stack:
        # The results' varying axes are settled, so implementations need not track them.
        stack.enter_context(jax_private.unchecked_axes())
        if plan.kernel is not None:
            stack.enter_context(jax.enable_x64(False))
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))  # Pallas reads the chip here.
        if plan.interpreter is not None:
            stack.enter_context(backends.load_interpreter(plan.interpreter).interpret_mode())
        yield


def _mapped(run: Callable[..., Any], maps: Maps, is_kernel: bool = False) -> Callable[..., Any]:
    for _, is_mapped in reversed(maps):
        if is_kernel:
            run = functools.partial(_one_by_one, run, is_mapped)
        else:
            run = jax.vmap(run, in_axes=tuple(0 if flag else None for flag in is_mapped))
    return run


def _run(call: Call, plan: choice.Plan, target: Target, *leaves: Array) -> list[Array]:
    operands = call.tree.unflatten(leaves)
    with jax.named_scope(f"{call.op.name}_{plan.choice.implementation}"):
        if plan.kernel is not None:
            results = plan.kernel.run(*operands, tiles=plan.choice.tiles, **call.options)
        elif plan.choice.implementation == "xla":
            target = dataclasses.replace(target, hints=call.invocation.hints)
            results = call.op.xla(*operands, target=target, **call.options)
        else:
            results = call.op.reference(*operands, **call.options)
    return jax.tree.leaves(results)


def _one_by_one(run: Callable[..., Any], is_mapped: tuple[bool, ...], *leaves: Array) -> Any:
    def step(slices: list[Array | None]) -> Any:
        return run(*(x if s is None else s for x, s in zip(leaves, slices, strict=True)))

    return lax.map(step, [x if flag else None for x, flag in zip(leaves, is_mapped, strict=True)])


ad.primitive_jvps[op_p] = _derivative
batching.primitive_batchers[op_p] = _batch
mlir.register_lowering(op_p, functools.partial(_lower, platform="other"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(op_p, functools.partial(_lower, platform=_platform), _platform)

"""Cuts a call along automatic mesh axes, where only XLA knows how the operands lie."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from moe_jax.ops.core import jax_private
from moe_jax.ops.core.axes import Axes, Cut, Names, Run
from moe_jax.ops.core.call import Call
from moe_jax.ops.core.target import Target


def can_cut(call: Call, target: Target, mesh: AbstractMesh) -> bool:
    return (
        target.is_sharded
        and not target.is_exported
        and target.platform in ("cpu", "cuda")  # A TPU's compiler cannot call back into Python.
        and call.op.axes is not None
        and call.invocation.implementation != "reference"
        and not (mesh.manual_axes or call.invocation.interpreters)
        and jax.config.values.get("jax_use_shardy_partitioner", True)
    )


def lower(ctx: Any, values: Any, call: Call, known: AbstractMesh, run: Run) -> Any:
    """`run` gets a device's operands, once XLA has chosen their sharding."""
    mesh = _in_prime_axes(known, ctx.module_context.axis_context.num_devices)

    def partition(devices: Any, operands: Any, results: Any) -> Any:
        cut = Cut.following(call, [_spec_of(x, mesh) for x in operands], mesh.shape)
        results, operands = (
            tuple(jax.NamedSharding(devices, spec) for spec in cut.specs(leaves))
            for leaves in (cut.axes.results, cut.axes.operands)
        )

        def on_device(*leaves: Any) -> tuple[Any, ...]:
            manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
            with jax.sharding.use_abstract_mesh(manual), jax_private.unchecked_axes():
                return cut.on_each_device(run)(*leaves)

        return devices, on_device, results, operands

    @custom_partitioning
    def only_shapes(*leaves: Any) -> tuple[Any, ...]:
        return tuple(jax.lax.empty(y.shape, y.dtype) for y in jax.tree.leaves(call.results))

    only_shapes.def_partition(partition, decode_shardings=False, **_sharding_rule(Axes.of(call)))

    def described(*leaves: Any) -> tuple[Any, ...]:
        # The program holds only a callback's address, which a compilation cache may ignore.
        with set_xla_metadata(moe_jax=f"{call} {call.options} {call.tree}"):
            return only_shapes(*leaves)

    ctx = dataclasses.replace(ctx, module_context=with_devices(ctx.module_context, mesh))
    return mlir.lower_fun(described)(ctx, *values)


def _in_prime_axes(known: AbstractMesh, devices: int) -> AbstractMesh:
    """XLA may cut an array over a part of a mesh's axis, and the program may have no mesh."""
    sizes = []
    for size in known.axis_sizes if known.size == devices else (devices,):
        while size > 1:
            sizes.append(next(factor for factor in range(2, size + 1) if size % factor == 0))
            size //= sizes[-1]
    names = tuple(f"part{index}" for index in range(len(sizes)))
    kinds = (AxisType.Auto,) * len(sizes)
    return AbstractMesh(tuple(sizes), names, kinds, abstract_device=known.abstract_device)


def _spec_of(operand: Any, mesh: AbstractMesh) -> jax.P:
    """As much of XLA's sharding as the mesh's axes can express."""
    if (devices := jax_private.tile_assignment(operand.sharding, operand.ndim)) is None:
        return jax.P()
    tiles = np.unravel_index(np.argsort(devices, axis=None), devices.shape)  # Of each device.
    places = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))

    def axes_of(tile: np.ndarray, count: int) -> Names:
        for name, size in mesh.shape.items():
            if count % size == 0 and np.array_equal(tile // (count // size), places[name].ravel()):
                return (name, *axes_of(tile % (count // size), count // size))
        return ()

    return jax.P(*(axes_of(tiles[i], devices.shape[i]) or None for i in range(operand.ndim)))


def with_devices(module: Any, mesh: AbstractMesh | None = None) -> Any:
    """`custom_partitioning`, which cuDNN's attention uses too, wants the program's devices.

    JAX supplies them only if it sees the need before lowering. They are merely counted.
    """
    axes = module.axis_context
    if not isinstance(axes, mlir.ShardingContext) or (mesh is None and axes.num_devices > 1):
        return module
    stand_ins = (jax.devices()[0],) * axes.num_devices
    return module.replace(axis_context=mlir.ShardingContext(axes.num_devices, stand_ins, mesh))


def _sharding_rule(axes: Axes) -> dict[str, Any]:
    whole: list[str] = []

    def factor(name: str) -> str:
        if name == "_":
            whole.append(name := f"whole{len(whole)}")
        return name

    def side(leaves: list[Names]) -> str:
        return ", ".join(" ".join(map(factor, names)) for names in leaves)

    rule = f"{side(axes.operands)} -> {side(axes.results)}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole)}

"""Cuts a call along automatic mesh axes, where only XLA knows how the operands lie."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from moe_jax.ops.core import jax_private
from moe_jax.ops.core.axes import Axes, Cut, Names
from moe_jax.ops.core.call import Call
from moe_jax.ops.core.target import Target


def can_cut(call: Call, target: Target, mesh: AbstractMesh) -> bool:
    return (
        target.is_sharded
        and not target.is_exported
        and target.platform in ("cpu", "cuda")  # A TPU's compiler cannot call back into Python.
        and call.op.axes is not None
        and call.invocation.implementation != "reference"
        and not (mesh.empty or mesh.manual_axes or call.invocation.interpreters)
        and jax.config.values.get("jax_use_shardy_partitioner", True)
    )


def lower(
    ctx: Any, values: Any, call: Call, mesh: AbstractMesh, run: Callable[[tuple[Any, ...]], Any]
) -> Any:
    """`run` gets a device's operands, once XLA has chosen their sharding."""

    def partition(devices: Any, operands: Any, results: Any) -> Any:
        cut = Cut.following(call, [x.sharding.spec for x in operands], mesh.shape)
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

    only_shapes.def_partition(partition, **_sharding_rule(Axes.of(call)))

    def described(*leaves: Any) -> tuple[Any, ...]:
        # The program holds only a callback's address, which a compilation cache may ignore.
        with set_xla_metadata(moe_jax=f"{call} {call.options} {call.tree}"):
            return only_shapes(*leaves)

    return mlir.lower_fun(described)(ctx, *values)


def with_devices(module: Any, mesh: AbstractMesh | None) -> Any:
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

"""The device that a call is compiled for."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

_HOPPER = re.compile(r"NVIDIA G?H(20|100|200|800)\b")


@dataclasses.dataclass(frozen=True)
class Hints:
    """What a caller knows of a call beyond its shapes. It decides only the XLA version's schedule.

    Attributes:
        occupancy: the share of the slots that is expected to name one of the experts.
        weights_are_arguments: of the whole program, and not sliced, gathered or inside a branch.
    """

    occupancy: float = 1.0
    weights_are_arguments: bool = True


NO_HINTS = Hints()


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device, and whether XLA will split the call over several of them."""

    platform: str  # "cpu", "cuda", "tpu" or "other"
    device_kind: str
    is_sharded: bool = False
    in_shard_map: bool = False
    is_exported: bool = False
    hints: Hints = NO_HINTS

    @classmethod
    def of_kind(cls, device_kind: str) -> "Target":
        prefixes = {"cpu": "cpu", "NVIDIA": "cuda", "TPU": "tpu"}
        platform = next((p for k, p in prefixes.items() if device_kind.startswith(k)), "other")
        return cls(platform, device_kind)

    @classmethod
    def expected_for(cls, arrays: Iterable[Any]) -> "Target":
        """Where a call on these arrays will run, as far as that shows before it is lowered."""
        mesh = jax.sharding.get_abstract_mesh()
        kinds, is_sharded = [_kind_of(mesh)], spans_devices(mesh)
        for array in arrays:
            if isinstance(array, jax.core.Tracer):
                kinds.append(_kind_of(jax.typeof(array).sharding.mesh))
            elif (sharding := getattr(array, "sharding", None)) is not None:
                is_sharded |= sharding.num_devices > 1
                if isinstance(sharding, jax.NamedSharding):
                    kinds.append(_kind_of(sharding.mesh.abstract_mesh))
                elif getattr(array, "committed", True):
                    kinds.append(next(iter(sharding.device_set)).device_kind)
        kind = next(filter(None, kinds), None) or default_device().device_kind
        return dataclasses.replace(cls.of_kind(kind), is_sharded=is_sharded)

    @classmethod
    def of_lowering(
        cls, ctx: mlir.LoweringRuleContext, platform: str, mesh: AbstractMesh
    ) -> "Target":
        axes = ctx.module_context.axis_context
        if isinstance(axes, mlir.ShardingContext):
            is_sharded = axes.num_devices > 1
        else:
            is_sharded = spans_devices(jax.sharding.get_abstract_mesh())
        kinds = [_kind_of(mesh)]
        if backend := ctx.module_context.backend:  # None when lowering for an absent device.
            kinds += [device.device_kind for device in backend.local_devices()[:1]]
        fitting = (kind for kind in kinds if kind and cls.of_kind(kind).platform == platform)
        kind, is_exported = (
            next(fitting, platform),
            ctx.module_context.lowering_parameters.for_export,
        )
        return cls(platform, kind, is_sharded, bool(mesh.manual_axes), is_exported)

    def with_copied_weights(self) -> "Target":
        hints = dataclasses.replace(self.hints, weights_are_arguments=False)
        return dataclasses.replace(self, hints=hints)

    @property
    def backend(self) -> str | None:
        """The back end whose kernels run on this device."""
        if _HOPPER.match(self.device_kind):
            return "hopper"
        return {"cpu": "native", "tpu": "tpu"}.get(self.platform)


def _kind_of(mesh: AbstractMesh) -> str | None:
    return mesh.abstract_device.device_kind if mesh.abstract_device else None


def spans_devices(mesh: AbstractMesh) -> bool:
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes) > 1


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]

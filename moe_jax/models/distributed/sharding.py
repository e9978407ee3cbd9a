"""How a decoder is split over a mesh.

Each device runs a narrow decoder: some of the heads, experts, MLP columns and vocabulary, with
all of the tokens. One sum over the devices ends each attention and each FFN.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from moe_jax.nn.paging import LayerCache
from moe_jax.parallel.meshes import Axes, checked_axes, size_of, split_rows

_EXPERT_AXIS = "expert"


class Partition(enum.Enum):
    """How a variable lies on the devices. It is the variable's `partition` metadata."""

    WHOLE = enum.auto()
    SPLIT = enum.auto()  # Along its first axis.
    STACKED = enum.auto()  # A first axis counts the devices, since a packed matrix cannot be cut.


@dataclasses.dataclass(frozen=True)
class Sharding:
    mesh: Mesh
    axes: Axes
    group_size: int  # Of quantized matrices, which are cut only between groups.

    @classmethod
    def of(cls, mesh: Mesh, group_size: int) -> "Sharding":
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        names = mesh.axis_names
        axes = checked_axes(mesh, _EXPERT_AXIS if _EXPERT_AXIS in names else names)
        return cls(mesh, axes, group_size)

    @property
    def num_devices(self) -> int:
        return size_of(self.mesh, self.axes)

    def cache_spec(self, cache: Sequence[LayerCache] | None) -> Any:
        return cache and tuple(layer.partition_spec(self.axes) for layer in cache)

    def spec(self, partition: Partition) -> jax.P:
        return jax.P() if partition is Partition.WHOLE else jax.P(self.axes)

    def agreed(self, values: np.ndarray) -> np.ndarray:
        """The first device's values, on every process."""
        if not self.mesh.is_multi_process:
            return values
        names = self.mesh.axis_names

        def first(values: Array) -> Array:
            return lax.psum(jnp.where(lax.axis_index(names) == 0, values, 0), names)

        everywhere = jax.shard_map(first, mesh=self.mesh, in_specs=jax.P(), out_specs=jax.P())
        return np.asarray(jax.jit(everywhere)(values))

    def run(
        self, method: Callable[..., Any], model: nnx.Module, cache: Any, *args: Any
    ) -> tuple[Any, Any]:
        """Runs `method(model, cache, *args) -> (result, cache)` on each device's narrow model."""
        variables, tree = jax.tree.flatten(model, is_leaf=lambda x: isinstance(x, nnx.Variable))
        partitions = [variable.get_metadata()["partition"] for variable in variables]

        def on_device(variables: list[nnx.Variable], cache: Any, args: Any) -> tuple[Any, Any]:
            narrow = (
                jax.tree.map(lambda leaf: leaf[0], v) if partition is Partition.STACKED else v
                for v, partition in zip(variables, partitions, strict=True)
            )
            return method(jax.tree.unflatten(tree, narrow), cache, *args)

        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=([*map(self.spec, partitions)], self.cache_spec(cache), jax.P()),
            out_specs=(jax.P(), self.cache_spec(cache)),
        )(variables, cache, split_rows(args, self.mesh, ()))


def share(sharding: Sharding | None, count: int, width: int | None = 1) -> int:
    """How many of `count` heads or columns one device holds. The last devices may hold zeros.

    Each is `width` inputs of a product, or None if it is none. No group of inputs is cut, so the
    codes are the same on any number of devices.
    """
    if sharding is None:
        return count
    step = sharding.group_size // math.gcd(sharding.group_size, width) if width else 1
    return min(-(-count // (sharding.num_devices * step)) * step, count)

"""How a decoder is split over a mesh. Each device has some of the routed experts.

With an axis "data", each has all the other weights and its own sequences, whose tokens travel to
their experts and back. In an engine it has their pages too. `Decoder.step` lets any sequence name
any page, so there each device has all pages and all tokens.

Without one, each runs a narrow decoder: some of the heads, MLP columns and vocabulary, with all of
the tokens. One sum over the devices ends each attention and each FFN.
"""

import dataclasses
import enum
import functools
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

from moe_jax.models.distributed.exchange import AllToAllIfSplit
from moe_jax.nn import MoE
from moe_jax.nn.own_rows import varying_like
from moe_jax.nn.paging import LayerCache
from moe_jax.parallel import Placement
from moe_jax.parallel.exchange import AllReduce, Exchange
from moe_jax.parallel.meshes import Axes, checked_axes, size_of, split_rows

_DATA_AXIS, _EXPERT_AXIS = "data", "expert"


class Partition(enum.Enum):
    """How a variable lies on the devices. It is the variable's `partition` metadata."""

    WHOLE = enum.auto()
    SPLIT = enum.auto()  # Along its first axis.
    STACKED = enum.auto()  # A first axis counts the devices, since a packed matrix cannot be cut.


@dataclasses.dataclass(frozen=True)
class Sharding:
    mesh: Mesh
    axes: Axes  # Those that split the weights.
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

    @property
    def splits_batch(self) -> bool:
        return _DATA_AXIS in self.mesh.axis_names

    def exchange(self, placement: Placement) -> Exchange:
        if self.splits_batch:
            return AllToAllIfSplit(placement, self.mesh, self.axes)
        return AllReduce(placement, self.axes)

    def spec(self, partition: Partition) -> jax.P:
        return jax.P() if partition is Partition.WHOLE else jax.P(self.axes)

    def agreed(self, values: np.ndarray) -> np.ndarray:
        """The least of each value among the processes, all of which must call."""
        if not self.mesh.is_multi_process:
            return values
        least = jax.jit(_least_of_rows, out_shardings=jax.NamedSharding(self.mesh, jax.P()))
        return np.asarray(least(self.from_each_device(lambda _: values[None])))

    def from_each_device(self, part_of: Callable[[int], np.ndarray]) -> Array:
        """The devices' parts, end to end. A process is asked only for its own devices'."""
        split = jax.NamedSharding(self.mesh, self._by_device)
        own = {i: d for i, d in enumerate(self.mesh.devices.flat) if d in split.addressable_devices}
        parts = jax.device_put([*map(part_of, own)], [*own.values()])
        shape = (self.mesh.size * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, split, parts)

    def new_cache(self, empty: Callable[[], Any], *, is_split: bool = False) -> Any:
        """From what `empty` makes on each device. If `is_split`, it is for `run_split_step`."""
        specs = self._by_device if is_split else self._cache_spec(jax.eval_shape(empty))
        on_each_device = jax.shard_map(empty, mesh=self.mesh, in_specs=(), out_specs=specs)
        shardings = jax.tree.map(functools.partial(jax.NamedSharding, self.mesh), specs)
        return jax.jit(on_each_device, out_shardings=shardings)()

    def run_step(
        self, method: Callable[..., Any], model: nnx.Module, cache: Any, *args: Any
    ) -> tuple[Any, Any]:
        """`method(model, cache, *args) -> (result, cache)`. Every device gets all of `args`."""
        pages = self._cache_spec(cache)
        specs = (pages, *(jax.P() for _ in args))
        step = self._on_each_device(method, model, specs, (jax.P(), pages))
        return step(cache, *split_rows(args, self.mesh, ()))

    def run_split_step(
        self, method: Callable[..., Any], model: nnx.Module, cache: Any, inputs: Any
    ) -> tuple[Any, Any]:
        """Like `run_step`, but each device has its own pages and inputs. Results are gathered."""
        names, split = self.mesh.axis_names, self._by_device

        def on_device(model: Any, cache: Any, inputs: Any) -> tuple[Any, Any]:
            model.sharding = None  # Its exchanges aside, this copy is a model on one device.
            result, cache = method(model, cache, inputs)
            return lax.all_gather(result, names, tiled=True, to="invarying"), cache

        step = self._on_each_device(on_device, model, (split, split), (jax.P(), split))
        return step(cache, inputs)

    def run_batch(self, method: Callable[..., Any], model: nnx.Module, *batch: Any) -> Any:
        """`method(model, *batch)`, where arrays and results have one row for each sequence."""
        mesh, rows, given = self.mesh, len(batch[0]), jax.typeof(batch[0]).sharding.spec
        axes = tuple(mesh.axis_names) if self.splits_batch else ()
        if spare := -rows % size_of(mesh, axes):
            whole = split_rows(batch, mesh, ())
            batch = jax.tree.map(lambda a: jnp.pad(a, [(0, spare), (0, 0)]), whole)

        def on_device(model: nnx.Module, batch: Any) -> Any:
            return method(varying_like(batch[0], model), *batch)

        run = self._on_each_device(on_device, model, (jax.P(axes),), jax.P(axes))
        results = run(split_rows(batch, mesh, axes))
        if spare:
            results = jax.tree.map(lambda a: a[:rows], split_rows(results, mesh, ()))
        if not (axes and mesh.explicit_axes):
            return results
        return jax.reshard(results, jax.NamedSharding(mesh, given))

    @property
    def _by_device(self) -> jax.P:
        return jax.P(tuple(self.mesh.axis_names))

    def _cache_spec(self, cache: Sequence[LayerCache]) -> tuple[Any, ...]:
        if self.splits_batch:
            return tuple(jax.P() for _ in cache)
        return tuple(layer.partition_spec(self.axes) for layer in cache)

    def _on_each_device(
        self, method: Callable[..., Any], model: nnx.Module, specs: tuple[Any, ...], out_specs: Any
    ) -> Callable[..., Any]:
        """`method` with each device's share of the model as its first argument."""
        variables, tree = _variables(model)
        if self.splits_batch:  # Adapters, and weights that they were merged into, have no metadata.
            routed = {*map(id, _routed_variables(model))}
            partitions = [
                Partition.SPLIT if id(v) in routed else Partition.WHOLE for v in variables
            ]
        else:
            partitions = [variable.get_metadata()["partition"] for variable in variables]

        def on_device(variables: list[nnx.Variable], *args: Any) -> Any:
            own = (
                jax.tree.map(lambda leaf: leaf[0], v) if partition is Partition.STACKED else v
                for v, partition in zip(variables, partitions, strict=True)
            )
            return method(jax.tree.unflatten(tree, own), *args)

        in_specs = ([*map(self.spec, partitions)], *specs)
        mapped = jax.shard_map(on_device, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs)
        return functools.partial(mapped, variables)


def _least_of_rows(rows: Array) -> Array:
    return rows.min(axis=0)


def _variables(tree: Any) -> tuple[list[nnx.Variable], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _routed_variables(model: nnx.Module) -> list[nnx.Variable]:
    layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, MoE)]
    held = [(m.gate, m.up, m.down, m.gate_adapter, m.up_adapter, m.down_adapter) for m in layers]
    return _variables(held)[0]


def share(sharding: Sharding | None, count: int, width: int | None = 1) -> int:
    """How many of `count` heads or columns one device holds. The last devices may hold zeros.

    Each is `width` inputs of a product, or None if it is none. No group of inputs is cut, so the
    codes are the same on any number of devices.
    """
    if sharding is None or sharding.splits_batch:
        return count
    step = sharding.group_size // math.gcd(sharding.group_size, width) if width else 1
    return min(-(-count // (sharding.num_devices * step)) * step, count)

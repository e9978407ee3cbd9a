"""Two sets of devices that hold different things, and arrays that span one set or both.

A side's array is its local devices' blocks, end to end along axis 0. In a process without devices
of that side it is None, or a `ShapeDtypeStruct` of one block where its shape is needed. A program
that spans both sides takes arrays that are widened with blank blocks, which it must not read.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

AXIS = "devices"
SPLIT, WHOLE = jax.P(AXIS), jax.P()

Device = Any  # `jax.Device` is no type to mypy.


class Side:
    """Some devices, of which this process may have any number.

    Attributes:
        ranks: the places in `devices` of this process's.
        mesh: of this process's; None if it has none.
    """

    def __init__(self, name: str, devices: Sequence[Device]):
        is_list = isinstance(devices, Sequence | np.ndarray) and len(devices) > 0
        if not is_list or not all(isinstance(device, jax.Device) for device in devices):
            raise ValueError(f"{name} must be a non-empty list of JAX devices, got {devices!r}")
        self.devices = list(devices)
        self.ranks = [i for i, d in enumerate(devices) if d.process_index == jax.process_index()]
        self.local_devices = [self.devices[rank] for rank in self.ranks]
        self.mesh = _mesh(self.local_devices) if self.ranks else None

    def __len__(self) -> int:
        return len(self.devices)

    def put(self, blocks: Iterable[PyTree]) -> PyTree:
        """The side's array, from a block for each of its local devices."""
        if self.mesh is None:
            return None
        sharding = jax.NamedSharding(self.mesh, SPLIT)
        placed = [jax.device_put(*pair) for pair in zip(blocks, self.local_devices, strict=True)]
        return jax.tree.map(lambda *leaves: _join(sharding, leaves), *placed)

    def replicate(self, tree: PyTree) -> PyTree:
        if self.mesh is None:
            return block_shapes(tree)
        return jax.device_put(tree, jax.NamedSharding(self.mesh, WHOLE))

    def narrow(self, tree: PyTree) -> PyTree:
        """This side's part of an array of both sides, with no copy."""
        if self.mesh is None:
            return None
        sharding = jax.NamedSharding(self.mesh, SPLIT)

        def narrow(array: Array) -> Array:
            held = _blocks(array)
            return _join(sharding, [held[device] for device in self.local_devices])

        return jax.tree.map(narrow, tree)


class Sides:
    """A attention devices and W FFN devices. Every process makes the same calls on it."""

    def __init__(self, attention_devices: Sequence[Device], ffn_devices: Sequence[Device]):
        self.attention = Side("attention_devices", attention_devices)
        self.ffn = Side("ffn_devices", ffn_devices)
        devices = self.attention.devices + self.ffn.devices
        if repeated := [device for device in devices if devices.count(device) > 1]:
            raise ValueError(f"device {repeated[0]} is twice in attention_devices and ffn_devices")
        if len(kinds := {device.device_kind for device in devices}) > 1:
            raise ValueError(f"collectives need devices of one kind, got {sorted(kinds)}")
        if not self.attention.ranks and not self.ffn.ranks:
            raise ValueError(
                f"process {jax.process_index()} has none of attention_devices or ffn_devices"
            )
        self.mesh = _mesh(devices)
        self._sharding = jax.NamedSharding(self.mesh, SPLIT)
        self._local_devices = self.attention.local_devices + self.ffn.local_devices
        self._blanks: dict[Any, Array] = {}

    def widen(self, *parts: PyTree) -> PyTree:
        """An array of both sides, with no copy, from one side's or from each side's.

        Blanks fill the rest. Those of one shape are one buffer, so they must not be donated.
        """

        def widen(*leaves: Any) -> Array:
            arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
            held = {device: block for array in arrays for device, block in _blocks(array).items()}
            shape = block_shapes(leaves[0])
            blocks = [held[d] if d in held else self._blank(d, shape) for d in self._local_devices]
            return _join(self._sharding, blocks)

        return jax.tree.map(widen, *(part for part in parts if part is not None))

    def gather(self, array: Array | None, block: jax.ShapeDtypeStruct) -> np.ndarray:
        """The blocks of an array of the attention side, stacked on the host of every process."""
        whole = _replicate(self.mesh)(self.widen(block, array))
        return np.asarray(whole.addressable_data(0)).reshape(-1, *block.shape)[
            : len(self.attention)
        ]

    def _blank(self, device: Device, block: jax.ShapeDtypeStruct) -> Array:
        key = (device, block.shape, block.dtype)
        if key not in self._blanks:
            self._blanks[key] = jax.device_put(np.zeros(block.shape, block.dtype), device)
        return self._blanks[key]


def block_shapes(tree: PyTree) -> PyTree:
    """The shapes of what one device holds."""

    def of(leaf: Any) -> jax.ShapeDtypeStruct:
        is_placed = isinstance(leaf, jax.Array)
        shape = leaf.sharding.shard_shape(leaf.shape) if is_placed else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    return jax.tree.map(of, tree)


@functools.cache
def _replicate(mesh: jax.sharding.Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=jax.NamedSharding(mesh, WHOLE))


def _mesh(devices: Sequence[Device]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(devices), (AXIS,))


def _blocks(array: Array) -> dict[Device, Array]:
    return {shard.device: shard.data for shard in array.addressable_shards}


def _join(sharding: jax.NamedSharding, blocks: Sequence[Array]) -> Array:
    rows, *rest = blocks[0].shape
    shape = (rows * sharding.num_devices, *rest)
    return jax.make_array_from_single_device_arrays(shape, sharding, list(blocks))

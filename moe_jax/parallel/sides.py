"""Two sets of devices that run different programs, and the collectives between them.

Each side's programs span only its devices in this process, and never communicate. One more program
spans every device and only communicates, so that no device waits for the other side's computation
before it has started its own.

A side's array is its local devices' blocks, end to end along axis 0. In a process without devices
of that side it is None.
"""

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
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
        return self.mesh and jax.device_put(tree, jax.NamedSharding(self.mesh, WHOLE))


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
        self._sharding = jax.NamedSharding(_mesh(devices), SPLIT)
        self._local_devices = self.attention.local_devices + self.ffn.local_devices
        self._blanks: dict[Any, Array] = {}

    def exchange(
        self, messages: PyTree, replies: PyTree, message: PyTree, reply: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Carries each attention device's message to every FFN device, while replies come back.

        Args:
            messages: an array of the attention side, or None to send zeros.
            replies: an array of the FFN side whose blocks have a reply to each attention device,
                stacked; or None likewise.
            message: the shapes of one message.
            reply: the shapes of one reply.

        Returns:
            On each FFN device all messages, stacked; on each attention device its replies' sum.
        """
        stacked = jax.tree.map(
            lambda one: jax.ShapeDtypeStruct((len(self.attention), *one.shape), one.dtype), reply
        )
        received, summed = _exchange(self._sharding.mesh, len(self.attention))(
            self._widen(messages, message), self._widen(replies, stacked)
        )
        if self._local_devices[0].platform == "cpu":
            # The CPU runtime deadlocks with dozens of programs queued behind a collective. Both
            # sides' work for this tick is queued already, so it still overlaps.
            jax.block_until_ready((received, summed))
        return _narrow(received, self.ffn), _narrow(summed, self.attention)

    def gather(self, array: Array | None, block: jax.ShapeDtypeStruct) -> np.ndarray:
        """The blocks of an array of the attention side, stacked on the host of every process."""
        whole = _replicate(self._sharding.mesh)(self._widen(array, block))
        return np.asarray(whole.addressable_data(0)).reshape(-1, *block.shape)[
            : len(self.attention)
        ]

    def _widen(self, tree: PyTree, blocks: PyTree) -> PyTree:
        """A side's array as one of all devices, with no copy. The other side's blocks are zeros."""

        def widen(block: Any, array: Array | None = None) -> Array:
            held = {} if array is None else _blocks(array)
            parts = [held[d] if d in held else self._blank(d, block) for d in self._local_devices]
            return _join(self._sharding, parts)

        return jax.tree.map(widen, blocks, *([] if tree is None else [tree]))

    def _blank(self, device: Device, block: jax.ShapeDtypeStruct) -> Array:
        key = (device, block.shape, block.dtype)
        if key not in self._blanks:
            self._blanks[key] = jax.device_put(np.zeros(block.shape, block.dtype), device)
        return self._blanks[key]


def own_rank(ranks: Sequence[int]) -> Array:
    """In a program of a side whose local devices have these ranks, that of the device."""
    return jnp.array(ranks, jnp.int32)[lax.axis_index(AXIS)]


def interleave(
    micro_batches: Sequence[Generator[Any, Any, None]],
    layers: Sequence[Callable[[Any], Any]],
    exchange: Callable[[Any, Any], tuple[Any, Any]],
) -> list[Any]:
    """Takes two or more micro-batches through all layers, with both sides at work in each tick.

    In a tick the attention side prepares one micro-batch while the FFN side answers the one before.
    Neither needs the other's result: both need only earlier exchanges, and the tick's own follows.
    Calls only queue work on devices, so one host thread keeps both sides busy.

    Args:
        micro_batches: the attention side. Each yields a message for each layer and is sent the
            reply. Last, it yields its result.
        layers: the FFN side. Each turns messages into replies.
        exchange: from (messages, replies) to the same, each on the other side.
    """
    count = len(micro_batches)
    trips = count * len(layers)
    replies: list[Any] = [None] * count
    received, results = None, []
    for tick in range(trips + count):
        message = micro_batches[tick % count].send(replies[tick % count])
        if tick >= trips:
            results.append(message)
            message = None
        if tick == 0 and layers:
            received, _ = exchange(message, None)
        elif 0 < tick <= trips:
            answers = layers[(tick - 1) // count](received)
            received, replies[(tick - 1) % count] = exchange(message, answers)
    return results


@functools.cache
def _exchange(mesh: jax.sharding.Mesh, sessions: int) -> Any:
    workers = mesh.size - sessions
    rounds = max(sessions, workers)

    # In round r, session a and worker (a + r) mod rounds swap, so each pair meets once. An
    # all-to-all would also carry blanks between the devices of one side.
    def exchange(message: PyTree, replies: PyTree) -> tuple[PyTree, PyTree]:
        worker = lax.axis_index(AXIS) - sessions
        heard, answers = [], []
        for turn in range(rounds):
            partners = ((a, (a + turn) % rounds) for a in range(sessions))
            pairs = [(a, sessions + w) for a, w in partners if w < workers]
            heard.append(lax.ppermute(message, AXIS, pairs))
            reply = _take(replies, (worker - turn) % rounds)
            answers.append(lax.ppermute(reply, AXIS, [pair[::-1] for pair in pairs]))
        by_round = jax.tree.map(lambda *leaves: jnp.stack(leaves), *heard)
        # A device that sits a round out receives zeros in it.
        total = jax.tree.map(lambda *leaves: functools.reduce(jnp.add, leaves), *answers)
        return _take(by_round, (worker - jnp.arange(sessions)) % rounds), total

    return jax.jit(jax.shard_map(exchange, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT))


@functools.cache
def _replicate(mesh: jax.sharding.Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=jax.NamedSharding(mesh, WHOLE))


def _take(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=0, mode="clip"), tree)


def _narrow(tree: PyTree, side: Side) -> PyTree:
    """One side's part of an array of all devices, with no copy."""
    if side.mesh is None:
        return None
    sharding = jax.NamedSharding(side.mesh, SPLIT)

    def narrow(array: Array) -> Array:
        held = _blocks(array)
        return _join(sharding, [held[device] for device in side.local_devices])

    return jax.tree.map(narrow, tree)


def _mesh(devices: Sequence[Device]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(devices), (AXIS,))


def _blocks(array: Array) -> dict[Device, Array]:
    return {shard.device: shard.data for shard in array.addressable_shards}


def _join(sharding: jax.NamedSharding, blocks: Sequence[Array]) -> Array:
    rows, *rest = blocks[0].shape
    shape = (rows * sharding.num_devices, *rest)
    return jax.make_array_from_single_device_arrays(shape, sharding, list(blocks))

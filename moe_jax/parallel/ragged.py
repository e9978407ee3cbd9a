"""Sends each device its own number of rows. Call it under `shard_map`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from moe_jax.parallel.meshes import Axes

OneWay = tuple[range, range]  # The devices that send, and the others, which receive.

_GPUS_IN_A_HOST = 8
_MOST_PIECES = 8
_SMALLEST_PIECE = 2**15  # In bytes, so that a small buffer needs only one collective.


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4, 5, 6))
def all_to_all(
    rows: Shaped[Array, "sent H"],
    counts: Int[Array, "D D"],
    axes: Axes,
    most: int,
    sent: int,
    received: int,
    one_way: OneWay | None = None,
) -> Shaped[Array, "received H"]:
    """Turns rows sorted by destination into rows sorted by source, followed by zeros.

    Device s sends `counts[s, d]` rows to device d, and never more than `most`. Every device holds
    the same `counts`, so no sizes or offsets travel. `counts.T` sends the rows back. With
    `one_way`, the counts of all other pairs must be zero, and CPUs send them nothing.
    """

    @jax.custom_batching.sequential_vmap  # JAX cannot map the ragged collective's rows alone.
    def trade(rows: Array, counts: Array) -> Array:
        starts = jnp.cumsum(counts, axis=1) - counts  # In the source's rows.
        landings = jnp.cumsum(counts, axis=0) - counts  # In the destination's.
        padded = functools.partial(_padded, axes=axes, most=most, received=received)
        ragged = functools.partial(_ragged, axes=axes, received=received)
        # The CPU has no ragged collective. Between GPU hosts, XLA makes several collectives of
        # one, which also send whole buffers, and one of which is an all-gather.
        on_gpus = padded if len(counts) > _GPUS_IN_A_HOST else ragged
        # A GPU would wait for the host at each piece, and overlaps only one collective.
        smallest = _SMALLEST_PIECE // (rows.shape[1] * rows.dtype.itemsize)
        piece = max(-(-most // _MOST_PIECES), smallest)
        on_cpus = functools.partial(padded, piece=piece, one_way=one_way)
        operands = (rows, counts, starts, landings)
        return lax.platform_dependent(*operands, cpu=on_cpus, cuda=on_gpus, default=ragged)

    return trade(rows, counts)


def compiler_options(mesh: jax.sharding.Mesh) -> dict[str, bool]:
    """For a program with `all_to_all`. Without these, GPUs that lack peer access get an error."""
    if mesh.devices.flat[0].platform == "gpu" and jax.__version_info__ >= (0, 11, 2):
        return {"xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True}
    return {}


def _ragged(
    rows: Array, counts: Array, starts: Array, landings: Array, *, axes: Axes, received: int
) -> Array:
    me = lax.axis_index(axes)
    out = jnp.zeros_like(rows, shape=(received, rows.shape[1]))
    return lax.ragged_all_to_all(
        rows, out, starts[me], counts[me], landings[me], counts[:, me], axis_name=axes
    )


def _padded(
    rows: Array,
    counts: Array,
    starts: Array,
    landings: Array,
    *,
    axes: Axes,
    most: int,
    received: int,
    piece: int | None = None,
    one_way: OneWay | None = None,
) -> Array:
    """Every pair of devices trades `most` rows, or pieces of them until the busiest is done."""
    me, length = lax.axis_index(axes), min(piece or most, most)

    def trade(rows: Array, index: Any, out: Array) -> Array:
        offsets = index * length + jnp.arange(length)
        blocks = rows.at[starts[me, :, None] + offsets].get(mode="clip")
        blocks = _paired(blocks, axes, *one_way) if one_way else lax.all_to_all(blocks, axes, 0, 0)
        places = jnp.where(offsets < counts[:, me, None], landings[:, me, None] + offsets, received)
        return out.at[places].set(blocks, mode="drop")

    shape = (received, rows.shape[1])
    if length == most:
        return trade(rows, 0, jnp.zeros_like(rows, shape=shape))
    # On a CPU, each scatter into bfloat16 would convert the whole buffer.
    bits = lax.bitcast_convert_type(rows, f"int{8 * rows.dtype.itemsize}")
    count, out = -(-counts.max() // length), jnp.zeros_like(bits, shape=shape)
    out = lax.fori_loop(0, count, functools.partial(trade, bits), out)
    return lax.bitcast_convert_type(out, rows.dtype)


def _paired(blocks: Array, axes: Axes, sources: range, destinations: range) -> Array:
    """`lax.all_to_all` from the sources to the destinations alone. Each pair meets in one round."""
    rounds, arrived = max(len(sources), len(destinations)), jnp.zeros_like(blocks)
    for turn in range(rounds):
        shifted = ((source, (i + turn) % rounds) for i, source in enumerate(sources))
        pairs = [(source, destinations[i]) for source, i in shifted if i < len(destinations)]
        partners = np.arange(len(blocks))
        partners[np.array(pairs)] = np.fliplr(pairs)
        partner = jnp.asarray(partners)[lax.axis_index(axes)]
        arrived = arrived.at[partner].set(lax.ppermute(blocks[partner], axes, pairs))
    return arrived


def _forward(rows: Array, counts: Array, *static: Any) -> tuple[Array, Array]:
    return all_to_all(rows, counts, *static), counts


def _backward(
    axes: Axes,
    most: int,
    sent: int,
    received: int,
    one_way: OneWay | None,
    counts: Array,
    cotangent: Array,
) -> tuple[Array, None]:
    back = one_way and one_way[::-1]
    return all_to_all(cotangent, counts.T, axes, most, received, sent, back), None


all_to_all.defvjp(_forward, _backward)

"""Experts split over devices, with each token sent to the devices that hold its experts."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax import ops, quant
from moe_jax.ops import Routing, checks
from moe_jax.ops.core import tuning
from moe_jax.ops.core.call import Implementation
from moe_jax.ops.core.target import Hints
from moe_jax.ops.float16 import activation_dtype
from moe_jax.ops.products import ffn_operands
from moe_jax.parallel.exchange import STATIC, Experts
from moe_jax.parallel.meshes import AnyMesh, Axes, checked_axes, size_of, split_rows
from moe_jax.parallel.placement import Placement
from moe_jax.parallel.ragged import all_to_all
from moe_jax.quant import QArray, Weight


def expert_parallel_ffn(
    x: Float[Array, "T H"],
    routing: Routing,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    mesh: AnyMesh,
    axis: str | Axes = "expert",
    placement: Placement | None = None,
    quantize: Literal["int8"] | None = None,
    activation_group: int | None = None,
    implementation: Implementation = None,
) -> Float[Array, "T H"]:
    """`moe_ffn` with the experts split over a mesh axis. Tokens travel, and weights stay put.

    A token goes once to each device that holds any of its experts, and one weighted sum comes
    back from each. No token is dropped, however skewed the routing.

    Args:
        x: the tokens, which are split over all of the mesh's devices. T may be any size.
        routing: from `route`, with global expert ids.
        gate: as in `moe_ffn`, in any layout, and sharded along its first axis alone.
        up: likewise.
        down: likewise.
        mesh: along its other axes, the experts are replicated.
        axis: the mesh axis, or axes, that the experts are split over.
        placement: which device holds which expert; the weights are then `placement.arrange`d.
            Tokens take an expert's replicas in turn. By default the experts are split in order.
        quantize: "int8" sends tokens as int8, and has no gradient. With int8 or int4 weights it
            costs a CPU no accuracy, since its products quantize the tokens in the same way.
        activation_group: as in `moe_ffn`; also the group of tokens sent as int8.
        implementation: of the ops on each device.
    """
    axes = checked_axes(mesh, axis)
    x, experts, weights, gate, up, down = ffn_operands(x, routing, gate, up, down)
    checks.one_of("quantize", quantize, ("int8", None))
    for name, w in {"gate": gate, "up": up, "down": down}.items():
        _refuse_gather(name, w, axes)
    placement = _checked_placement(placement, gate.shape[0], size_of(mesh, axes))
    if experts.size == 0:
        return jnp.zeros_like(x)
    group = checks.optional_positive("activation_group", activation_group)
    exchange = AllToAll(placement, mesh, axes, quantize)
    return exchange(x, Routing(experts, weights), Experts(gate, up, down, group, implementation))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AllToAll:
    """Splits the tokens over the mesh, and sends each to the devices that hold its experts."""

    placement: Placement
    mesh: AnyMesh = dataclasses.field(metadata=STATIC)
    axes: Axes = dataclasses.field(metadata=STATIC)
    quantize: Literal["int8"] | None = dataclasses.field(default=None, metadata=STATIC)

    @classmethod
    def evenly(cls, num_experts: int, mesh: AnyMesh) -> "AllToAll":
        """With consecutive experts on each device of the axis "expert"."""
        axes = checked_axes(mesh, "expert")
        count = checks.positive("num_experts", num_experts)
        if count % (devices := size_of(mesh, axes)):
            raise ValueError(
                f'{count} experts do not divide among the {devices} devices of "expert"'
            )
        return cls(Placement.even(count, devices), mesh, axes)

    def __call__(self, x: Array, routing: Routing, experts: Experts) -> Array:
        return _across_mesh(tuning.snapshot(), self, (x, routing.experts, routing.weights), experts)


def _checked_placement(placement: Placement | None, held: int, devices: int) -> Placement:
    if placement is None:
        if held % devices:
            raise ValueError(
                f"{held} experts do not divide among {devices} devices; pass "
                f"placement=Placement.even({held}, {devices}) and weights that it has arranged"
            )
        return Placement.even(held, devices)
    checks.instance("placement", placement, Placement)
    if placement.num_workers != devices:
        raise ValueError(f"placement has {placement.num_workers} workers for {devices} devices")
    if placement.table.size != held:
        raise ValueError(
            f"placement holds {placement.table.size} experts, replicas included, but the weights "
            f"have {held}; pass placement.arrange(weights)"
        )
    return placement


def _refuse_gather(name: str, w: Weight, axes: Axes) -> None:
    """Under `jit`, only explicit axes show."""
    for leaf in jax.tree.leaves(w):
        is_traced = isinstance(leaf, jax.core.Tracer)
        sharding = (jax.typeof(leaf) if is_traced else leaf).sharding
        if not isinstance(sharding, jax.NamedSharding):
            continue
        mesh = sharding.mesh
        visible = mesh.explicit_axes if is_traced else mesh.axis_names
        for dimension, names in enumerate(sharding.spec):
            names = names if isinstance(names, tuple) else (names,)
            actual, wanted = (
                [axis for axis in among if axis in visible and mesh.shape[axis] > 1]
                for among in (names, axes if dimension == 0 else ())
            )
            # Split over the leading axes alone, a device already holds its experts.
            if actual != wanted[: len(actual)]:
                raise ValueError(
                    f"{name} is sharded as {sharding.spec} and would have to be gathered; "
                    f"shard only its first axis, over {axes} in that order"
                )


@functools.partial(jax.jit, static_argnums=0)
def _across_mesh(
    table: tuning.Snapshot, plan: AllToAll, tokens: tuple[Array, ...], experts: Experts
) -> Array:
    """A new tuning table needs a new trace."""
    mesh, x = plan.mesh, tokens[0]
    all_axes = tuple(mesh.axis_names)
    if spare := -len(x) % mesh.size:
        tokens = tuple(
            jnp.pad(split_rows(a, mesh, ()), [(0, spare), (0, 0)], constant_values=fill)
            for a, fill in zip(tokens, (0, -1, 0), strict=True)
        )
    y = jax.shard_map(
        exchange_own_tokens,
        mesh=mesh,
        in_specs=(jax.P(all_axes), jax.P(plan.axes), jax.P()),
        out_specs=jax.P(all_axes),
    )(split_rows(tokens, mesh, all_axes), split_rows(experts, mesh, plan.axes), plan)
    if spare:
        y = split_rows(y, mesh, ())[: len(x)]
    if mesh.explicit_axes:
        y = jax.reshard(y, jax.NamedSharding(mesh, jax.typeof(x).sharding.spec))
    return y


def exchange_own_tokens(tokens: tuple[Array, ...], held: Experts, plan: AllToAll) -> Array:
    """One device's part, inside `shard_map`."""
    x, experts, mix = tokens
    axes, placement, implementation = plan.axes, plan.placement, held.implementation
    me, devices, own = lax.axis_index(axes), placement.num_workers, len(x)
    total = devices * own
    # A device's part of a sum may overflow float16 although the whole fits.
    sum_dtype = activation_dtype(x.dtype)

    with jax.named_scope("plan"):
        # The routing is tiny beside the tokens. With all of it, a device knows every count.
        experts, mix = (lax.all_gather(a, axes, tiled=True) for a in (experts, mix))
        # Each device starts at another replica, since all but its first rows may be padding.
        turns = jnp.arange(devices)[:, None] + jnp.arange(own)
        holders, local_ids = placement.locate(experts, turns.reshape(total, 1))
        visits = (holders[:, :, None] == jnp.arange(devices)).any(axis=1)
        counts = visits.reshape(devices, own, devices).sum(axis=1, dtype=jnp.int32)
        own_visits = lax.dynamic_slice_in_dim(visits, me * own, own)
        destinations = jnp.sort(jnp.where(own_visits, jnp.arange(devices), devices))
        destinations = destinations[:, : experts.shape[1]]
        (arrivals,) = jnp.nonzero(visits[:, me], size=total, fill_value=total)
        arrived = Routing(
            jnp.where(holders == me, local_ids, -1).at[arrivals].get(mode="fill", fill_value=-1),
            mix.at[arrivals].get(mode="fill", fill_value=0),
        )

    def send(rows: Array) -> Array:
        return all_to_all(rows, counts, axes, own, destinations.size, total)

    with jax.named_scope("send"):
        group = held.activation_group if plan.quantize else None
        outgoing = ops.dispatch(
            x,
            destinations,
            devices,
            quantize=plan.quantize,
            group_size=group,
            implementation=implementation,
        )
        if isinstance(outgoing.rows, QArray):
            # From float32, an integer product gets the same codes again.
            dtype = jnp.float32 if quant.is_integer(held.gate) else sum_dtype
            rows = quant.dequantize(as_one_array(send, outgoing.rows), dtype)
        else:
            rows = send(outgoing.rows).astype(sum_dtype)

    sums = held(rows, arrived, Hints(occupancy=1 / devices))
    with jax.named_scope("return"):
        sums = all_to_all(sums.astype(sum_dtype), counts.T, axes, own, total, destinations.size)
        ones = jnp.ones(destinations.shape, jnp.float32)
        return ops.combine(sums, outgoing, ones, implementation=implementation).astype(x.dtype)


def as_one_array(send: Any, rows: QArray) -> QArray:
    """Sends the scales behind their rows' codes, so that one collective carries both."""
    count, width = rows.shape
    scale_bytes = lax.bitcast_convert_type(rows.scales, jnp.int8).reshape(count, -1)
    joined = send(jnp.concatenate([rows.codes, scale_bytes], axis=1))
    scales = lax.bitcast_convert_type(joined[:, width:].reshape(len(joined), -1, 4), jnp.float32)
    return dataclasses.replace(rows, stored_codes=joined[:, :width], stored_scales=scales)

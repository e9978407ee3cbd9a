"""FFN worker batching: taking micro-batches out of an inbox, grouped by expert."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe_jax.ops import Implementation, checks, dispatch
from moe_jax.parallel.inbox import NO_EXPERT, Inbox, Schedule, checked_inbox, checked_schedule
from moe_jax.quant import QArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """An inbox's rows sorted by expert, then by session, token and slot.

    There is room for Y = A * BS * S rows. Past `actual_token_num`, every array of Y is zero.

    Attributes:
        y: the rows, bit for bit: floats or int8 codes.
        group_list: (expert, count) for each expert that has rows, ascending, then zeros.
        session_ids: the session that each row came from.
        micro_batch_ids: its micro-batch.
        token_ids: its token in that micro-batch.
        expert_offsets: its slot in that token.
        dynamic_scale: for int8, the rows' scales: [Y], or [Y, groups] with a `group_size`.
        actual_token_num: how many rows count.
        ready: whether any micro-batch was taken. It may be one whose slots are all masked.
        group_sizes: every expert's count, as `grouped_matmul` takes them.
        group_size: for int8, how many columns share a scale; None for a whole row.
    """

    y: Shaped[Array, "Y H"]
    group_list: Int[Array, "E 2"]
    session_ids: Int[Array, " Y"]
    micro_batch_ids: Int[Array, " Y"]
    token_ids: Int[Array, " Y"]
    expert_offsets: Int[Array, " Y"]
    dynamic_scale: Float[Array, "Y *groups"] | None
    actual_token_num: Int[Array, ""]
    ready: Bool[Array, ""]
    group_sizes: Int[Array, " E"]
    group_size: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def rows(self) -> Float[Array, "Y H"] | QArray:
        """`y` as `grouped_matmul` takes it: with its scales, if it is int8."""
        if self.dynamic_scale is None:
            return self.y
        scales = self.dynamic_scale if self.group_size else self.dynamic_scale[..., None]
        return QArray(self.y, scales, "int8", -1, self.group_size)


def batch_polled(
    inbox: Inbox, num_experts: int, *, num_layers: int = 1, implementation: Implementation = None
) -> tuple[Batch, Inbox]:
    """Takes the micro-batch at `polling_index`, once every session has sent it.

    >>> inbox = Inbox.empty(1, 2, 1, 2, 1, jnp.float32)
    >>> inbox = dataclasses.replace(
    ...     inbox,
    ...     tokens=inbox.tokens.at[0, 0, 0].set(jnp.array([[1.0], [2.0]])),
    ...     expert_ids=inbox.expert_ids.at[0, 0, 0].set(jnp.array([2, 0])),
    ...     ready=inbox.ready.at[0, 0].set(True),
    ... )
    >>> batch, inbox = batch_polled(inbox, 3)
    >>> batch.y.tolist(), batch.group_list.tolist(), int(inbox.polling_index)
    ([[2.0], [1.0]], [[0, 1], [2, 1], [0, 0]], 1)

    Args:
        inbox: what has arrived.
        num_experts: E, this worker's experts in all its layers together.
        num_layers: above 1, each layer has E / num_layers experts, and a row goes to number
            layer * (E / num_layers) + id. Slots whose layer or id is out of range are masked.
            At 1, layer ids are ignored.
        implementation: that of `dispatch`.

    Returns:
        The batch, and the inbox with that micro-batch's flags cleared, its ids reset to the
        largest int32, and `polling_index` at the next one. If a session is missing, an empty
        batch that is not `ready`, and the same inbox.
    """
    inbox = checked_inbox(inbox)
    micro_batch = inbox.polling_index % inbox.ready.shape[1]
    is_ready = inbox.ready[:, micro_batch] != 0
    is_taken = jnp.broadcast_to(is_ready.all(), is_ready.shape)
    return _consume(inbox, micro_batch, is_taken, num_experts, num_layers, implementation)


def batch_async(
    inbox: Inbox, num_experts: int, *, num_layers: int = 1, implementation: Implementation = None
) -> tuple[Batch, Inbox]:
    """Takes whatever has arrived of one micro-batch, without waiting for the other sessions.

    That is the first micro-batch, cyclically from `polling_index`, that any session has sent.
    Arguments and results are those of `batch_polled`, but only ready sessions are consumed.
    """
    inbox = checked_inbox(inbox)
    count = inbox.ready.shape[1]
    is_ready = inbox.ready != 0
    in_turn = (inbox.polling_index % count + jnp.arange(count, dtype=jnp.int32)) % count
    micro_batch = in_turn[jnp.argmax(is_ready.any(0)[in_turn])]
    is_taken = is_ready[:, micro_batch]
    return _consume(inbox, micro_batch, is_taken, num_experts, num_layers, implementation)


def batch_scheduled(
    inbox: Inbox,
    schedule: Schedule,
    num_experts: int,
    *,
    num_layers: int = 1,
    implementation: Implementation = None,
) -> tuple[Batch, Inbox]:
    """Takes the micro-batches that a scheduler has picked; an expert's rows follow its order.

    Only the inbox's tokens are read. Its flags and ids are the scheduler's to reset, so it comes
    back unchanged. A row of the schedule that names no micro-batch of the inbox is masked. The
    other arguments are those of `batch_polled`.
    """
    inbox = checked_inbox(inbox)
    schedule = checked_schedule(schedule, inbox)
    num_sessions, num_micro_batches = inbox.ready.shape
    is_taken = (
        (jnp.arange(num_sessions) < schedule.out_num)
        & _is_below(schedule.session_ids, num_sessions)
        & _is_below(schedule.micro_batch_ids, num_micro_batches)
    )
    return _batch(inbox, schedule, is_taken, num_experts, num_layers, implementation), inbox


def _consume(
    inbox: Inbox,
    micro_batch: Int[Array, ""],
    is_taken: Bool[Array, " A"],
    num_experts: int,
    num_layers: int,
    implementation: Implementation,
) -> tuple[Batch, Inbox]:
    """Batches one micro-batch of some sessions, and frees their places."""
    num_sessions, num_micro_batches = inbox.ready.shape
    schedule = Schedule(
        session_ids=jnp.arange(num_sessions, dtype=jnp.int32),
        micro_batch_ids=jnp.full(num_sessions, micro_batch),
        layer_ids=inbox.layer_ids[:, micro_batch],
        expert_ids=inbox.expert_ids[:, micro_batch],
        out_num=jnp.int32(num_sessions),
    )
    batch = _batch(inbox, schedule, is_taken, num_experts, num_layers, implementation)
    is_freed = is_taken[:, None] & (jnp.arange(num_micro_batches) == micro_batch)
    following = (micro_batch + 1) % num_micro_batches
    return batch, dataclasses.replace(
        inbox,
        ready=jnp.where(is_freed, False, inbox.ready),
        expert_ids=jnp.where(is_freed[..., None, None], NO_EXPERT, inbox.expert_ids),
        polling_index=jnp.where(batch.ready, following, inbox.polling_index),
    )


def _batch(
    inbox: Inbox,
    schedule: Schedule,
    is_taken: Bool[Array, " A"],
    num_experts: int,
    num_layers: int,
    implementation: Implementation,
) -> Batch:
    num_experts = checks.positive("num_experts", num_experts)
    experts = _experts(schedule, is_taken, num_experts, checks.positive("num_layers", num_layers))

    # Dispatching the rows themselves would first copy their micro-batches out of the inbox. So
    # `dispatch` only sorts, and each row then moves once, straight from where it arrived.
    stand_ins = jnp.zeros((experts.size, 1), jnp.float32)
    moved = dispatch(stand_ins, experts.reshape(-1, 1), num_experts, implementation=implementation)
    return _gather(inbox.tokens, schedule, moved.positions[:, 0], moved.group_sizes, is_taken)


@jax.jit  # Run op by op, it would pass over the whole inbox several times.
def _gather(
    tokens: Float[Array, "A M BS S H"] | QArray,
    schedule: Schedule,
    positions: Int[Array, " Y"],
    group_sizes: Int[Array, " E"],
    is_taken: Bool[Array, " A"],
) -> Batch:
    """Moves each of the schedule's slots to its position, unless that is -1."""
    entry, token, slot = jnp.indices(schedule.expert_ids.shape, jnp.int32).reshape(3, -1)
    origins = jnp.stack(
        [schedule.session_ids[entry], schedule.micro_batch_ids[entry], token, slot], axis=1
    )
    origins = (
        jnp.zeros_like(origins).at[positions].set(origins, mode="drop", wrap_negative_indices=False)
    )
    session, micro_batch, token, slot = origin = tuple(origins.T)
    sources = jnp.ravel_multi_index(origin, tokens.shape[:-1], mode="clip")
    count = group_sizes.sum(dtype=jnp.int32)
    is_filled = jnp.arange(len(positions)) < count
    rows = jax.tree.map(lambda leaf: _copy_rows(leaf, sources, is_filled), tokens)

    y, scales, group_size = rows, None, None
    if isinstance(rows, QArray):
        y, group_size = rows.codes, rows.group_size
        scales = rows.scales if group_size else rows.scales[:, 0]
    return Batch(
        y=y,
        group_list=_group_list(group_sizes),
        session_ids=session,
        micro_batch_ids=micro_batch,
        token_ids=token,
        expert_offsets=slot,
        dynamic_scale=scales,
        actual_token_num=count,
        ready=is_taken.any(),
        group_sizes=group_sizes,
        group_size=group_size,
    )


def _experts(
    schedule: Schedule, is_taken: Bool[Array, " A"], num_experts: int, num_layers: int
) -> Int[Array, "A BS S"]:
    """Each slot's expert among those of all layers, or -1."""
    if num_experts % num_layers:
        raise ValueError(f"num_layers={num_layers} must divide num_experts={num_experts}")
    per_layer = num_experts // num_layers
    layers = schedule.layer_ids if num_layers > 1 else jnp.zeros_like(schedule.layer_ids)
    is_taken &= _is_below(layers, num_layers)
    is_valid = is_taken[:, None, None] & _is_below(schedule.expert_ids, per_layer)
    return jnp.where(is_valid, layers[:, None, None] * per_layer + schedule.expert_ids, -1)


def _group_list(group_sizes: Int[Array, " E"]) -> Int[Array, "E 2"]:
    has_rows = group_sizes > 0
    places = jnp.where(has_rows, jnp.cumsum(has_rows) - 1, len(group_sizes))
    pairs = jnp.stack([jnp.arange(len(group_sizes), dtype=jnp.int32), group_sizes], axis=1)
    return jnp.zeros_like(pairs).at[places].set(pairs, mode="drop")


def _is_below(ids: Int[Array, "..."], limit: int) -> Bool[Array, "..."]:
    return (ids >= 0) & (ids < limit)


def _take_rows(x: Array, sources: Int[Array, " Y"], is_filled: Bool[Array, " Y"]) -> Array:
    rows = jnp.take(x.reshape(-1, x.shape[-1]), sources, axis=0, mode="clip")
    return jnp.where(is_filled[:, None], rows, 0)


@jax.custom_jvp
def _copy_rows(x: Array, sources: Int[Array, " Y"], is_filled: Bool[Array, " Y"]) -> Array:
    """`_take_rows` on the bits: XLA:CPU moves bfloat16 through float32, which changes NaNs."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(_take_rows(bits, sources, is_filled), x.dtype)


_copy_rows.defjvps(lambda tangent, _, x, *where: _take_rows(tangent, *where), None, None)

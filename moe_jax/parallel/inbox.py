"""What an FFN worker has received, and what a scheduler has picked from it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.ops import checks
from moe_jax.quant import QArray

NO_EXPERT = 2**31 - 1  # The id of a slot that is empty, or has been consumed.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Inbox:
    """Room on an FFN worker for M micro-batches from each of A attention workers, or sessions.

    A micro-batch has BS tokens, and a token has S slots: its routed experts, then the shared one.

    Attributes:
        tokens: a row for each slot: floats, or an int8 QArray quantized along the last axis.
        ready: whether a session's micro-batch has arrived and is still to be taken.
        layer_ids: the layer that it is for.
        expert_ids: each slot's expert, numbered within this worker and layer. Any other value
            masks the slot, whose row may then hold anything.
        polling_index: the micro-batch to look at next, counted modulo M.
    """

    tokens: Float[Array, "A M BS S H"] | QArray
    ready: Bool[Array, "A M"]
    layer_ids: Int[Array, "A M"]
    expert_ids: Int[Array, "A M BS S"]
    polling_index: Int[Array, ""]

    @classmethod
    def empty(
        cls,
        num_sessions: int,
        num_micro_batches: int,
        batch_size: int,
        num_slots: int,
        hidden: int,
        dtype: DTypeLike,
        *,
        group_size: int | None = None,
    ) -> "Inbox":
        """An inbox in which nothing has arrived.

        Args:
            num_sessions: A.
            num_micro_batches: M.
            batch_size: BS.
            num_slots: S.
            hidden: H.
            dtype: float32, bfloat16, float16, or int8 for a QArray.
            group_size: for int8, how many columns share a scale; None for a whole row.
        """
        slots = (
            checks.positive("num_sessions", num_sessions),
            checks.positive("num_micro_batches", num_micro_batches),
            checks.positive("batch_size", batch_size),
            checks.positive("num_slots", num_slots),
        )
        hidden = checks.positive("hidden", hidden)
        group_size = checks.optional_positive("group_size", group_size)
        tokens: Array | QArray
        if jnp.dtype(dtype) == jnp.int8:
            scales = jnp.zeros((*slots, -(-hidden // (group_size or hidden))), jnp.float32)
            tokens = QArray(jnp.zeros((*slots, hidden), jnp.int8), scales, "int8", -1, group_size)
        elif group_size is not None:
            raise ValueError(f"group_size={group_size} needs dtype int8, got {jnp.dtype(dtype)}")
        else:
            tokens = jnp.zeros((*slots, hidden), checks.float_dtype("dtype, unless int8,", dtype))
        return cls(
            tokens,
            ready=jnp.zeros(slots[:2], jnp.bool_),
            layer_ids=jnp.zeros(slots[:2], jnp.int32),
            expert_ids=jnp.full(slots, NO_EXPERT, jnp.int32),
            polling_index=jnp.zeros((), jnp.int32),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """Up to A micro-batches of an inbox that a scheduler has picked, one in each row.

    Attributes:
        session_ids: whose micro-batch each row is.
        micro_batch_ids: which of that session's it is.
        layer_ids: the layer that it is for.
        expert_ids: its slots' experts, as in `Inbox`.
        out_num: how many rows count. The rest may hold anything.
    """

    session_ids: Int[Array, " A"]
    micro_batch_ids: Int[Array, " A"]
    layer_ids: Int[Array, " A"]
    expert_ids: Int[Array, "A BS S"]
    out_num: Int[Array, ""]


def checked_inbox(inbox: Any) -> Inbox:
    """The inbox with JAX arrays that agree in shape. Flags may be integers, and stay so."""
    checks.instance("inbox", inbox, Inbox)
    tokens = checks.rows("inbox.tokens", inbox.tokens)
    if isinstance(tokens, QArray) and (tokens.kind, tokens.layout) != ("int8", "plain"):
        raise ValueError(
            f"inbox.tokens must be floats or unpacked int8, got {tokens.layout} {tokens.kind}"
        )
    inbox = Inbox(
        tokens,
        checks.array("inbox.ready", inbox.ready),
        checks.integers("inbox.layer_ids", inbox.layer_ids),
        checks.integers("inbox.expert_ids", inbox.expert_ids),
        checks.integers("inbox.polling_index", inbox.polling_index),
    )
    # The shape check lets an axis named M be empty, and an inbox's must not be.
    checks.shapes(
        tokens=(tokens, "A micro_batches BS S H"),
        ready=(inbox.ready, "A micro_batches"),
        layer_ids=(inbox.layer_ids, "A micro_batches"),
        expert_ids=(inbox.expert_ids, "A micro_batches BS S"),
        polling_index=(inbox.polling_index, ""),
    )
    checks.indexable("the inbox's number of slots", inbox.expert_ids.size)
    return inbox


def checked_schedule(schedule: Any, inbox: Inbox) -> Schedule:
    """The schedule with int32 arrays that fit a checked inbox."""
    checks.instance("schedule", schedule, Schedule)
    schedule = Schedule(
        **{name: checks.integers(f"schedule.{name}", ids) for name, ids in vars(schedule).items()}
    )
    checks.shapes(
        inbox=(inbox.expert_ids, "A M BS S"),
        session_ids=(schedule.session_ids, "A"),
        micro_batch_ids=(schedule.micro_batch_ids, "A"),
        layer_ids=(schedule.layer_ids, "A"),
        expert_ids=(schedule.expert_ids, "A BS S"),
        out_num=(schedule.out_num, ""),
    )
    return schedule

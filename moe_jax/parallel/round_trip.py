"""A token's way to its experts' workers and back, as pure functions around the batching.

In order: `send`, `deliver`, a `batch_*` function, `run_experts`, `return_rows`, `combine_slots`.
None of them moves data between devices; `workers.call_workers` does.
"""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax import quant
from moe_jax.ops import Implementation, checks, grouped_matmul
from moe_jax.parallel.batching import Batch
from moe_jax.parallel.inbox import NO_EXPERT, Inbox, checked_inbox
from moe_jax.parallel.placement import Placement
from moe_jax.quant import QArray, Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Message:
    """One micro-batch on its way to the FFN workers. A token is in it once, not once for each slot.

    Attributes:
        tokens: floats, or an int8 QArray.
        workers: the worker that each slot is for; -1 for a slot that goes nowhere.
        expert_ids: the slot's expert, numbered within that worker.
    """

    tokens: Float[Array, "BS H"] | QArray
    workers: Int[Array, "BS S"]
    expert_ids: Int[Array, "BS S"]


def send(
    x: Float[Array, "BS H"],
    experts: Int[Array, "BS K"],
    placement: Placement,
    session: ArrayLike,
    *,
    shared: bool = True,
    mask: Bool[Array, " BS"] | None = None,
    quantize: Literal["int8"] | None = None,
    group_size: int | None = None,
) -> Message:
    """Addresses each slot of each token to a worker.

    >>> message = send(jnp.ones((1, 8)), jnp.array([[2, 0]]), Placement.even(4, 2), 0)
    >>> message.workers.tolist(), message.expert_ids.tolist()
    ([[1, 0, 1]], [[0, 0, 1]])

    Args:
        x: the tokens.
        experts: from `route`. An id that is no routed expert's goes nowhere.
        placement: where the experts are.
        session: the sender's number. Of an expert's c replicas it takes number `session` mod c.
        shared: whether the placement's last expert is the shared one, which gets a last slot.
        mask: false for padding, whose slots all go nowhere.
        quantize: "int8" quantizes the tokens. With the experts' `activation_group` as `group_size`,
            int8 and int4 experts lose nothing by it, since they would do the same.
        group_size: how many columns then share a scale; None for a whole row.
    """
    checks.instance("placement", placement, Placement)
    x, experts = checks.floats("x", x), checks.integers("experts", experts)
    session = checks.integers("session", session)
    mask = None if mask is None else checks.array("mask", mask).astype(bool)
    checks.shapes(x=(x, "BS H"), experts=(experts, "BS K"), mask=(mask, "BS"))
    checks.shapes(session=(session, ""))
    checks.one_of("quantize", quantize, ("int8", None))
    if group_size is not None and not quantize:
        raise ValueError(f"group_size={group_size!r} needs quantize='int8'")

    if shared:
        last = placement.num_experts - 1
        routed = jnp.where(experts < last, experts, -1)
        experts = jnp.pad(routed, ((0, 0), (0, 1)), constant_values=last)
    if mask is not None:
        experts = jnp.where(mask[:, None], experts, -1)
    tokens = quant.quantize(x, quantize, axis=-1, group_size=group_size) if quantize else x
    return Message(tokens, *placement.locate(experts, session))


def deliver(
    inbox: Inbox,
    message: Message,
    *,
    worker: ArrayLike,
    session: ArrayLike,
    micro_batch: ArrayLike = 0,
    layer: ArrayLike = 0,
) -> Inbox:
    """Puts a message in `worker`'s inbox and marks it ready. Other workers' slots are masked.

    Every worker needs every message, even one with nothing for it, or `batch_polled` would wait.
    It replaces what was at [session, micro_batch]. If the inbox has no such place, a number known
    at trace time is an error, and a traced one delivers nothing.
    """
    inbox = checked_inbox(inbox)
    checks.instance("message", message, Message)
    checks.shapes(
        inbox=(inbox.tokens, "A M BS S H"),
        **{
            "message.tokens": (message.tokens, "BS H"),
            "message.workers": (message.workers, "BS S"),
        },
    )
    if (held := _describe(inbox.tokens)) != (sent := _describe(message.tokens)):
        raise ValueError(f"the inbox holds {held} tokens, but the message has {sent}")
    place = (
        _index("session", session, inbox.ready.shape[0]),
        _index("micro_batch", micro_batch, inbox.ready.shape[1]),
    )

    def put(field: Array, value: Any) -> Array:
        return field.at[place].set(value, mode="drop", wrap_negative_indices=False)

    tokens = jax.tree.map(lambda all_, new: put(all_, new[:, None]), inbox.tokens, message.tokens)
    expert_ids = jnp.where(message.workers == worker, message.expert_ids, NO_EXPERT)
    return dataclasses.replace(
        inbox,
        tokens=tokens,
        ready=put(inbox.ready, True),
        layer_ids=put(inbox.layer_ids, checks.integers("layer", layer)),
        expert_ids=put(inbox.expert_ids, expert_ids),
    )


def run_experts(
    batch: Batch,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    activation_group: int | None = None,
    out_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
) -> Float[Array, "Y H"]:
    """Runs each row through its expert, unweighted. Rows past the count come out as zeros.

    The weights are this worker's, by local id, and otherwise as in `moe_ffn`. For a batch of
    several layers, they are those layers' end to end. Int8 rows keep the groups they were sent in.
    """
    checks.instance("batch", batch, Batch)
    gate, up = checks.weight("gate", gate), checks.weight("up", up)
    down = checks.weight("down", down)
    checks.shapes(
        **{"batch.y": (batch.y, "Y H"), "batch.group_sizes": (batch.group_sizes, "E")},
        gate=(gate, "E H F"),
        up=(up, "E H F"),
        down=(down, "E F H"),
    )
    multiply = functools.partial(
        grouped_matmul, group_sizes=batch.group_sizes, implementation=implementation
    )
    rows = batch.rows
    group = None if isinstance(rows, QArray) else activation_group
    gated, raised = (
        multiply(rows, w, activation_group=group, out_dtype=jnp.float32) for w in (gate, up)
    )
    hidden = jax.nn.silu(gated) * raised

    def project(hidden: Array) -> Array:
        return multiply(hidden, down, activation_group=activation_group, out_dtype=out_dtype)

    if isinstance(down, QArray) or down.dtype != jnp.bfloat16:
        return project(hidden)
    # As in `moe_ffn`: an accelerator's matrix units need 16-bit operands.
    return lax.platform_dependent(
        hidden, cpu=project, default=lambda hidden: project(hidden.astype(jnp.bfloat16))
    )


def return_rows(
    slots: Float[Array, "A M BS S H"], batch: Batch, y: Float[Array, "Y H"]
) -> Float[Array, "A M BS S H"]:
    """Writes each row of `y` to the [session, micro-batch, token, slot] that it came from.

    Other places keep their values, so several workers' rows can go into one array in any order.
    """
    checks.instance("batch", batch, Batch)
    slots, y = checks.floats("slots", slots), checks.floats("y", y)
    checks.shapes(slots=(slots, "A M BS S H"), y=(y, "Y H"), batch=(batch.token_ids, "Y"))
    if (room := slots[:, 0, :, :, 0].size) != len(y):
        raise ValueError(
            f"slots must have the inbox's shape, with A * BS * S = {len(y)}, "
            f"got {slots.shape}, which gives {room}"
        )
    sessions = jnp.where(jnp.arange(len(y)) < batch.actual_token_num, batch.session_ids, len(slots))
    origin = (sessions, batch.micro_batch_ids, batch.token_ids, batch.expert_offsets)
    return slots.at[origin].set(y.astype(slots.dtype), mode="drop")


def combine_slots(
    slots: Float[Array, "BS S H"], message: Message, weights: Float[Array, "BS K"]
) -> Float[Array, "BS H"]:
    """Sums each token's routed slots by their weights, and the shared one as it is, in float32.

    A slot that `message` sent nowhere adds nothing, even if it or its weight is NaN.
    """
    checks.instance("message", message, Message)
    slots, weights = checks.floats("slots", slots), checks.floats("weights", weights)
    sizes = checks.shapes(
        message=(message.workers, "BS S"), slots=(slots, "BS S H"), weights=(weights, "BS K")
    )
    if (num_shared := sizes["S"] - sizes["K"]) not in (0, 1):
        raise ValueError(
            f"weights must have a column for each of {sizes['S']} slots, or for all but the "
            f"shared one, got shape {weights.shape}"
        )
    weights = jnp.pad(weights.astype(jnp.float32), ((0, 0), (0, num_shared)), constant_values=1)
    was_sent = message.workers >= 0
    slots = jnp.where(was_sent[..., None], slots.astype(jnp.float32), 0)
    return jnp.sum(jnp.where(was_sent, weights, 0)[..., None] * slots, axis=1)


def _describe(tokens: Array | QArray) -> str:
    if isinstance(tokens, QArray):
        return f"{tokens.kind} (group_size={tokens.group_size})"
    return tokens.dtype.name


def _index(name: str, value: Any, size: int) -> Array:
    index = checks.integers(name, value)
    checks.shapes(**{name: (index, "")})
    if not isinstance(value, jax.core.Tracer) and not 0 <= int(value) < size:
        raise ValueError(f"{name} must be from 0 to {size - 1} in this inbox, got {value}")
    return index

"""Carries tokens to the FFN workers that hold their experts, and the workers' sums back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from moe_jax import ops, quant
from moe_jax.ops import Routing, checks
from moe_jax.ops.core.target import Hints
from moe_jax.parallel import round_trip
from moe_jax.parallel.exchange import STATIC, Experts
from moe_jax.parallel.expert_parallel import as_one_array
from moe_jax.parallel.placement import Placement
from moe_jax.parallel.ragged import all_to_all
from moe_jax.parallel.round_trip import Message
from moe_jax.parallel.sides import AXIS
from moe_jax.quant import QArray


def _unchanged(state: PyTree) -> PyTree:
    return state


def call_workers(
    message: Message,
    weights: Float[Array, "BS K"],
    answer: Callable[[Message, Float[Array, "A BS K"]], Float[Array, "A BS H"]],
    *,
    axis: str,
    num_sessions: int,
    state: PyTree = None,
    during_send: Callable[[PyTree], PyTree] = _unchanged,
    during_return: Callable[[PyTree], PyTree] = _unchanged,
) -> tuple[Float[Array, "BS H"], PyTree]:
    """Sends each token to the workers that hold its experts, and sums the rows that they return.

    Every device calls it, inside `shard_map`. No token is dropped, however skewed the routing.

    Args:
        message: from `send`. A worker's is ignored.
        weights: the routing's, which travel with it.
        answer: runs on the workers alone. It gets every session's message and weights, stacked,
            with -1 for other workers' slots and zeros for the tokens that did not come. It returns
            this worker's share of each token's sum.
        axis: the mesh axis that has the sessions first, and then the workers.
        num_sessions: A.
        state: of other work, such as another micro-batch's attention.
        during_send: runs on the sessions alone while the tokens travel, and returns the next state,
            of the same shapes.
        during_return: likewise, while the sums travel.

    Returns:
        On a session, each token's sum in float32; NaN if it was for a worker that `axis` lacks.
        On a worker, zeros. And the last state.
    """
    checks.instance("message", message, Message)
    weights = checks.floats("weights", weights)
    checks.shapes(
        tokens=(message.tokens, "BS H"),
        message=(message.workers, "BS S"),
        weights=(weights, "BS K"),
    )
    sessions, devices = checks.positive("num_sessions", num_sessions), lax.axis_size(axis)
    if (workers := devices - sessions) < 1:
        raise ValueError(
            f"num_sessions={sessions} leaves no worker among the {devices} devices of {axis!r}"
        )
    me, (size, hidden) = lax.axis_index(axis), message.tokens.shape
    outward, total = (range(sessions), range(sessions, devices)), sessions * size

    with jax.named_scope("plan"):
        # The routing is tiny beside the tokens. With all of it, a device knows every count.
        routing = (message.workers, message.expert_ids, weights)
        holders, expert_ids, weights = (lax.all_gather(a, axis)[:sessions] for a in routing)
        visits = (holders[..., None] == jnp.arange(workers)).any(axis=2)
        counts = jnp.pad(visits.sum(axis=1, dtype=jnp.int32), ((0, workers), (sessions, 0)))
        destinations = jnp.where(visits[me] & (me < sessions), jnp.arange(workers), workers)
        destinations = jnp.sort(destinations)[:, : holders.shape[2]]
        outgoing = ops.dispatch(message.tokens, destinations, workers)

    @jax.named_scope("send")
    def send(rows: Any) -> Any:
        def trade(rows: Array) -> Array:
            return all_to_all(rows, counts, (axis,), size, destinations.size, total, outward)

        return as_one_array(trade, rows) if isinstance(rows, QArray) else trade(rows)

    @jax.named_scope("return")
    def send_back(sums: Array, counts: Array) -> Array:
        return all_to_all(sums, counts.T, (axis,), size, total, destinations.size, outward[::-1])

    @jax.jit
    def work(rows: Any) -> Array:
        is_here = holders == me - sessions
        has_come = is_here.any(axis=2)
        places = jnp.where(has_come, jnp.cumsum(has_come).reshape(sessions, size) - 1, total)
        tokens = jax.tree.map(lambda leaf: leaf.at[places].get(mode="fill", fill_value=0), rows)
        ids = (jnp.where(is_here, each, -1) for each in (holders, expert_ids))
        sums = checks.floats("answer's result", answer(Message(tokens, *ids), weights))
        checks.shapes(tokens=(tokens, "A BS H"), **{"answer's result": (sums, "A BS H")})
        (arrivals,) = jnp.nonzero(has_come.ravel(), size=total, fill_value=total)
        return sums.reshape(total, hidden).at[arrivals].get(mode="fill", fill_value=0)

    def rest(rows: Any) -> Array:
        return jnp.zeros_like(work.eval_shape(rows))

    # Both schedules are traced, and `jit` lets them share that work.
    is_session, first, second = me < sessions, jax.jit(during_send), jax.jit(during_return)

    def beside_collectives(rows: Any, state: PyTree) -> tuple[Array, PyTree]:
        """The barriers leave XLA no other place for the sessions' work."""
        rows, state = send(rows), lax.cond(is_session, first, _unchanged, state)
        rows, state = lax.optimization_barrier((rows, state))
        sums = lax.cond(is_session, rest, work, rows)
        sums, sizes, state = lax.optimization_barrier((sums, counts, state))
        sums, state = send_back(sums, sizes), lax.cond(is_session, second, _unchanged, state)
        return lax.optimization_barrier((sums, state))

    def between_collectives(rows: Any, state: PyTree) -> tuple[Array, PyTree]:
        """A CPU's schedule ignores barriers. In one conditional, both sides work at once."""
        sums, state = lax.cond(
            is_session,
            lambda rows, state: (rest(rows), second(first(state))),
            lambda rows, state: (work(rows), state),
            send(rows),
            state,
        )
        return send_back(sums, counts), state

    operands = lax.optimization_barrier((outgoing.rows, state))
    sums, state = lax.platform_dependent(
        *operands, cpu=between_collectives, default=beside_collectives
    )
    y = ops.combine(sums.astype(jnp.float32), outgoing, jnp.ones(destinations.shape, jnp.float32))
    is_lost = (message.workers >= workers).any(axis=1, keepdims=True) & is_session
    return jnp.where(is_lost, jnp.nan, y), state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FFNWorkers:
    """Gives the message and the weights for `call_workers`, on a mesh of two `Sides`.

    Attributes:
        activation_group: that of quantized experts, whose tokens then travel as int8.
    """

    placement: Placement
    activation_group: int | None = dataclasses.field(metadata=STATIC)

    def __call__(self, x: Array, routing: Routing, experts: Any) -> tuple[Message, Array]:
        group, session = self.activation_group, lax.axis_index(AXIS)
        wire: dict[str, Any] = {"quantize": "int8", "group_size": group} if group else {}
        message = round_trip.send(x, routing.experts, self.placement, session, shared=False, **wire)
        return message, routing.weights


def answer_with(
    experts: Experts, messages: Message, weights: Float[Array, "A BS K"], *, is_cpu: bool
) -> Float[Array, "A BS H"]:
    """An `answer` for `call_workers`. Only an accelerator's products need 16-bit tokens."""
    x = messages.tokens
    if isinstance(x, QArray):
        x = quant.dequantize(x, jnp.float32)  # An integer product gets the same codes again.
    elif is_cpu:
        x = x.astype(jnp.float32)
    rows, ids, weights = (a.reshape(-1, a.shape[-1]) for a in (x, messages.expert_ids, weights))
    workers = lax.axis_size(AXIS) - len(x)
    hints = Hints(occupancy=1 / workers, weights_are_arguments=False)  # It runs in a branch.
    return experts(rows, Routing(ids, weights), hints).reshape(x.shape)

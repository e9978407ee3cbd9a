"""The exchange with experts on devices of their own: the message, and a worker's answer to it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.ops import Routing
from moe_jax.parallel import round_trip
from moe_jax.parallel.batching import batch_polled
from moe_jax.parallel.exchange import STATIC
from moe_jax.parallel.inbox import Inbox
from moe_jax.parallel.placement import Placement
from moe_jax.parallel.round_trip import Message
from moe_jax.parallel.sides import own_rank
from moe_jax.quant import QArray, Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FFNWorkers:
    """Gives a message for the workers. The sum of their `answer`s is the experts' result.

    Attributes:
        ranks: of this process's attention devices.
        activation_group: that of quantized experts, whose tokens then travel as int8.
    """

    placement: Placement
    ranks: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    activation_group: int | None = dataclasses.field(metadata=STATIC)

    def __call__(self, x: Array, routing: Routing, experts: Any) -> tuple[Message, Array]:
        return request(x, routing, self.placement, own_rank(self.ranks), self.activation_group)


def request(
    x: Array, routing: Routing, placement: Placement, session: Any, group: int | None
) -> tuple[Message, Float[Array, "T K"]]:
    wire: dict[str, Any] = {"quantize": "int8", "group_size": group} if group else {}
    message = round_trip.send(x, routing.experts, placement, session, shared=False, **wire)
    return message, routing.weights


def answer(
    experts: tuple[Weight, Weight, Weight],
    requests: tuple[Message, Float[Array, "A T K"]],
    worker: Array,
    activation_group: int | None,
) -> Float[Array, "A T H"]:
    """This worker's share of each token's sum: one row, not one for each slot."""
    messages, weights = requests
    (sessions, tokens, top_k), hidden = weights.shape, messages.tokens.shape[-1]
    dtype = jnp.int8 if isinstance(messages.tokens, QArray) else messages.tokens.dtype
    inbox = Inbox.empty(sessions, 1, tokens, top_k, hidden, dtype, group_size=activation_group)

    def deliver(inbox: Inbox, sent: tuple[Array, Message]) -> tuple[Inbox, None]:
        return round_trip.deliver(inbox, sent[1], worker=worker, session=sent[0]), None

    inbox, _ = lax.scan(deliver, inbox, (jnp.arange(sessions), messages))
    batch, _ = batch_polled(inbox, experts[0].shape[0])
    y = round_trip.run_experts(batch, *experts, activation_group=activation_group)
    slots = round_trip.return_rows(jnp.zeros(inbox.tokens.shape, jnp.float32), batch, y)
    return jax.vmap(round_trip.combine_slots)(slots[:, 0], messages, weights)

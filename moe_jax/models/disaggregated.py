"""A decoder whose routed experts are on one set of devices, and all the rest on another."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from moe_jax.models.decoder import Block, Decoder
from moe_jax.nn import MoE
from moe_jax.nn.paging import StepPlan, plan_step
from moe_jax.ops.core import tuning
from moe_jax.ops.float16 import activation_dtype
from moe_jax.parallel import round_trip
from moe_jax.parallel.batching import batch_polled
from moe_jax.parallel.inbox import Inbox
from moe_jax.parallel.placement import Placement
from moe_jax.parallel.round_trip import Message
from moe_jax.parallel.sides import SPLIT, WHOLE, Side, Sides, interleave
from moe_jax.quant import QArray, Weight

Experts = tuple[Weight, Weight, Weight]


class DisaggregatedDecoder:
    """Steps micro-batches through the layers. Each attention device has sequences of its own.

    Args:
        model: copied on this process's attention devices, with None for the routed experts.
        experts: (gate, up, down) of each MoE layer, as arrays of the FFN side.
        placements: of each MoE layer.
        activation_group: that of quantized experts, whose tokens then travel as int8.
    """

    def __init__(
        self,
        model: Decoder,
        experts: Sequence[Experts],
        sides: Sides,
        placements: Sequence[Placement],
        activation_group: int | None,
    ):
        self.model, self.experts, self.sides = model, experts, sides
        self._group = activation_group
        self._placements = [sides.attention.replicate(placement) for placement in placements]
        self._sessions, self._workers = map(_ranks, (sides.attention, sides.ffn))
        self._ends = _Flat.of(_without(model, "blocks"))
        # Apart from its FFN, a dense layer is like the others, and shares their attention program.
        self._attentions = [_Flat.of(_without(block, "ffn")) for block in model.blocks]
        self._ffns = [_Flat.of(_without(block, "attention")) for block in model.blocks]
        self._shapes = functools.cache(self._wire_shapes)

    def init_cache(
        self, num_pages: int, page_size: int, *, quantize: Literal["int8"] | None = None
    ) -> list[PyTree]:
        """An empty cache for one micro-batch, with `num_pages` on each attention device."""
        init = self._attention(
            _init_cache, num_pages=num_pages, page_size=page_size, quantize=quantize
        )
        return [init(block, self._sessions) for block in self._attentions]

    def step(
        self,
        inputs: Sequence[Sequence[Any]],
        caches: Sequence[list[PyTree]],
        finish: Callable[[Array, Any], Array],
    ) -> list[Array | None]:
        """`Decoder.step` for each micro-batch on each attention device.

        Args:
            inputs: [micro-batch][attention device], all of one shape: named tuples that have
                `tokens`, `block_table`, `kv_lens`, `q_lens` and `logits_at`.
            caches: one for each micro-batch. They are updated in place.
            finish: turns one device's logits and inputs into its result, on that device.

        Returns:
            Each micro-batch's results, as an array of the attention side.
        """
        side = self.sides.attention
        micro_batches = [
            self._attention_side(side.put([each[rank] for rank in side.ranks]), cache, finish)
            for each, cache in zip(inputs, caches, strict=True)
        ]
        serve = _program(self.sides.ffn, _serve, activation_group=self._group)
        layers = [functools.partial(serve, (), weights, self._workers) for weights in self.experts]
        message, reply = self._shapes(len(inputs[0][0].tokens))
        exchange = functools.partial(self.sides.exchange, message=message, reply=reply)
        return interleave(micro_batches, layers, exchange)

    def _attention_side(
        self, inputs: Any, cache: list[PyTree], finish: Callable[[Array, Any], Array]
    ) -> Generator[Any, Any, None]:
        """One micro-batch's way through the model, which pauses wherever it needs the experts."""
        if inputs is None:  # This process has only FFN devices, but it joins every exchange.
            for _ in range(len(self.experts) + 1):
                yield None
            return
        x, plan = self._attention(_embed)(self._ends, inputs, cache[0])
        placements = iter(self._placements)
        for layer, is_dense in enumerate(self.model.config.is_dense):
            attend, ffn = self._attention(_attend, donate=1), self._ffns[layer]
            x, cache[layer] = attend(self._attentions[layer], cache[layer], x, plan)
            if is_dense:
                x = self._attention(_dense)(ffn, x)
                continue
            route = self._attention(_route, activation_group=self._group)
            message, shared = route((ffn, next(placements)), x, plan, self._sessions)
            routed = yield message
            x = self._attention(_absorb)(ffn, x, routed, shared)
        yield self._attention(_head, finish=finish)(self._ends, x, plan, inputs)

    def _attention(self, stage: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return _program(self.sides.attention, stage, **options)

    def _wire_shapes(self, num_tokens: int) -> tuple[PyTree, jax.ShapeDtypeStruct]:
        """What an attention device sends, and what each FFN device answers."""
        config = self.model.config
        rows, slots = (num_tokens, config.hidden), (num_tokens, config.moe.top_k)

        def example() -> tuple[Message, Array]:
            x = jnp.zeros(rows, activation_dtype(self.model.dtype))
            experts = jnp.zeros(slots, jnp.int32)
            message = _send(x, experts, Placement.even(1, 1), 0, None, self._group)
            return message, jnp.zeros(slots, jnp.float32)

        return jax.eval_shape(example), jax.ShapeDtypeStruct(rows, jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Flat:
    """A module, flattened once: that runs Python for each part, too slow to do at every call."""

    leaves: list[Array]
    tree: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, module: Any) -> "_Flat":
        return cls(*jax.tree.flatten(module))


def _without(module: Any, attribute: str) -> Any:
    copy = jax.tree.map(lambda leaf: leaf, module)
    setattr(copy, attribute, None)
    return copy


def _ranks(side: Side) -> Array | None:
    return side.put([np.array([rank], np.int32) for rank in side.ranks])


def _program(side: Side, stage: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Runs `stage` on each local device of a side. Its first argument is copied, the rest split."""
    if side.mesh is None:
        return lambda *_: None
    return _jitted(side.mesh, stage, tuning.snapshot(), **options)


@functools.lru_cache(maxsize=64)
def _jitted(
    mesh: jax.sharding.Mesh,
    stage: Callable[..., Any],
    table: tuning.Snapshot,
    donate: int | tuple[()] = (),
    **options: Any,
) -> Callable[..., Any]:
    def is_flat(node: Any) -> bool:
        return isinstance(node, _Flat)

    def on_device(copied: PyTree, split: tuple[Any, ...]) -> Any:
        copied = jax.tree.map(
            lambda node: node.tree.unflatten(node.leaves) if is_flat(node) else node,
            copied,
            is_leaf=is_flat,
        )
        return stage(copied, *split, **options)

    def program(copied: PyTree, *split: PyTree) -> Any:
        return jax.shard_map(
            on_device, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False
        )(copied, split)

    program.__name__ = stage.__name__.lstrip("_")  # As profiles show it.
    return jax.jit(program, donate_argnums=donate, out_shardings=jax.NamedSharding(mesh, SPLIT))


def _init_cache(block: Block, _: Array, **options: Any) -> PyTree:
    return block.init_cache(**options)


def _embed(model: Decoder, inputs: Any, cache: PyTree) -> tuple[Float[Array, "T H"], StepPlan]:
    sequences = (inputs.block_table, inputs.kv_lens, inputs.q_lens)
    plan = plan_step(len(inputs.tokens), cache.pages, *sequences, None, inputs.logits_at)
    return model._embed(jnp.where(plan.is_token, inputs.tokens, 0)), plan


def _attend(block: Block, pages: PyTree, x: Array, plan: StepPlan) -> tuple[Array, PyTree]:
    return block.attend_cached(x, pages, plan)


def _dense(block: Block, x: Array) -> Array:
    return block.feed_forward(x, None)


def _route(
    copied: tuple[Block, Placement],
    x: Array,
    plan: StepPlan,
    session: Array,
    *,
    activation_group: int | None,
) -> tuple[tuple[Message, Array], Array | None]:
    """The shared experts run here: their weights are small, and their tokens need not travel."""
    block, placement = copied
    assert isinstance(block.ffn, MoE)
    rows = block.ffn_norm(x)
    routing = block.ffn.router(rows)
    message = _send(rows, routing.experts, placement, session[0], plan.is_token, activation_group)
    return (message, routing.weights), None if block.ffn.shared is None else block.ffn.shared(rows)


def _send(
    x: Array, experts: Array, placement: Placement, session: Any, mask: Any, group: int | None
) -> Message:
    wire: dict[str, Any] = {"quantize": "int8", "group_size": group} if group else {}
    return round_trip.send(x, experts, placement, session, shared=False, mask=mask, **wire)


def _serve(
    copied: tuple[()],
    experts: Experts,
    worker: Array,
    received: tuple[Message, Float[Array, "A T K"]],
    *,
    activation_group: int | None,
) -> Float[Array, "A T H"]:
    """Answers with this worker's share of each token's sum: one row, not one for each slot."""
    messages, weights = received
    (sessions, tokens, top_k), hidden = weights.shape, messages.tokens.shape[-1]
    dtype = jnp.int8 if isinstance(messages.tokens, QArray) else messages.tokens.dtype
    inbox = Inbox.empty(sessions, 1, tokens, top_k, hidden, dtype, group_size=activation_group)

    def deliver(inbox: Inbox, sent: tuple[Array, Message]) -> tuple[Inbox, None]:
        return round_trip.deliver(inbox, sent[1], worker=worker[0], session=sent[0]), None

    inbox, _ = lax.scan(deliver, inbox, (jnp.arange(sessions), messages))
    batch, _ = batch_polled(inbox, experts[0].shape[0])
    y = round_trip.run_experts(batch, *experts, activation_group=activation_group)
    slots = round_trip.return_rows(jnp.zeros(inbox.tokens.shape, jnp.float32), batch, y)
    return jax.vmap(round_trip.combine_slots)(slots[:, 0], messages, weights)


def _absorb(block: Block, x: Array, routed: Array, shared: Array | None) -> Array:
    y = routed.astype(block.ffn_norm.dtype)
    return block._add(x, y if shared is None else y + shared)


def _head(
    model: Decoder, x: Array, plan: StepPlan, inputs: Any, *, finish: Callable[[Array, Any], Array]
) -> Array:
    return finish(model._step_logits(plan.output_rows(x), plan), inputs)

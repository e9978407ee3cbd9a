"""A decoder whose routed experts are on one set of devices, and all the rest on another."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from moe_jax.models.block import Block
from moe_jax.models.decoder import Decoder
from moe_jax.nn.paging import StepPlan, plan_step
from moe_jax.ops import Routing
from moe_jax.ops.core import tuning
from moe_jax.ops.float16 import activation_dtype
from moe_jax.parallel import workers
from moe_jax.parallel.placement import Placement
from moe_jax.parallel.sides import SPLIT, WHOLE, Side, Sides, interleave, own_rank
from moe_jax.quant import Weight


class DisaggregatedDecoder:
    """Steps micro-batches through the layers. Each attention device has sequences of its own.

    Args:
        model: copied on this process's attention devices. Its MoE layers have an `FFNWorkers`
            exchange in place of routed experts.
        experts: (gate, up, down) of each MoE layer, as arrays of the FFN side.
        activation_group: that of the exchanges.
    """

    def __init__(
        self,
        model: Decoder,
        experts: Sequence[tuple[Weight, ...]],
        sides: Sides,
        activation_group: int | None,
    ):
        self.model, self.experts, self.sides = model, experts, sides
        self._group = activation_group
        self._ends = _Flat.of(_without(model, "blocks"))
        # Apart from its FFN, a dense layer is like the others, and shares their attention program.
        self._attentions = [_Flat.of(_without(block, "ffn")) for block in model.blocks]
        self._ffns = [_Flat.of(_without(block, "attention")) for block in model.blocks]
        self._shapes = functools.cache(self._wire_shapes)

    def init_cache(
        self, num_pages: int, page_size: int, *, quantize: Literal["int8"] | None = None
    ) -> list[PyTree]:
        """An empty cache for one micro-batch, with `num_pages` on each attention device."""
        sizes = {"num_pages": num_pages, "page_size": page_size, "quantize": quantize}
        return list(map(self._attention(Block.init_cache, **sizes), self._attentions))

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
        ffn = self.sides.ffn
        answer = _program(ffn, _answer, ranks=tuple(ffn.ranks), activation_group=self._group)
        layers = [functools.partial(answer, (), weights) for weights in self.experts]
        message, reply = self._shapes(len(inputs[0][0].tokens)) if layers else (None, None)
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
        x, plan, is_token = self._attention(_embed)(self._ends, inputs, cache[0])
        for layer, spec in enumerate(self.model.config.layers):
            attend, ffn = self._attention(Block.attend_cached, donate=1), self._ffns[layer]
            x, cache[layer] = attend(self._attentions[layer], cache[layer], x, plan)
            if spec.moe is None:
                x, _ = self._attention(Block.feed_forward)(ffn, x, None)
                continue
            # Shared experts run here: their weights are small, and their tokens need not travel.
            request, shared = self._attention(Block.start_feed_forward)(ffn, x, is_token)
            routed = yield request
            x = self._attention(Block.finish_feed_forward)(ffn, x, routed, shared)
        yield self._attention(_head, finish=finish)(self._ends, x, plan, inputs)

    def _attention(self, stage: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return _program(self.sides.attention, stage, **options)

    def _wire_shapes(self, num_tokens: int) -> tuple[PyTree, jax.ShapeDtypeStruct]:
        """What an attention device sends, and what each FFN device answers."""
        config = self.model.config
        rows, slots = (num_tokens, config.hidden), (num_tokens, config.moes[0].top_k)

        def example() -> PyTree:
            x = jnp.zeros(rows, activation_dtype(self.model.dtype))
            routing = Routing(jnp.zeros(slots, jnp.int32), jnp.zeros(slots, jnp.float32))
            return workers.request(x, routing, Placement.even(1, 1), 0, self._group)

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
    def on_device(copied: PyTree, split: tuple[Any, ...]) -> Any:
        return stage(copied and copied.tree.unflatten(copied.leaves), *split, **options)

    def program(copied: PyTree, *split: PyTree) -> Any:
        return jax.shard_map(
            on_device, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False
        )(copied, split)

    program.__name__ = stage.__name__.lstrip("_")  # As profiles show it.
    return jax.jit(program, donate_argnums=donate, out_shardings=jax.NamedSharding(mesh, SPLIT))


def _embed(model: Decoder, inputs: Any, cache: PyTree) -> tuple[Array, StepPlan, Array]:
    sequences = (inputs.block_table, inputs.kv_lens, inputs.q_lens)
    plan = plan_step(len(inputs.tokens), cache.pages, *sequences, None, inputs.logits_at)
    return model.embed(inputs.tokens, plan.is_token), plan, plan.is_token


def _answer(
    _: tuple[()], experts: Any, requests: Any, *, ranks: tuple[int, ...], **options: Any
) -> Float[Array, "A T H"]:
    return workers.answer(experts, requests, own_rank(ranks), **options)


def _head(
    model: Decoder, x: Array, plan: StepPlan, inputs: Any, *, finish: Callable[[Array, Any], Array]
) -> Array:
    return finish(model.logits(plan.blank_other_outputs(plan.output_rows(x))), inputs)

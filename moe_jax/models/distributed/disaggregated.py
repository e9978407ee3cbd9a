"""A decoder whose routed experts are on one set of devices, and all the rest on another.

Micro-batches take turns. In a turn, one goes through a layer's attention while the tokens of the
one before go to their experts and back. A GPU runs its programs one after another, so a turn is one
program over both sides, in which each device skips the other side's part.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from moe_jax.models.block import Block
from moe_jax.models.decoder import Decoder
from moe_jax.nn.paging import StepPlan, plan_step
from moe_jax.ops.core import tuning
from moe_jax.parallel.exchange import Experts
from moe_jax.parallel.ragged import compiler_options
from moe_jax.parallel.round_trip import Message
from moe_jax.parallel.sides import AXIS, SPLIT, WHOLE, Sides, block_shapes
from moe_jax.parallel.workers import answer_with, call_workers

# By default, XLA runs nothing beside a ragged collective.
_GPU_OPTIONS = {"xla_gpu_enable_latency_hiding_scheduler": True}


class TwoSidedCache(NamedTuple):
    """One micro-batch's. A turn updates a layer's in place, so the FFN side needs a blank one."""

    layers: list[PyTree]
    blanks: list[PyTree]  # One for each kind of attention.


@dataclasses.dataclass
class _MicroBatch:
    """`inputs` and `plan` are the attention side's. The other arrays span both sides."""

    inputs: Any
    cache: TwoSidedCache
    x: Array
    plan: StepPlan
    wide_plan: StepPlan
    next_layer: int = 0
    indices: Array | None = None  # The latest indexer's, if later layers share them.


class _Waiting(NamedTuple):
    """A micro-batch that has been routed, and needs its experts."""

    x: Array
    request: tuple[Message, Array]
    shared: Array | None


_TurnState = tuple[_Waiting, PyTree, Array | None]  # With the cache, and indices to hand on.


class DisaggregatedDecoder:
    """Steps micro-batches through the layers. Each attention device has sequences of its own.

    Args:
        model: copied on this process's attention devices. Its MoE layers have an `FFNWorkers`
            exchange in place of routed experts.
        experts: of each MoE layer, as arrays of the FFN side.
    """

    def __init__(self, model: Decoder, experts: Sequence[Experts], sides: Sides):
        self.model, self.experts, self.sides = model, experts, sides
        ends = jax.tree.map(lambda leaf: leaf, model)
        ends.blocks = None
        self._ends, self._blocks = _Flat.of(ends), [*map(_Flat.of, model.blocks)]
        specs = model.config.layers
        layers = [layer for layer, spec in enumerate(specs) if spec.moe]
        self._wide_blocks = {layer: sides.widen(self._blocks[layer]) for layer in layers}
        self._wide_experts = dict(zip(layers, map(sides.widen, experts), strict=True))
        self._kinds = list(dict.fromkeys(specs[layer].attention for layer in layers))
        self._sharers = model.config.index_sharers

    def init_cache(
        self, num_pages: int, page_size: int, *, quantize: Literal["int8"] | None = None
    ) -> TwoSidedCache:
        """An empty cache for one micro-batch, with `num_pages` on each attention device."""
        sizes: dict[str, Any] = {"num_pages": num_pages, "page_size": page_size}
        init = functools.partial(Block.init_cache, quantize=quantize, **sizes)
        attentions, ffn = [spec.attention for spec in self.model.config.layers], self.sides.ffn

        def blank(kind: Any) -> PyTree:
            shapes = jax.eval_shape(init, self.model.blocks[attentions.index(kind)])
            zeros = functools.partial(jax.tree.map, lambda a: np.zeros(a.shape, a.dtype))
            return ffn.put(zeros(shapes) for _ in ffn.ranks)

        layers = map(self._attention(Block.init_cache, quantize=quantize, **sizes), self._blocks)
        return TwoSidedCache(list(layers), [*map(blank, self._kinds)])

    def step(
        self,
        inputs: Sequence[Sequence[Any]],
        caches: Sequence[TwoSidedCache],
        finish: Callable[[Array, Any], Array],
    ) -> list[Array | None]:
        """`Decoder.step` for each of two or more micro-batches on each attention device.

        Args:
            inputs: [micro-batch][attention device], all of one shape: named tuples that have
                `tokens`, `block_table`, `kv_lens`, `q_lens` and `logits_at`.
            caches: one for each micro-batch. They are updated in place.
            finish: turns one device's logits and inputs into its result, on that device.

        Returns:
            Each micro-batch's results, as an array of the attention side.
        """
        side = self.sides.attention
        if not side.ranks and not self.experts:
            return [None] * len(inputs)
        batches = [self._embed(*pair) for pair in zip(inputs, caches, strict=True)]
        if self.experts:
            self._take_turns(batches)
        for batch in batches:
            self._run_dense_layers(batch, len(self._blocks))
        head = self._attention(_head, finish=finish)
        return [head(self._ends, side.narrow(b.x), b.plan, b.inputs) for b in batches]

    def _embed(self, lanes: Sequence[Any], cache: TwoSidedCache) -> _MicroBatch:
        side = self.sides.attention
        inputs = side.put(lanes[rank] for rank in side.ranks)
        if side.ranks:
            x, plan = self._attention(_embed)(self._ends, inputs, cache.layers[0])
        else:
            x, plan = _embed_shapes(self._ends, lanes[0], block_shapes(cache.blanks[0]))
        return _MicroBatch(inputs, cache, self.sides.widen(x), plan, self.sides.widen(plan))

    def _run_dense_layers(self, batch: _MicroBatch, until: int) -> None:
        side, caches = self.sides.attention, batch.cache.layers
        for layer in range(batch.next_layer, until):
            block, hands_on = self._blocks[layer], self._hands_on(layer)
            if side.ranks:
                run = self._attention(_dense_layer, donate=1, hands_on=hands_on)
                plan = self._with_indices(batch.plan, layer, side.narrow(batch.indices))
                x, caches[layer], indices = run(block, caches[layer], side.narrow(batch.x), plan)
                batch.x = self.sides.widen(x)
            elif hands_on:  # This process still passes blanks in their place.
                shapes = block_shapes((batch.cache.blanks[0], batch.x))
                indices = _indices_shape(block, *shapes, batch.plan)
            if hands_on:
                batch.indices = None if indices is None else self.sides.widen(indices)
        batch.next_layer = until + 1

    def _hands_on(self, layer: int) -> bool:
        """Whether the layer's indexer chooses for the next layer too."""
        return layer not in self._sharers and layer + 1 in self._sharers

    def _with_indices(self, plan: StepPlan, layer: int, indices: Array | None) -> StepPlan:
        return dataclasses.replace(plan, indices=indices) if layer in self._sharers else plan

    def _take_turns(self, batches: Sequence[_MicroBatch]) -> None:
        """In the first turn no tokens travel.

        The last only brings sums back. Beside that it repeats the attention before it, which writes
        the same cache again, and so needs no program of its own.
        """
        sides, turns = self.sides, list(itertools.product(self._wide_blocks, batches))
        turn_of = functools.cache(functools.partial(turn_program, sides.mesh, len(sides.attention)))
        layer, batch = turns[0]
        waiting = program(sides.mesh, nobody_waiting)(self._wide_blocks[layer], batch.x)
        for before, now in itertools.pairwise([None, *turns, None]):
            experts = self._wide_experts[layer]
            if now:
                layer, batch = now
                self._run_dense_layers(batch, layer)
            kind = self._kinds.index(self.model.config.layers[layer].attention)
            (caches, blanks), earlier = batch.cache, waiting
            block, cache = self._wide_blocks[layer], sides.widen(caches[layer], blanks[kind])
            turn = turn_of(hands_on := self._hands_on(layer))
            plan = self._with_indices(batch.wide_plan, layer, batch.indices)
            cache, waiting, answered, indices = turn(block, cache, batch.x, plan, experts, earlier)
            batch.indices = indices if hands_on else batch.indices
            caches[layer], blanks[kind] = sides.attention.narrow(cache), sides.ffn.narrow(cache)
            if before:
                before[1].x = answered
            # The CPU's runtime deadlocks with dozens of programs queued behind a collective.
            if _platform(sides.mesh) == "cpu":
                earlier.x.block_until_ready()

    def _attention(self, stage: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        if (mesh := self.sides.attention.mesh) is None:
            return lambda *_: None
        return program(mesh, stage, module_spec=WHOLE, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Flat:
    """A module, flattened once: that runs Python for each part, too slow to do at every call."""

    leaves: list[Array]
    tree: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, module: Any) -> "_Flat":
        return cls(*jax.tree.flatten(module))

    @property
    def module(self) -> Any:
        return self.tree.unflatten(self.leaves)


def program(mesh: jax.sharding.Mesh, stage: Callable[..., Any], **options: Any) -> Any:
    """Runs `stage` on each device's blocks. Its first argument is a module, passed as a `_Flat`."""
    return _jitted(mesh, stage, tuning.snapshot(), **options)


@functools.lru_cache(maxsize=64)
def _jitted(
    mesh: jax.sharding.Mesh,
    stage: Callable[..., Any],
    table: tuning.Snapshot,
    module_spec: jax.P = SPLIT,
    donate: int | tuple[()] = (),
    **options: Any,
) -> Any:
    def on_device(flat: _Flat, arrays: tuple[Any, ...]) -> Any:
        return stage(flat.module, *arrays, **options)

    def run(flat: _Flat, *arrays: PyTree) -> Any:
        return jax.shard_map(
            on_device, mesh=mesh, in_specs=(module_spec, SPLIT), out_specs=SPLIT, check_vma=False
        )(flat, arrays)

    run.__name__ = stage.__name__.lstrip("_")  # As profiles show it.
    is_gpu = _platform(mesh) == "gpu"
    return jax.jit(
        run,
        donate_argnums=donate,
        out_shardings=jax.NamedSharding(mesh, SPLIT),
        compiler_options=compiler_options(mesh) | (_GPU_OPTIONS if is_gpu else {}),
    )


def _platform(mesh: jax.sharding.Mesh) -> str:
    return mesh.devices.flat[0].platform


def turn_program(mesh: jax.sharding.Mesh, sessions: int, hands_on: bool = False) -> Any:
    is_cpu = _platform(mesh) == "cpu"
    return program(mesh, _turn, donate=1, sessions=sessions, is_cpu=is_cpu, hands_on=hands_on)


def _turn(
    block: Block,
    cache: PyTree,
    x: Array,
    plan: StepPlan,
    experts: Experts,
    earlier: _Waiting,
    *,
    sessions: int,
    is_cpu: bool,
    hands_on: bool,
) -> tuple[PyTree, _Waiting, Array, Array | None]:
    """Returns the cache, x as it now waits, and the earlier micro-batch with its experts' sum.

    Last come the indices for the next layer, with `hands_on`.
    """

    def attend(state: _TurnState) -> _TurnState:
        x, cache, after = block.attend_cached(state[1], state[0].x, plan)
        return state[0]._replace(x=x), cache, after.indices if hands_on else None

    def route(state: _TurnState) -> _TurnState:
        # Shared experts run here: their weights are small, and their tokens need not travel.
        x = state[0].x
        return _Waiting(x, *block.start_feed_forward(x, plan.is_token)), *state[1:]

    shape = jax.eval_shape(_indices, block, cache, x, plan) if hands_on else None
    routed, (waiting, cache, indices) = call_workers(
        *earlier.request,
        functools.partial(answer_with, experts, is_cpu=is_cpu),
        axis=AXIS,
        num_sessions=sessions,
        state=(nobody_waiting(block, x), cache, jax.tree.map(jnp.zeros_like, shape)),
        during_send=attend,
        during_return=route,
    )
    # This stage has no weights, so it does not matter that the layer may be the next one.
    return cache, waiting, block.finish_feed_forward(earlier.x, routed, earlier.shared), indices


def nobody_waiting(block: Block, x: Array) -> _Waiting:
    """Every slot is for worker -1."""
    shapes = jax.eval_shape(lambda x: block.start_feed_forward(x, None), x)
    return _Waiting(x, *jax.tree.map(lambda a: jnp.full(a.shape, -1, a.dtype), shapes))


def _embed(model: Decoder, inputs: Any, cache: PyTree) -> tuple[Array, StepPlan]:
    sequences = (inputs.block_table, inputs.kv_lens, inputs.q_lens)
    plan = plan_step(len(inputs.tokens), cache.pages, *sequences, None, inputs.logits_at)
    return model.embed(inputs.tokens, plan.is_token), plan


_embed_shapes = jax.jit(lambda flat, *arrays: _embed(flat.module, *arrays)).eval_shape


def _indices(block: Block, any_cache: PyTree, x: Array, plan: StepPlan) -> Array | None:
    """Only their shape is used."""
    num_pages, page_size = any_cache.pages
    return block.attend_cached(block.init_cache(num_pages, page_size, None), x, plan)[2].indices


_indices_shape = jax.jit(lambda flat, *arrays: _indices(flat.module, *arrays)).eval_shape


def _dense_layer(
    block: Block, cache: PyTree, x: Array, plan: StepPlan, *, hands_on: bool
) -> tuple[Array, PyTree, Array | None]:
    x, cache, plan = block.attend_cached(cache, x, plan)
    return block.feed_forward(x, None)[0], cache, plan.indices if hands_on else None


def _head(
    model: Decoder, x: Array, plan: StepPlan, inputs: Any, *, finish: Callable[[Array, Any], Array]
) -> Array:
    return finish(model.logits(plan.blank_other_outputs(plan.output_rows(x))), inputs)

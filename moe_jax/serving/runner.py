"""Runs steps on the devices, and owns the cache that they update in place."""

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.models import memory
from moe_jax.models.decoder import Cache, Decoder
from moe_jax.models.distributed.sharding import Sharding
from moe_jax.ops.core import tuning
from moe_jax.parallel.ragged import compiler_options
from moe_jax.serving.inputs import Shape, draw_tokens
from moe_jax.serving.scheduler import Chunk
from moe_jax.serving.second_pass import Edits, SecondPassInputs, second_pass_program


class Runner(abc.ABC):
    """The devices' side of an engine. A lane is a cache with sequences of its own.

    A cache is any pytree whose arrays have their pages on axis 0, as in a `LayerCache`.
    """

    lanes = 1
    lanes_on_a_device = 1
    step_tokens = 512  # Of one lane.
    has_mtp = False  # Whether pages also hold the multi-token-prediction layer's slots.

    def __init__(self, model: Decoder, page_size: int, quantize_cache: Literal["int8"] | None):
        if quantize_cache is not None:  # Refuses a model that has no such cache.
            jax.eval_shape(lambda: model.init_cache(1, 1, quantize=quantize_cache))
        self.model = model
        self.page_size = page_size
        self.quantize_cache = quantize_cache
        self.num_pages = 0
        self.cache: Any = None
        self._programs: dict[Shape, Any] = {}
        self._second_passes: set[tuple[int, int]] = set()  # Their outputs and draws.
        self._zero_counts: dict[int, Any] = {}  # On the devices, by their number of rows.
        self._drawn: Any = None  # The last step's logits and tokens, on the devices.

    @functools.cached_property
    def page_bytes(self) -> int:
        """Of one page of one lane, on one device."""
        size, quantize = self.page_size, self.quantize_cache
        return memory.cache_bytes(self.model, size, quantize, page_size=size, mtp=self.has_mtp)

    def allocate(self, num_pages: int) -> None:
        """Makes sure of a cache of this size. An interrupted step may have consumed the last."""
        is_lost = self.cache is None or any(a.is_deleted() for a in jax.tree.leaves(self.cache))
        if num_pages == self.num_pages and not is_lost:
            return
        self._resize(num_pages)
        self.cache = self._new_cache()

    def grow(self, num_pages: int) -> None:
        """Adds pages, and keeps what the others hold."""
        (arrays, tree), more = jax.tree.flatten(self.cache), num_pages - self.num_pages
        self._resize(num_pages)
        # An array at a time, so that the old cache and the new are never both in memory.
        for index in range(len(arrays)):
            arrays[index] = self._with_more_pages(arrays[index], more)
        self.cache = jax.tree.unflatten(tree, arrays)

    def _resize(self, num_pages: int) -> None:
        self.cache = None
        if num_pages != self.num_pages:
            self._programs = {}
        self.num_pages = num_pages

    def _with_more_pages(self, pages: Array, count: int) -> Array:
        per_page = pages.sharding.shard_shape(pages.shape)[0] // (self.num_pages - count)
        return _padding(count * per_page, abstract(pages).sharding)(pages).block_until_ready()

    def compile(self, shape: Shape) -> bool:
        """Returns whether there was anything to do."""
        if shape in self._programs:
            return False
        self._programs[shape] = self._compile(shape)
        return True

    def compile_second_pass(self, shape: Shape) -> bool:
        """Likewise, once the step itself is compiled. It runs both on nothing but padding."""
        if (sizes := (shape.outputs, shape.most_draws)) in self._second_passes:
            return False
        self.launch(shape, [[]] * self.lanes)
        jax.block_until_ready(self.second_pass(shape, [[]] * self.lanes))
        self._second_passes.add(sizes)
        return True

    def second_pass(self, shape: Shape, lanes: Sequence[Sequence[Chunk]]) -> Array | np.ndarray:
        """Follows `launch`, whose result it replaces with a row for each output of each lane."""
        rows, size = shape.most_draws, self.model.config.vocab_size
        # Also for other processes' lanes, so that all of them see a constraint fail.
        each = [SecondPassInputs.of(shape, chunks, size) for chunks in lanes]
        edits, counts, scored = zip(*each, strict=True)
        zeros = functools.partial(np.zeros, (rows, size), np.int32)
        if any(own is not None for own in counts):
            on_devices = self._put([zeros() if own is None else own for own in counts])
        else:  # They are by far the largest input.
            if rows not in self._zero_counts:
                self._zero_counts[rows] = self._put([zeros()] * self.lanes)
            on_devices = self._zero_counts[rows]
        all_edits = Edits(*map(self._put, zip(*edits, strict=True)))
        return self._second_pass(shape, all_edits, on_devices, self._put(scored))

    def free_bytes(self) -> int | None:
        """On the fullest device with a cache; None if unknown. All processes must call."""
        devices, sharding = memory.devices_of(self.model), self.model.sharding
        if sharding is None or not sharding.mesh.is_multi_process:
            return memory.free_bytes(devices)
        return memory.agreed_free_bytes(devices, sharding.agreed)

    def refresh(self, thoroughly: bool) -> bool:
        """Takes up the model as it is now. Returns whether that makes the cached tokens stale.

        Unless `thoroughly`, it does so only if training has consumed the weights that it had.
        """
        return False

    @abc.abstractmethod
    def launch(self, shape: Shape, lanes: Sequence[Sequence[Chunk]]) -> Array | np.ndarray:
        """Starts a step. The result holds a token for each output of each lane."""

    @abc.abstractmethod
    def _put(self, parts: Sequence[np.ndarray]) -> Any:
        """Sends each lane its part of an input of the second pass."""

    @abc.abstractmethod
    def _second_pass(self, shape: Shape, edits: Edits, counts: Any, scored: Any) -> Any: ...

    @abc.abstractmethod
    def _new_cache(self) -> Any: ...

    @abc.abstractmethod
    def _compile(self, shape: Shape) -> Any: ...


class WholeModelRunner(Runner):
    """One program for a whole step. On a mesh with the axis "data", each device is a lane."""

    def __init__(self, model: Decoder, page_size: int, quantize_cache: Literal["int8"] | None):
        super().__init__(model, page_size, quantize_cache)
        self._split = split_of(model)
        if self._split:
            self.lanes = self._split.mesh.size
        self._weights: list[Array] = []
        self._on_devices: list[Array] = []
        self._signature: tuple[Any, ...] = ()

    def refresh(self, thoroughly: bool) -> bool:
        # Flattening a model runs Python for every module: too slow to repeat for every token.
        if not thoroughly and not any(weight.is_deleted() for weight in self._on_devices):
            return False
        weights, tree = jax.tree.flatten(self.model)
        table = tuning.snapshot()
        is_alike = self._signature[:2] == (tree, table)
        if is_alike and all(map(operator.is_, weights, self._weights)):
            return False
        signature = (tree, table, [*map(abstract, weights)])
        if signature != self._signature:
            self._programs = {}
        self._on_devices = [weight for weight in weights if isinstance(weight, jax.Array)]
        self._weights, self._signature = weights, signature
        return True

    def launch(self, shape: Shape, lanes: Sequence[Sequence[Chunk]]) -> Array:
        packed = self._pack(shape, lanes)
        tokens, logits, self.cache = self._programs[shape](self._weights, self.cache, packed)
        self._drawn = logits, tokens
        return tokens

    def _put(self, parts: Sequence[np.ndarray]) -> Array:
        if self._split:
            return self._split.from_each_device(parts.__getitem__)
        (whole,), sharding = parts, self.model.sharding
        if sharding is None:
            return jax.device_put(whole, abstract(self._drawn[0]).sharding)
        everywhere = jax.NamedSharding(sharding.mesh, jax.P())
        return jax.make_array_from_callback(whole.shape, everywhere, whole.__getitem__)

    def _second_pass(self, shape: Shape, edits: Edits, counts: Any, scored: Any) -> Array:
        mesh = self.model.sharding.mesh if self.model.sharding else None
        spec = jax.P(self._split.mesh.axis_names) if self._split else jax.P()
        is_cpu = next(iter(scored.devices())).platform == "cpu"
        run = second_pass_program(mesh, spec, is_cpu=is_cpu, gathers=self._split is not None)
        return run(*self._drawn, edits, counts, scored)

    def _pack(self, shape: Shape, lanes: Sequence[Sequence[Chunk]]) -> Array | np.ndarray:
        return self._from_lanes(shape.pack, lanes)

    def _from_lanes(
        self, pack: Callable[[Sequence[Chunk]], np.ndarray], lanes: Sequence[Sequence[Chunk]]
    ) -> Array | np.ndarray:
        if self._split is None:
            return pack(*lanes)
        return self._split.from_each_device(lambda lane: pack(lanes[lane]))

    def _new_cache(self) -> Any:
        pages, self._cache_tree = jax.tree.flatten(self._empty_cache())
        return pages

    def _empty_cache(self, *, mtp: bool = False) -> Cache:
        model, sizes, quantize = self.model, (self.num_pages, self.page_size), self.quantize_cache
        if self._split is None:
            return model.init_cache(*sizes, quantize=quantize, mtp=mtp)
        blocks = [model.require_mtp().block] if mtp else model.blocks
        return self._split.new_cache(
            lambda: tuple(block.init_cache(*sizes, quantize) for block in blocks), is_split=True
        )

    def _compile(self, shape: Shape) -> Any:
        return self._compile_step(shape, [*map(abstract, self.cache)])

    def _compile_step(self, shape: Shape, pages: list[Any], *, return_hidden: bool = False) -> Any:
        tree, table, weights = self._signature
        step = _jitted_step(tree, self._cache_tree, table, return_hidden)
        padding = self._pack(shape, [[]] * self.lanes)
        return self._compiled(step.lower(weights, pages, padding, shape))

    def _compiled(self, lowered: Any) -> jax.stages.Compiled:
        return lowered.compile(compiler_options(self._split.mesh) if self._split else None)


def split_of(model: Decoder) -> Sharding | None:
    """Its sharding, if that gives each device sequences of its own."""
    return model.sharding if model.sharding and model.sharding.splits_batch else None


def abstract(array: Array) -> jax.ShapeDtypeStruct:
    sharding = array.sharding if getattr(array, "committed", False) else None
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


@functools.lru_cache(maxsize=8)
def _padding(count: int, sharding: jax.sharding.Sharding | None) -> Any:
    """Appends blank pages to each device's share of an array."""

    def pad(pages: Array) -> Array:
        return jnp.pad(pages, [(0, count)] + [(0, 0)] * (pages.ndim - 1))

    if not isinstance(sharding, jax.NamedSharding):
        return jax.jit(pad)
    mesh, spec = sharding.mesh, sharding.spec
    padded = jax.shard_map(pad, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(padded, out_shardings=sharding)


@functools.lru_cache(maxsize=8)
def _jitted_step(
    model_tree: Any, cache_tree: Any, table: tuning.Snapshot, return_hidden: bool = False
) -> Any:
    """Cached, so that engines over like models share what is compiled under one tuning table."""

    def step(
        weights: list[Array], pages: list[Array], packed: Array, shape: Shape
    ) -> tuple[Any, ...]:
        model = model_tree.unflatten(weights)
        run = functools.partial(_step_lane, shape, return_hidden)
        if split := split_of(model):
            run = functools.partial(split.run_split_step, run)
        tokens, (logits, cache, *hidden) = run(model, cache_tree.unflatten(pages), packed)
        return tokens, logits, jax.tree.leaves(cache), *hidden

    return jax.jit(step, static_argnames="shape", donate_argnames="pages")


def _step_lane(
    shape: Shape, return_hidden: bool, model: Decoder, cache: Cache, packed: Array
) -> tuple[Array, Any]:
    """The tokens, and what stays on the device."""
    inputs = shape.unpack(packed)
    tokens, block_table, kv_lens, q_lens, _, logits_at = inputs
    options = {"q_lens": q_lens, "logits_at": logits_at}
    results = model.step(
        tokens, cache, block_table, kv_lens, **options, return_hidden=return_hidden
    )
    return draw_tokens(results[0], inputs), results

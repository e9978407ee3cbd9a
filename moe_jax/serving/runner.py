"""Runs steps on the devices, and owns the cache that they update in place."""

import abc
import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.models import Decoder
from moe_jax.ops.core import tuning
from moe_jax.serving.inputs import Shape, draw_tokens
from moe_jax.serving.scheduler import Chunk


class Runner(abc.ABC):
    """The devices' side of an engine. A lane is a cache with sequences of its own.

    A cache is any pytree whose arrays have their pages on axis 0, as in a `LayerCache`.
    """

    lanes = 1
    lanes_on_a_device = 1
    step_tokens = 512  # Of one lane.

    def __init__(self, model: Decoder, page_size: int, quantize_cache: Literal["int8"] | None):
        if quantize_cache is not None:  # Refuses a model that has no such cache.
            jax.eval_shape(lambda: model.init_cache(1, 1, quantize=quantize_cache))
        self.model = model
        self.page_size = page_size
        self.quantize_cache = quantize_cache
        self.num_pages = 0
        self.cache: Any = None
        self._programs: dict[Shape, Any] = {}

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
        return _padding(count * per_page, _abstract(pages).sharding)(pages).block_until_ready()

    def compile(self, shape: Shape) -> bool:
        """Returns whether there was anything to do."""
        if shape in self._programs:
            return False
        self._programs[shape] = self._compile(shape)
        return True

    def refresh(self, thoroughly: bool) -> bool:
        """Takes up the model as it is now. Returns whether that makes the cached tokens stale.

        Unless `thoroughly`, it does so only if training has consumed the weights that it had.
        """
        return False

    @abc.abstractmethod
    def launch(self, shape: Shape, lanes: Sequence[Sequence[Chunk]]) -> Array | np.ndarray:
        """Starts a step. The result holds a token for each output of each lane."""

    @abc.abstractmethod
    def _new_cache(self) -> Any: ...

    @abc.abstractmethod
    def _compile(self, shape: Shape) -> Any: ...


class WholeModelRunner(Runner):
    """One program for a whole step, on one device or on a mesh."""

    def __init__(self, model: Decoder, page_size: int, quantize_cache: Literal["int8"] | None):
        super().__init__(model, page_size, quantize_cache)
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
        signature = (tree, table, [*map(_abstract, weights)])
        if signature != self._signature:
            self._programs = {}
        self._on_devices = [weight for weight in weights if isinstance(weight, jax.Array)]
        self._weights, self._signature = weights, signature
        return True

    def launch(self, shape: Shape, lanes: Sequence[Sequence[Chunk]]) -> Array:
        tokens, self.cache = self._programs[shape](self._weights, self.cache, shape.pack(*lanes))
        return tokens

    def _new_cache(self) -> list[Array]:
        cache = self.model.init_cache(self.num_pages, self.page_size, quantize=self.quantize_cache)
        pages, self._cache_tree = jax.tree.flatten(cache)
        return pages

    def _compile(self, shape: Shape) -> Any:
        tree, table, weights = self._signature
        step = _jitted_step(tree, self._cache_tree, table)
        return step.lower(weights, [*map(_abstract, self.cache)], shape.pack([]), shape).compile()


def _abstract(array: Array) -> jax.ShapeDtypeStruct:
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
def _jitted_step(model_tree: Any, cache_tree: Any, table: tuning.Snapshot) -> Any:
    """Cached, so that engines over like models share what is compiled under one tuning table."""

    def step(
        weights: list[Array], pages: list[Array], packed: Array, shape: Shape
    ) -> tuple[Array, list[Array]]:
        model: Decoder = model_tree.unflatten(weights)
        cache, inputs = cache_tree.unflatten(pages), shape.unpack(packed)
        tokens, block_table, kv_lens, q_lens, _, logits_at = inputs
        logits, cache = model.step(
            tokens, cache, block_table, kv_lens, q_lens=q_lens, logits_at=logits_at
        )
        return draw_tokens(logits, inputs), jax.tree.leaves(cache)

    return jax.jit(step, static_argnames="shape", donate_argnames="pages")

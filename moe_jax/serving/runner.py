"""Runs the scheduler's batches on the device, padded to a few shapes."""

import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from moe_jax.models import Decoder
from moe_jax.models.decoder import Cache
from moe_jax.ops import tuning
from moe_jax.serving.sampling import sample
from moe_jax.serving.scheduler import Batch

_MIN_PREFILL_TOKENS = 32


class StepInputs(NamedTuple):
    tokens: np.ndarray
    block_table: np.ndarray
    kv_lens: np.ndarray
    q_lens: np.ndarray | None
    temperatures: np.ndarray
    seeds: np.ndarray


class Runner:
    """Owns the cache, which every step updates in place."""

    def __init__(self, model: Decoder, num_pages: int, page_size: int, max_batch: int):
        self.num_pages = num_pages
        self._max_batch = max_batch
        self._table_width = table_width(model, num_pages, page_size)
        self._cache, self._cache_tree = jax.tree.flatten(model.init_cache(num_pages, page_size))
        self._compiled: set[tuple[Any, int, bool]] = set()
        self.use_weights_of(model)

    def use_weights_of(self, model: Decoder) -> None:
        # Flattening a model runs Python for every module: too slow to repeat for every token.
        self._weights, model_tree = jax.tree.flatten(model)
        self._step = _jitted_step(model_tree, self._cache_tree, tuning.snapshot())

    def compile(self, inputs: StepInputs) -> float:
        """Compiles the step for inputs of this shape, if it is new. Returns the seconds it took."""
        shape = (self._step, len(inputs.tokens), inputs.q_lens is None)
        if shape in self._compiled:
            return 0.0
        started = time.perf_counter()
        self._step.lower(self._weights, self._cache, inputs).compile()
        self._compiled.add(shape)
        return time.perf_counter() - started

    def run(self, inputs: StepInputs) -> np.ndarray:
        """The token sampled for each row."""
        tokens, self._cache = self._step(self._weights, self._cache, inputs)
        return np.asarray(tokens)

    def pad(self, batch: Batch) -> StepInputs:
        return pad([batch], self._max_batch, self._table_width)[0]


def pad(batches: list[Batch], max_batch: int, table_width: int) -> list[StepInputs]:
    """Inputs of one shape, that of the fullest batch.

    Decoding has a shape for each power of two of rows, and prefill for each of tokens.
    """
    total = max(sum(count for _, count in batch) for batch in batches)
    decoding = all(count == 1 for batch in batches for _, count in batch)
    rows = min(next_power_of_two(total), max_batch) if decoding else max_batch
    length = rows if decoding else max(next_power_of_two(total), _MIN_PREFILL_TOKENS)
    return [_inputs(batch, rows, length, table_width, decoding) for batch in batches]


def _inputs(batch: Batch, rows: int, length: int, table_width: int, decoding: bool) -> StepInputs:
    q_lens = np.zeros(rows, np.int32)
    inputs = StepInputs(
        tokens=np.zeros(length, np.int32),
        block_table=np.full((rows, table_width), -1, np.int32),
        kv_lens=np.zeros(rows, np.int32),
        q_lens=None if decoding else q_lens,
        temperatures=np.zeros(rows, np.float32),
        seeds=np.zeros((rows, 2), np.uint32),
    )
    start = 0
    for row, (request, count) in enumerate(batch):
        end = request.cached + count
        inputs.tokens[start : start + count] = request.tokens[request.cached : end]
        inputs.block_table[row, : len(request.pages)] = request.pages
        inputs.kv_lens[row] = end
        inputs.temperatures[row] = request.temperature
        inputs.seeds[row] = request.seed
        q_lens[row] = count
        start += count
    return inputs


def table_width(model: Decoder, num_pages: int, page_size: int) -> int:
    longest = model.config.max_length or num_pages * page_size
    return min(num_pages, -(-longest // page_size))


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.lru_cache(maxsize=8)
def _jitted_step(model_tree: Any, cache_tree: Any, table: tuning.Snapshot) -> Any:
    """Cached, so that engines over like models share what is compiled under one tuning table."""

    def step(weights: list[Array], pages: list[Array], inputs: Any) -> tuple[Array, list[Array]]:
        model: Decoder = model_tree.unflatten(weights)
        cache: Cache = cache_tree.unflatten(pages)
        logits, cache = model.step(
            inputs.tokens, cache, inputs.block_table, inputs.kv_lens, q_lens=inputs.q_lens
        )
        tokens = sample(logits, inputs.temperatures, inputs.seeds, inputs.kv_lens)
        return tokens, jax.tree.leaves(cache)

    return jax.jit(step, donate_argnames="pages")

"""The engine with attention on one set of devices and the routed experts on another."""

import os
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from moe_jax.models.disaggregated_loading import load_disaggregated
from moe_jax.nn.basic import check_sizes
from moe_jax.parallel import Placement
from moe_jax.parallel.sides import Device, Sides
from moe_jax.serving.engine import Engine, OnToken
from moe_jax.serving.runner import StepInputs, next_power_of_two, pad, table_width
from moe_jax.serving.sampling import sample
from moe_jax.serving.scheduler import Request, Scheduler

_STEP_TOKENS = 256  # Of one micro-batch on one attention device. An FFN device gets A times that.


class DisaggregatedEngine(Engine):
    """An `Engine` whose routed experts run on other devices than attention and the cache.

    Prompts are dealt to the attention devices, and there to micro-batches. While the FFN devices
    work on one micro-batch, the attention devices work on the next. With several processes, each
    makes the same calls with the same arguments, and gets the same completions.

    Args:
        hub_id_or_folder: as in `load`. A process reads only what its own devices hold.
        attention_devices: each gets a copy of all but the routed experts, and its own cache.
        ffn_devices: they share the routed experts, and hold nothing else.
        placements: for each layer with experts, which FFN device holds which; by default, in order.
        micro_batches: how many take turns; at least 2.
        max_batch: the most sequences in one micro-batch of one attention device.
        page_size: as in `Engine`.
        num_pages: as in `Engine`, for each micro-batch of each attention device.
        **load_options: `quantize`, `group_size`, `dtype`, `num_layers`, `random_weights` and
            `progress`, as in `load`.

    Attributes:
        compile_seconds: the time so far of each shape's first step, which is nearly all compiling.
    """

    def __init__(
        self,
        hub_id_or_folder: str | os.PathLike[str],
        attention_devices: Sequence[Device],
        ffn_devices: Sequence[Device],
        *,
        placements: Sequence[Placement] | None = None,
        micro_batches: int = 2,
        max_batch: int = 8,
        page_size: int = 64,
        num_pages: int | None = None,
        **load_options: Any,
    ):
        check_sizes(micro_batches=micro_batches, max_batch=max_batch, page_size=page_size)
        if num_pages is not None:
            check_sizes(num_pages=num_pages)
        if micro_batches < 2:
            raise ValueError("micro_batches must be at least 2, so that each side has one, got 1")
        self._sides = Sides(attention_devices, ffn_devices)
        self._micro_batches = int(micro_batches)
        self._decoder = load_disaggregated(
            hub_id_or_folder, self._sides, placements, **load_options
        )
        self._caches: list[Any] = []
        self._cache_pages = 0
        self._compiled: set[tuple[Any, ...]] = set()
        super().__init__(
            self._decoder.model, max_batch=max_batch, page_size=page_size, num_pages=num_pages
        )

    def _run(self, requests: list[Request], on_token: OnToken | None) -> None:
        # A lane is one micro-batch of one attention device. Every process schedules all lanes.
        count = self._micro_batches * len(self._sides.attention)
        dealt = [requests[lane::count] for lane in range(count)]
        caches = self._take_caches(dealt)
        step_tokens = max(_STEP_TOKENS, self._max_batch)
        lanes = [
            Scheduler(self._cache_pages, self._page_size, self._max_batch, step_tokens)
            for _ in dealt
        ]
        for lane, waiting in zip(lanes, dealt, strict=True):
            lane.waiting.extend(waiting)
        announce = self._announcer(requests, on_token) if on_token else None
        width = table_width(self._model, self._cache_pages, self._page_size)
        while any(batches := [lane.next_batch() for lane in lanes]):
            sampled = self._step(pad(batches, self._max_batch, width), caches)
            for lane, batch, tokens in zip(lanes, batches, sampled, strict=True):
                for request in lane.advance(batch, tokens[: len(batch)]):
                    if announce:
                        announce(request)
        # Kept only after a clean run: an interrupted step may have consumed a donated cache.
        self._caches = caches

    def _take_caches(self, dealt: list[list[Request]]) -> list[Any]:
        needs = (
            sorted(request.pages_needed(self._page_size) for request in lane) for lane in dealt
        )
        most = max(sum(lane[-self._max_batch :]) for lane in needs)
        num_pages = self._num_pages or next_power_of_two(most)
        caches, self._caches = self._caches, []
        if caches and self._cache_pages >= num_pages:
            return caches
        del caches  # Free the old caches before making their successors.
        self._cache_pages = num_pages
        return [
            self._decoder.init_cache(num_pages, self._page_size) for _ in range(self._micro_batches)
        ]

    def _step(self, lanes: list[StepInputs], caches: list[Any]) -> np.ndarray:
        """The token sampled for each row of each lane."""
        started, first, width = time.perf_counter(), lanes[0], len(self._sides.attention)
        inputs = [lanes[start : start + width] for start in range(0, len(lanes), width)]
        block = jax.ShapeDtypeStruct(first.kv_lens.shape, np.int32)
        results = self._decoder.step(inputs, caches, _sample)
        tokens = np.concatenate([self._sides.gather(result, block) for result in results])
        shape = (len(first.tokens), first.q_lens is None, self._cache_pages)
        if shape not in self._compiled:
            self._compiled.add(shape)
            self.compile_seconds += time.perf_counter() - started
        return tokens


def _sample(logits: Array, inputs: Any) -> Array:
    return sample(logits, inputs.temperatures, inputs.seeds, inputs.kv_lens).astype(np.int32)

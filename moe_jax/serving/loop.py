"""Takes the unfinished requests through steps, and recovers from an interruption anywhere."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from moe_jax.serving.inputs import Shape, every_shape
from moe_jax.serving.request import Request
from moe_jax.serving.runner import Runner
from moe_jax.serving.scheduler import Batch, Scheduler
from moe_jax.serving.sizing import CacheSize


class Loop:
    """Schedules a step for each of the runner's lanes, runs it, and hands out its tokens.

    Ctrl-C can strike between any two instructions, so nothing here tries to undo its work. A change
    that did not reach its end leaves the loop marked as torn, and the next call keeps the requests
    and builds all else anew. Waiting for the device, where nearly all time goes, changes nothing:
    the next call goes on waiting for the same step.
    """

    def __init__(self, runner: Runner, max_batch: int, num_pages: int | None):
        self.runner = runner
        self.size = CacheSize(runner, max_batch, num_pages)
        self.lanes: list[Scheduler] = []
        self.compile_seconds = 0.0
        self._max_batch = max_batch
        self._step_tokens = max(runner.step_tokens, max_batch)
        self._requests: dict[int, Request] = {}  # In order of arrival.
        self._lane_of: dict[int, Scheduler] = {}
        self._launched: tuple[list[Batch], Any] | None = None
        self._has_arrivals = False
        self._is_torn = False

    @property
    def requests(self) -> dict[int, Request]:
        """The unfinished ones, by number."""
        self._mend()
        return self._requests

    def add(self, requests: Sequence[Request]) -> None:
        needs = [request.pages_needed(self.runner.page_size) for request in requests]
        self.size.make_room(needs, is_idle=not self.requests)
        with self._changing():
            self._has_arrivals = True
            for request in requests:
                self._requests[request.number] = request
                self._deal(request)

    def remove(self, requests: Sequence[Request]) -> None:
        """Those that have already left are passed over."""
        with self._changing():
            for request in requests:
                self._remove(request)

    def step(self) -> None:
        """Posts each new token to its request's mailbox."""
        if not self.requests:
            return
        if self._launched is None:
            with self._changing():
                self._prepare()
                batches = [lane.next_batch() for lane in self.lanes]
                shape = Shape.of(batches, self._max_batch, self._table_width())
                self._compile(shape)
                self._launched = batches, self.runner.launch(shape, batches)
        batches, result = self._launched
        try:
            sampled = np.asarray(result).reshape(len(batches), -1).tolist()
        except Exception:  # The step failed on the device, and so did its cache.
            self._is_torn, self.runner.cache = True, None
            raise
        with self._changing():
            self._launched = None
            for batch, tokens in zip(batches, sampled, strict=True):
                for (request, _), token in zip(batch, tokens, strict=False):
                    if request.cached == len(request.tokens):  # Not in its prompt, nor cancelled.
                        request.accept(token)
                        if request.completion:
                            self._remove(request)

    def warm_up(self) -> None:
        self.size.settle()
        with self._changing():
            self._has_arrivals = True
            self._prepare()
            for shape in every_shape(self._max_batch, self._step_tokens, self._table_width()):
                self._compile(shape)

    def _prepare(self) -> None:
        """Starts over if the cache is lost, too small, or was computed by other weights."""
        is_stale = self.runner.refresh(thoroughly=self._has_arrivals or not self.lanes)
        self._has_arrivals = False
        if self.lanes and not is_stale and self.runner.num_pages == self.size.num_pages:
            return
        self._launched = None
        self.runner.allocate(self.size.num_pages)
        sizes = (self.size.num_pages, self.runner.page_size, self._max_batch, self._step_tokens)
        self.lanes = [Scheduler(*sizes) for _ in range(self.runner.lanes)]
        for request in self._requests.values():
            request.leave_cache()
            self._deal(request)

    def _deal(self, request: Request) -> None:
        if self.lanes:
            lane = self._lane_of[request.number] = min(self.lanes, key=len)
            lane.waiting.append(request)

    def _remove(self, request: Request) -> None:
        self._requests.pop(request.number, None)
        if (lane := self._lane_of.pop(request.number, None)) is not None:
            lane.remove(request)

    def _table_width(self) -> int:
        num_pages, longest = self.runner.num_pages, self.runner.model.config.max_length
        return min(num_pages, -(-longest // self.runner.page_size)) if longest else num_pages

    def _compile(self, shape: Shape) -> None:
        started = time.perf_counter()
        if self.runner.compile(shape):
            self.compile_seconds += time.perf_counter() - started

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._mend()
        self._is_torn = True
        yield
        self._is_torn = False

    def _mend(self) -> None:
        if not self._is_torn:
            return
        self.lanes, self._lane_of, self._launched = [], {}, None
        for request in self._requests.values():
            request.mend()
        self._requests = {n: r for n, r in self._requests.items() if not r.completion}
        self._is_torn = False

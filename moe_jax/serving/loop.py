"""Takes the unfinished requests through steps, and recovers from an interruption anywhere."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from moe_jax.serving.inputs import Shape, every_shape
from moe_jax.serving.request import Request
from moe_jax.serving.runner import Runner
from moe_jax.serving.scheduler import Chunk, Scheduler
from moe_jax.serving.sizing import CacheSize


class Loop:
    """Schedules a step for each of the runner's lanes, runs it, and hands out its tokens.

    Ctrl-C can strike between any two instructions, so nothing here tries to undo its work. A change
    that did not reach its end leaves the loop marked as torn, and the next call keeps the requests
    and builds all else anew. Waiting for the device, where nearly all time goes, changes nothing:
    the next call goes on waiting for the same step.

    Any thread may call. `lock` is held for every change, but not for that wait: so threads wait
    for a step together, the first to wake hands out its tokens, and others may add or remove.
    """

    def __init__(self, runner: Runner, max_batch: int, num_pages: int | None):
        self.runner = runner
        self.size = CacheSize(runner, max_batch, num_pages)
        self.lanes: list[Scheduler] = []
        self.compile_seconds = 0.0
        self.lock = threading.RLock()
        self._max_batch = max_batch
        self._step_tokens = max(runner.step_tokens, max_batch)
        self._requests: dict[int, Request] = {}  # In order of arrival.
        self._lane_of: dict[int, Scheduler] = {}
        self._launched: tuple[list[list[Chunk]], Any] | None = None
        self._has_arrivals = False
        self._is_torn = False

    def add(self, requests: Sequence[Request]) -> None:
        with self.lock:
            self.size.require(max(request.prompt_length for request in requests))
            with self._changing():
                self._has_arrivals = True
                for request in requests:
                    self._requests[request.number] = request
                    self._deal(request)

    def remove(self, requests: Sequence[Request]) -> None:
        """Those that have already left are passed over."""
        with self.lock, self._changing():
            for request in requests:
                self._remove(request)

    def step(self) -> None:
        """Posts each new token to its request's mailbox."""
        with self.lock:
            self.recover()
            if self._requests and self._launched is None:
                with self._changing():
                    self._launch()
            if (launched := self._launched) is None:
                return
        work, result = launched
        try:
            drawn = np.asarray(result).reshape(len(work), -1).tolist()
        except Exception:  # The step failed on the device, and so did its cache.
            with self.lock:
                if self._launched is launched:
                    self._is_torn, self.runner.cache = True, None
            raise
        with self.lock, self._changing():
            if self._launched is launched:  # Or another thread was first.
                self._launched = None
                for chunks, tokens in zip(work, drawn, strict=True):
                    self._hand_out(chunks, tokens)

    def warm_up(self) -> None:
        with self.lock:
            self.size.settle()
        with self.lock, self._changing():
            self._has_arrivals = True
            self._prepare()
            for shape in every_shape(self._max_batch, self._step_tokens, self._table_width()):
                self._compile(shape)

    def compile_first_step(self, prompt_length: int) -> None:
        """For a prompt that will run alone."""
        with self.lock:
            self.size.require(prompt_length)
        with self.lock, self._changing():
            self._prepare()
            tokens, width = min(prompt_length, self._step_tokens), self._table_width()
            self._compile(Shape.holding(tokens, 1, prompt_length == 1, self._max_batch, width))

    def _launch(self) -> None:
        self._prepare()
        work = [lane.next_step() for lane in self.lanes]
        if any(work):
            shape = Shape.of(work, self._max_batch, self._table_width())
            self._compile(shape)
            self._launched = work, self.runner.launch(shape, work)

    def _hand_out(self, chunks: list[Chunk], drawn: list[int]) -> None:
        end = 0
        for chunk in chunks:
            request, start, end = chunk.request, end, end + len(chunk.outputs)
            if request.pages:  # Or it was cancelled during the step.
                self._lane_of[request.number].commit(chunk, drawn[start:end])
                if request.completion:
                    self._remove(request)

    def _prepare(self) -> None:
        """Starts over if the cache is lost or was computed by other weights, and makes room."""
        is_stale = self.runner.refresh(thoroughly=self._has_arrivals or not self.lanes)
        self._has_arrivals = False
        if is_fresh := is_stale or not self.lanes:
            self._launched = None
            sizes = (self.size.num_pages, self.runner.page_size, self._max_batch, self._step_tokens)
            self.lanes = [Scheduler(*sizes) for _ in range(self.runner.lanes)]
            for request in self._requests.values():
                request.leave_cache()
                self._deal(request)
        self._make_room()
        if is_fresh:
            self.runner.allocate(self.size.num_pages)
        elif self.size.num_pages > self.runner.num_pages:
            self.runner.grow(self.size.num_pages)

    def _make_room(self) -> None:
        """A request that has outgrown the memory fails alone."""
        slots = self.size.num_pages * self.runner.page_size
        for lane in self.lanes:
            for request in [each for each in lane.upcoming() if len(each.tokens) > slots]:
                try:
                    self.size.require(len(request.tokens))
                except ValueError as error:
                    request.fail(f"it has grown to {len(request.tokens):,} tokens, and {error}")
                    self._remove(request)
            if self.size.follows_load:
                self.size.want(lane.pages_wanted())
        for lane in self.lanes:
            if lane.pool.num_pages < self.size.num_pages:
                lane.grow(self.size.num_pages)

    def _deal(self, request: Request) -> None:
        if self.lanes:
            lane = self._lane_of[request.number] = min(self.lanes, key=len)
            lane.add(request)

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
        self.recover()
        self._is_torn = True
        yield
        self._is_torn = False

    def recover(self) -> None:
        """Rebuilds what an interrupted change left. The caller holds the lock."""
        if not self._is_torn:
            return
        self.lanes, self._lane_of, self._launched = [], {}, None
        for request in self._requests.values():
            request.recover()
        self._requests = {n: r for n, r in self._requests.items() if not r.completion}
        self._is_torn = False

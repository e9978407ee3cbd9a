"""Takes the unfinished requests through steps, and recovers from an interruption anywhere."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from moe_jax.serving.dealing import Dealer
from moe_jax.serving.inputs import Shape, Shapes
from moe_jax.serving.request import Request
from moe_jax.serving.results import EngineStats
from moe_jax.serving.runner import Runner
from moe_jax.serving.scheduler import Chunk, Scheduler
from moe_jax.serving.sizing import CacheSize
from moe_jax.serving.speculation import Speculator


class Loop:
    """Schedules a step for each of the runner's lanes, runs it, and hands out its tokens.

    Ctrl-C can strike between any two instructions, so nothing here tries to undo its work. A change
    that did not reach its end leaves the loop marked as torn, and the next call keeps the requests
    and builds all else anew. Waiting for the device, where nearly all time goes, changes nothing:
    the next call goes on waiting for the same step.

    Any thread may call. `lock` is held for every change, but not for that wait: so threads wait
    for a step together, the first to wake hands out its tokens, and others may add or remove.
    """

    def __init__(
        self, runner: Runner, max_batch: int, num_pages: int | None, speculate: str | None
    ):
        self.runner = runner
        self.size = CacheSize(runner, max_batch, num_pages)
        self.compile_seconds = 0.0
        self.lock = threading.RLock()
        self._max_batch = max_batch
        self._step_tokens = max(runner.step_tokens, max_batch)
        self._speculate = speculate
        self._speculator: Speculator | None = None
        self._requests: dict[Request, None] = {}  # In order of arrival.
        self._totals = EngineStats()
        self._dealer = Dealer()
        self._launched: tuple[Shape, list[list[Chunk]], Any, list[Any]] | None = None
        self._has_arrivals = False
        self._is_torn = False

    @property
    def lanes(self) -> Sequence[Scheduler]:
        return self._dealer.lanes

    def stats(self) -> EngineStats:
        """Takes no lock, which is held while a step compiles."""
        lanes = self.lanes
        running = sum(len(lane.running) for lane in lanes)
        return dataclasses.replace(
            self._totals,
            running=running,
            waiting=max(len(self._requests) - running, 0),
            pages_in_use=sum(lane.pool.num_pages - lane.pool.num_free for lane in lanes),
            pages=sum(lane.pool.num_pages for lane in lanes),
        )

    def add(self, requests: Sequence[Request]) -> None:
        with self.lock:
            self.size.require(max(request.prompt_length for request in requests))
            with self._changing():
                self._has_arrivals = True
                for request in requests:
                    self._requests[request] = None
                    self._dealer.add(request)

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
        shape, work, result, guessing = launched
        try:
            results = np.asarray(result).reshape(len(work), shape.outputs, -1)
            guesses = [*map(np.asarray, guessing)]
        except Exception:  # The step failed on the device, and so did its cache.
            with self.lock:
                if self._launched is launched:
                    self._is_torn, self.runner.cache = True, None
            raise
        with self.lock, self._changing():
            if self._launched is launched:  # Or another thread was first.
                self._launched = None
                for chunks, rows in zip(work, results, strict=True):
                    self._hand_out(chunks, rows)
                if self._speculator:
                    self._speculator.drafter.receive(work, guesses)

    def warm_up(self) -> None:
        with self.lock:
            self.size.settle()
        with self.lock, self._changing():
            self._has_arrivals = True
            self._prepare()
            for shape in self._shapes().every():
                self._compile(shape, with_second_pass=True)

    def compile_first_step(self, prompt_length: int) -> None:
        """For a prompt that will run alone."""
        with self.lock:
            self.size.require(prompt_length)
        with self.lock, self._changing():
            self._prepare()
            tokens = min(prompt_length, self._step_tokens)
            self._compile(self._shapes().holding(tokens, 1, prompt_length == 1))

    def _launch(self) -> None:
        self._prepare()
        shapes, lanes = self._shapes(), self.lanes
        if self._speculator:
            self._speculator.set_drafts(lanes, shapes.most_outputs, self.size.is_warm)
        is_scoring = any(request.is_scoring for lane in lanes for request in lane.requests)
        budget = shapes.scoring_tokens if is_scoring else shapes.step_tokens
        if not any(work := [lane.next_step(budget) for lane in lanes]):
            return
        shape = shapes.of(work)
        goes_on = any(c.request.needs_second_pass for each in work for c in each if c.outputs)
        self._compile(shape, with_second_pass=goes_on)
        if drafter := self._speculator and self._speculator.drafter:
            drafter.prepare(lanes, work, shapes.most_outputs)
        result = self.runner.launch(shape, work)
        if goes_on:
            result = self.runner.second_pass(shape, work)
        self._launched = shape, work, result, drafter.launch(shape, work) if drafter else []

    def _hand_out(self, chunks: list[Chunk], rows: np.ndarray) -> None:
        """Each row has an output's token, and its scores if there was a second pass."""
        drawn, has_scores, end = rows[:, 0].tolist(), rows.shape[1] > 1, 0
        for chunk in chunks:
            request, start, end = chunk.request, end, end + len(chunk.outputs)
            if request.pages:  # Or it was cancelled during the step.
                scores = rows[start:end, 1:] if has_scores else None
                self._dealer.lane_of[request].commit(chunk, drawn[start:end], scores)
                if request.completion:
                    self._remove(request)

    def _prepare(self) -> None:
        """Starts over if the cache is lost or was computed by other weights, and makes room."""
        is_stale = self.runner.refresh(thoroughly=self._has_arrivals or not self.lanes)
        self._has_arrivals = False
        if is_fresh := is_stale or not self.lanes:
            self._launched = None
            sizes = (self.size.num_pages, self.runner.page_size, self._max_batch)
            for request in self._requests:
                request.leave_cache()
            lookahead = int(self.runner.has_mtp)  # That layer's slots depend on the next token.
            lanes = [Scheduler(*sizes, self._totals, lookahead) for _ in range(self.runner.lanes)]
            if self._speculate:
                self._speculator = Speculator(self._speculate, self.runner)
            self._dealer = Dealer(lanes, self._requests)
        self._dealer.deal()
        self._make_room()
        if is_fresh:
            self.runner.allocate(self.size.num_pages)
        elif self.size.num_pages > self.runner.num_pages:
            self.runner.grow(self.size.num_pages)

    def _make_room(self) -> None:
        """A request that has outgrown the memory fails alone."""
        slots = self.size.num_pages * self.runner.page_size
        for lane in self.lanes:
            for request in [each for each in lane.requests if len(each.tokens) > slots]:
                try:
                    self.size.require(len(request.tokens))
                except ValueError as error:
                    request.fail(f"it has grown to {len(request.tokens):,} tokens, and {error}")
                    self._remove(request)
        if self.size.follows_load:
            self.size.want(max(map(Scheduler.pages_wanted, self.lanes)))
        for lane in self.lanes:
            if lane.pool.num_pages < self.size.num_pages:
                lane.grow(self.size.num_pages)

    def _remove(self, request: Request) -> None:
        self._requests.pop(request, None)
        self._dealer.remove(request)

    def _shapes(self) -> Shapes:
        num_pages, longest = self.runner.num_pages, self.runner.model.config.max_length
        width = min(num_pages, -(-longest // self.runner.page_size)) if longest else num_pages
        return Shapes(self._max_batch, self._step_tokens, self._speculate is not None, width)

    def _compile(self, shape: Shape, *, with_second_pass: bool = False) -> None:
        started = time.perf_counter()
        if self.runner.compile(shape) | (
            with_second_pass and self.runner.compile_second_pass(shape)
        ):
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
        self._dealer, self._launched = Dealer(), None
        for request in self._requests:
            request.recover()
        self._requests = {request: None for request in self._requests if not request.completion}
        self._is_torn = False

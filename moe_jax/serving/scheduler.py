"""Decides which tokens each step computes, and which pages hold them. Pure host-side logic."""

import collections
import dataclasses

import numpy as np


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, then what has been generated.
    prompt_length: int
    max_tokens: int
    temperature: float
    seed: tuple[int, int]
    stop_tokens: tuple[int, ...]
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # How many of `tokens` the cache holds.
    finish_reason: str | None = None

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def pages_needed(self, page_size: int) -> int:
        """Enough for its whole life. The last token is never fed back, so it needs no slot."""
        return -(-(self.prompt_length + self.max_tokens - 1) // page_size)


class PagePool:
    """The cache's free pages."""

    def __init__(self, num_pages: int):
        self.num_pages = num_pages
        self._free = list(reversed(range(num_pages)))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))


# Each request of a step, with how many of its tokens the step computes.
Batch = list[tuple[Request, int]]


class Scheduler:
    """First come, first served. Long prompts go in chunks, beside the others' decoding.

    A request starts once all the pages it can need are free, so it never has to stop for one.
    """

    def __init__(self, num_pages: int, page_size: int, max_batch: int, max_step_tokens: int):
        self.pool = PagePool(num_pages)
        self.page_size = page_size
        self.max_batch = max_batch
        self.max_step_tokens = max_step_tokens
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []

    def next_batch(self) -> Batch:
        """The next step's work; empty when every request has finished."""
        while self.waiting and len(self.running) < self.max_batch:
            needed = self.waiting[0].pages_needed(self.page_size)
            if needed > self.pool.num_free:
                break
            self.waiting[0].pages = self.pool.take(needed)
            self.running.append(self.waiting.popleft())

        batch, budget = [], self.max_step_tokens
        for request in self.running:
            if count := min(len(request.tokens) - request.cached, budget):
                batch.append((request, count))
                budget -= count
        return batch

    def advance(self, batch: Batch, sampled: np.ndarray) -> list[Request]:
        """Records a finished step. Returns the requests that gained a token."""
        gained = []
        for (request, count), token in zip(batch, sampled.tolist(), strict=True):
            request.cached += count
            if request.cached < len(request.tokens):
                continue  # Still inside its prompt.
            request.tokens.append(token)
            gained.append(request)
            if token in request.stop_tokens:
                self._finish(request, "stop")
            elif len(request.tokens) == request.prompt_length + request.max_tokens:
                self._finish(request, "length")
        return gained

    def _finish(self, request: Request, reason: str) -> None:
        request.finish_reason = reason
        self.running.remove(request)
        self.pool.give_back(request.pages)
        request.pages = []

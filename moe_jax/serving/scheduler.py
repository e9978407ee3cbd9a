"""Decides which tokens each step computes, and which pages hold them. Pure host-side logic."""

import collections
import itertools
import operator
from typing import NamedTuple

import numpy as np

from moe_jax.serving.pages import PagePool
from moe_jax.serving.request import Request
from moe_jax.serving.results import EngineStats


class Chunk(NamedTuple):
    """One request's part of a step."""

    request: Request
    start: int  # The position of its first token.
    tokens: list[int]
    outputs: range  # The positions whose logits are computed, to score a token or to draw one.

    @property
    def draft(self) -> list[int]:
        """Until the chunk is committed."""
        return self.tokens[len(self.request.tokens) - self.start :]

    @property
    def draws(self) -> bool:
        """Whether its request gains a token by it. Likewise until it is committed."""
        return self.outputs.stop >= len(self.request.tokens)


class Scheduler:
    """First come, first served. Long prompts go in chunks, beside the others' decoding.

    It is given at most `max_batch` requests, and `running` followed by `waiting` is always in the
    order that they came. Pages and each step's tokens go to the oldest first, and the youngest is
    preempted. So the oldest gains in every step, and only the youngest can be inside its prompt,
    which takes the tokens that decoding leaves.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        max_batch: int,
        totals: EngineStats,
        lookahead: int = 0,
    ):
        self.pool = PagePool(num_pages, page_size, lookahead)
        self.page_size = page_size
        self.max_batch = max_batch
        self._totals = totals
        # An ordered set, so that a request can leave from anywhere at no cost.
        self.waiting: collections.OrderedDict[Request, None] = collections.OrderedDict()
        self.running: list[Request] = []
        self._is_blocked = False  # Spares searching for a waiting prompt's pages in every step.

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def grow(self, num_pages: int) -> None:
        self.pool.grow(num_pages)
        self._is_blocked = False

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting]

    @property
    def blocked(self) -> Request | None:
        """The request that could not start for lack of pages."""
        return next(iter(self.waiting)) if self._is_blocked else None

    def pages_to_start(self, request: Request) -> int:
        """For its tokens so far, and one to grow into."""
        size = self.page_size
        return min(-(-len(request.tokens) // size) + 1, request.pages_needed(size))

    def pages_wanted(self) -> int:
        """Enough that no request has to wait for a page, or give up its own."""
        wanted = self.pool.num_pages - self.pool.num_free + self._count_growing()
        if self.waiting:
            held = set().union(*map(self._prompt_pages, self.running))
            wanted += len(set().union(*map(self._prompt_pages, self.waiting)) - held)
            for request in self.waiting:
                wanted += self.pages_to_start(request) - len(self._prompt_pages(request))
        return wanted

    def spare_pages(self) -> int:
        """At least this many are left once all its requests run. It may be negative."""
        joining = sum(map(self.pages_to_start, self.waiting))
        return self.pool.num_free - self._count_growing() - joining

    def cost_of(self, request: Request) -> tuple[bool, int]:
        """Whether it would lack pages here, then the tokens here less those that it would reuse.

        So a conversation returns to its pages, but a prefix that all share draws no crowd.
        """
        shared, _ = self.pool.find(request.tokens, request.first_output)
        needed = self.pages_to_start(request) - len(shared) + self.pool.count_free(shared)
        load = sum(len(other.tokens) for other in self.requests)
        return needed > self.spare_pages(), load - len(shared) * self.page_size

    def next_step(self, budget: int) -> list[Chunk]:
        """At most `budget` tokens. Each chunk is then committed, unless its request has left."""
        chunks: list[Chunk] = []
        size = self.page_size
        while budget and (len(chunks) < len(self.running) or self._admit(chunks)):
            request = self.running[len(chunks)]
            start, known = request.cached, len(request.tokens)
            end = min(known, start + budget)
            if request.draft:
                end = max(end, self._end_of_draft(request, budget))
            if len(request.pages) * size < end:  # One page at a time, and then it looks again.
                if self.pool.num_free:
                    request.pages.append(self.pool.take())
                else:
                    self._preempt()
                continue
            tokens = (request.tokens[start:end] + request.draft)[: end - start]
            outputs = range(max(request.first_output, start), end)
            chunks.append(Chunk(request, start, tokens, outputs))
            budget -= end - start
        return chunks

    def lend_pages(self, request: Request, slots: int) -> None:
        """Free ones, towards so many slots, until its chunk is committed."""
        slots = min(slots, request.max_slots)
        while len(request.pages) * self.page_size < slots and self.pool.num_free:
            request.pages.append(self.pool.take())

    def commit(self, chunk: Chunk, drawn: list[int], scores: np.ndarray | None = None) -> None:
        """Gives a request its new tokens, and keeps in the cache only what agrees with them."""
        (request, start, tokens, outputs), size = chunk, self.page_size
        known, draft, totals = len(request.tokens), chunk.draft, self._totals
        request.accept(outputs, drawn, scores, draft)
        request.cached = min(start + len(tokens), len(request.tokens) - 1)
        totals.computed_tokens += len(tokens)
        totals.generated_tokens += len(request.tokens) - known
        if draft:
            totals.drafted_tokens += len(draft)
            totals.accepted_tokens += sum(map(operator.eq, draft, request.tokens[known:]))
        self._keep_pages(request, -(-len(request.tokens) // size))
        for index in range(request.published, request.cached // size):
            contents = request.tokens[self.pool.span(index)]
            request.prefix = self.pool.publish(request.pages[index], request.prefix, contents)
            request.published += 1

    def remove(self, request: Request) -> None:
        if request.pages:
            self.running.remove(request)
        else:
            del self.waiting[request]
            self._is_blocked = False
        self._keep_pages(request, 0)
        request.leave_cache()

    def _end_of_draft(self, request: Request, budget: int) -> int:
        """A draft leaves a token of the step and a free page for each younger request."""
        younger = len(self.running) - self.running.index(request) - 1
        room = (len(request.pages) + max(self.pool.num_free - younger, 0)) * self.page_size
        wanted = min(len(request.tokens) + len(request.draft), request.max_slots)
        return min(wanted, room, request.cached + budget - younger)

    def _keep_pages(self, request: Request, count: int) -> None:
        if len(request.pages) > count:
            self.pool.give_back(request.pages[count:])
            del request.pages[count:]
            self._is_blocked = False

    def _admit(self, chunks: list[Chunk]) -> bool:
        if not self.waiting or self._is_blocked:
            return False
        request, size = next(iter(self.waiting)), self.page_size
        if request.is_scoring and any(chunk.request.group is request.group for chunk in chunks):
            return False  # After this step, it can share the other completion's scores and pages.
        shared, prefix = self.pool.find(request.tokens, request.first_output)
        published = len(shared)
        # A step writes all its tokens before any attends, so its requests can share new pages too.
        alike = (chunk for chunk in chunks if chunk.request.prefix == prefix)
        filled = [self._pages_filled(chunk, request) for chunk in alike]
        longest = max(filled, key=len, default=None)
        shared += longest or []
        fresh = -(-len(request.tokens) // size) - len(shared)
        # Without a page to spare for each that grows, a new prompt would soon be thrown out again.
        if fresh + self._count_growing() > self.pool.num_free - self.pool.count_free(shared):
            self._is_blocked = True
            return False
        self.pool.share(shared)
        request.pages.extend(shared + [self.pool.take() for _ in range(fresh)])
        request.cached, request.published, request.prefix = len(shared) * size, published, prefix
        if request.found_tokens is None:
            request.found_tokens = request.cached
            self._totals.cached_tokens += request.cached
        del self.waiting[request]
        self.running.append(request)
        return True

    def _count_growing(self) -> int:
        size = self.page_size
        return sum(len(request.pages) < request.pages_needed(size) for request in self.running)

    def _pages_filled(self, chunk: Chunk, request: Request) -> list[int]:
        """The unpublished pages that a request can share once this chunk has run."""
        other, tokens, size = chunk.request, request.tokens, self.page_size
        end = min(chunk.start + len(chunk.tokens), len(other.tokens), request.first_output)
        spans = map(self.pool.span, range(other.published, end // size))
        equal = itertools.takewhile(lambda span: other.tokens[span] == tokens[span], spans)
        return [other.pages[span.start // size] for span in equal]

    def _prompt_pages(self, request: Request) -> frozenset[int]:
        if request.prompt_pages is None:
            request.prompt_pages = frozenset(self.pool.hashes(request.group.prompt))
        return request.prompt_pages

    def _preempt(self) -> None:
        """It keeps its tokens, and on its return computes again those whose pages have gone."""
        request = self.running[-1]
        self._totals.preemptions += 1
        self.remove(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)

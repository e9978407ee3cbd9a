"""Decides which tokens each step computes, and which pages hold them. Pure host-side logic."""

import collections
import itertools
from typing import NamedTuple

from moe_jax.serving.pages import PagePool, page_hashes
from moe_jax.serving.request import Request


class Chunk(NamedTuple):
    """One request's part of a step."""

    request: Request
    start: int  # The position of its first token.
    tokens: list[int]
    outputs: range  # The positions whose logits are computed, and a token drawn from each.


class Scheduler:
    """First come, first served. Long prompts go in chunks, beside the others' decoding.

    `running` followed by `waiting` is always in order of arrival. Pages and each step's tokens go
    to the oldest first, and the youngest is preempted. So the oldest gains in every step, and only
    the youngest can be inside its prompt, which takes the tokens that decoding leaves.
    """

    def __init__(self, num_pages: int, page_size: int, max_batch: int, max_step_tokens: int):
        self.pool = PagePool(num_pages, page_size)
        self.page_size = page_size
        self.max_batch = max_batch
        self.max_step_tokens = max_step_tokens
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

    def upcoming(self) -> list[Request]:
        """The running requests, and the waiting ones that the batch has room for."""
        return [*self.running, *itertools.islice(self.waiting, self.max_batch - len(self.running))]

    def pages_wanted(self) -> int:
        """Enough that no upcoming request has to wait for a page, or give up its own."""
        upcoming, size = self.upcoming(), self.page_size
        wanted = self.pool.num_pages - self.pool.num_free
        wanted += sum(len(request.pages) < request.pages_needed(size) for request in self.running)
        if joining := upcoming[len(self.running) :]:
            held = set().union(*map(self._prompt_pages, self.running))
            wanted += len(set().union(*map(self._prompt_pages, joining)) - held)
            for request in joining:
                pages = min(-(-len(request.tokens) // size) + 1, request.pages_needed(size))
                wanted += pages - len(self._prompt_pages(request))
        return wanted

    def next_step(self) -> list[Chunk]:
        """The next step's work. Each chunk is then committed, unless its request has left."""
        chunks: list[Chunk] = []
        budget, size = self.max_step_tokens, self.page_size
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
            chunks.append(Chunk(request, start, tokens, range(known - 1, end)))
            budget -= end - start
        return chunks

    def commit(self, chunk: Chunk, drawn: list[int]) -> None:
        """Gives a request its new tokens, and keeps in the cache only what agrees with them."""
        (request, start, tokens, _), size = chunk, self.page_size
        request.accept(drawn, draft := tokens[len(request.tokens) - start :])
        request.cached = min(start + len(tokens), len(request.tokens) - 1)
        if draft:
            self._keep_pages(request, -(-len(request.tokens) // size))
        for index in range(request.published, request.cached // size):
            contents = request.tokens[index * size : (index + 1) * size]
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
        if not self.waiting or len(self.running) == self.max_batch or self._is_blocked:
            return False
        request, size = next(iter(self.waiting)), self.page_size
        # The last token is always computed, since its logits are needed.
        shared, prefix = self.pool.find(request.tokens, len(request.tokens) - 1)
        published = len(shared)
        # A step writes all its tokens before any attends, so its requests can share new pages too.
        alike = (chunk for chunk in chunks if chunk.request.prefix == prefix)
        filled = [self._pages_filled(chunk, request.tokens) for chunk in alike]
        longest = max(filled, key=len, default=None)
        shared += longest or []
        fresh = -(-len(request.tokens) // size) - len(shared)
        # Without a page to spare for each that grows, a new prompt would soon be thrown out again.
        spare = sum(len(other.pages) < other.pages_needed(size) for other in self.running)
        if fresh + spare > self.pool.num_free - self.pool.count_free(shared):
            self._is_blocked = True
            return False
        self.pool.share(shared)
        request.pages.extend(shared + [self.pool.take() for _ in range(fresh)])
        request.cached, request.published, request.prefix = len(shared) * size, published, prefix
        del self.waiting[request]
        self.running.append(request)
        return True

    def _pages_filled(self, chunk: Chunk, tokens: list[int]) -> list[int]:
        """The unpublished pages that will hold the start of `tokens` once this chunk has run."""
        other, size = chunk.request, self.page_size
        end = min(chunk.start + len(chunk.tokens), len(other.tokens), len(tokens) - 1)
        spans = (slice(i * size, (i + 1) * size) for i in range(other.published, end // size))
        equal = itertools.takewhile(lambda span: other.tokens[span] == tokens[span], spans)
        return [other.pages[span.start // size] for span in equal]

    def _prompt_pages(self, request: Request) -> frozenset[int]:
        if request.prompt_pages is None:
            prompt = request.tokens[: request.prompt_length]
            request.prompt_pages = frozenset(page_hashes(prompt, self.page_size))
        return request.prompt_pages

    def _preempt(self) -> None:
        """It keeps its tokens, and on its return computes again those whose pages have gone."""
        request = self.running[-1]
        self.remove(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)

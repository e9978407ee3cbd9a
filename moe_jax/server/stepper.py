"""The thread that steps the engine, and takes each update to the response that waits for it."""

import asyncio
import collections
import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from moe_jax.server.errors import LOG, ApiError, logged, option_refusal
from moe_jax.server.settings import Settings
from moe_jax.serving.engine import Engine
from moe_jax.serving.results import Update

Updates = dict[int, list[Update]]  # By the index of their choice.


class Job:
    """The updates for one response. Only the event loop changes it."""

    def __init__(self) -> None:
        self.places = 0  # In the batch and the queue.
        self.max_backlog: int | None = None
        self.fields: Mapping[str, str] = {}  # The request's own names for options.
        self.is_closed = False
        self._updates: Updates = {}
        self._backlog = 0
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    def put(self, choice: int, update: Update) -> None:
        if update.completion and (error := update.completion.error):
            if not (refusal := option_refusal(error, self.fields)):
                LOG.error("a request failed in the engine; its response has the cause")
            self.fail(refusal or ApiError(500, error))
        elif self._backlog == self.max_backlog:
            self.fail(ApiError(408, f"the client fell {self._backlog:,} tokens behind the stream"))
        elif not self.is_closed:
            self._updates.setdefault(choice, []).append(update)
            self._backlog += 1
            self._has_news.set()

    def fail(self, error: ApiError) -> None:
        self._error, self.is_closed = self._error or error, True
        self._has_news.set()

    async def take(self) -> Updates:
        """Waits for updates, and returns all that have come. After the last, raises any error."""
        if not self._error:
            await self._has_news.wait()
        self._has_news.clear()
        if self._error and not self._updates:
            raise self._error
        updates, self._updates, self._backlog = self._updates, {}, 0
        return updates


class Stepper:
    """Other threads call only the engine's `add`, so the event loop never waits for its lock."""

    def __init__(self, engine: Engine, settings: Settings):
        self._engine, self._settings = engine, settings
        self.places_taken = 0  # The event loop's.
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stepper", daemon=True)
        # The rest is the thread's. For each request: its job, and its unfinished choices by index.
        self._routes: dict[int, tuple[Job, dict[int, int]]] = {}
        self._early: dict[int, list[Update]] = collections.defaultdict(list)  # Before their route.
        self._outbox: list[Callable[[], None]] = []

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step under way."""
        self._calls.put(None)
        self._thread.join()

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        """Leaving it cancels whatever has not finished."""
        job = Job()
        try:
            self.reserve(job, 1)
            yield job
        finally:
            job.is_closed = True
            self.places_taken -= job.places

    def reserve(self, job: Job, places: int) -> None:
        """Gives the job this many places in all."""
        taken = self.places_taken - job.places + places
        if taken > self._settings.max_batch + self._settings.max_queue:
            raise ApiError(429, "the server's queue is full; try again soon", code="queue_full")
        self.places_taken, job.places = taken, places

    def add(self, job: Job, choices: range, prompt: list[int], options: Mapping[str, Any]) -> None:
        """Waits for the engine's lock and compiles any grammar, so call it in another thread."""
        if not job.is_closed:
            number = self._engine.add(prompt, **options)
            self._calls.put(functools.partial(self._route, number, job, dict(enumerate(choices))))

    def _run(self) -> None:
        while True:
            while not (self._routes or self._outbox) or not self._calls.empty():
                if (call := self._calls.get()) is None:
                    return
                call()
            try:
                self._step()
            except BaseException as error:  # A panic in a Rust library is no Exception.
                self._fail_the_batch(error)
            outbox, self._outbox = self._outbox, []
            self._loop.call_soon_threadsafe(_call_each, outbox)

    def _step(self) -> None:
        self._cancel([number for number, (job, _) in self._routes.items() if job.is_closed])
        if self._routes:
            for update in self._engine.step():
                self._post(update)

    def _route(self, number: int, job: Job, choices: dict[int, int]) -> None:
        self._routes[number] = job, choices
        for update in self._early.pop(number, []):
            self._post(update)

    def _post(self, update: Update) -> None:
        if update.request not in self._routes:
            self._early[update.request].append(update)
            return
        job, choices = self._routes[update.request]
        self._outbox.append(functools.partial(job.put, choices[update.index], update))
        if update.completion:
            del choices[update.index]
            if not choices:
                del self._routes[update.request]

    def _cancel(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._routes[number]
            self._engine.cancel(number)

    def _fail_the_batch(self, error: BaseException) -> None:
        """Requests start in order, so only the oldest can have been in the step."""
        failure = logged(error, "a step of the model")
        oldest = list(itertools.islice(self._routes, self._settings.max_batch))
        for number in oldest:
            copy = ApiError(failure.status, str(failure))
            self._outbox.append(functools.partial(self._routes[number][0].fail, copy))
            with contextlib.suppress(Exception):  # Or the thread would end, and all would hang.
                self._cancel([number])


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()

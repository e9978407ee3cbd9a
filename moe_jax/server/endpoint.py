"""Takes a request for completions from its body to the end of its response."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from moe_jax.server.answer import Answer, event
from moe_jax.server.errors import ApiError, bad_field, blaming, json_response, logged
from moe_jax.server.guard import read_json_body
from moe_jax.server.metrics import Metrics
from moe_jax.server.served import ServedModel
from moe_jax.server.settings import Settings
from moe_jax.server.stepper import Job, Stepper, Updates
from moe_jax.server.workers import Workers

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold tokens back.
]


@dataclasses.dataclass(eq=False)
class Endpoint:
    """An ASGI application. Whatever takes longer for a longer request runs in `workers`.

    A constraint can take seconds to compile, so that has `compilers` to itself.
    """

    kind: type[Answer]
    model: ServedModel
    stepper: Stepper
    workers: Workers
    compilers: Workers
    metrics: Metrics
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request has a place in the queue from before its body until all its work has ended."""
        with self.stepper.job() as job:
            data = await read_json_body(Request(scope, receive), self.settings)
            answering = asyncio.ensure_future(self._answer(data, job, scope, receive, send))
            leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect comes.
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    answering.result()
            finally:
                job.is_closed = True
                answering.cancel()
                leaving.cancel()
                await asyncio.gather(answering, return_exceptions=True)

    async def _answer(
        self, data: bytearray, job: Job, scope: Scope, receive: Receive, send: Send
    ) -> None:
        started = time.perf_counter()
        answer = await self.workers.run(self._parse, data)
        data.clear()
        self.stepper.reserve(job, answer.num_choices)
        job.max_backlog = self.settings.max_backlog if answer.body.stream else None
        job.fields = answer.fields
        await self._submit(answer, job)
        async with contextlib.aclosing(self._updates(answer, job, started)) as arrivals:
            if answer.body.stream:
                return await self._stream(answer, job, arrivals, send)
            gathered: Updates = {}
            async for updates in arrivals:
                for index, new in updates.items():
                    gathered.setdefault(index, []).extend(new)
        response = await self.workers.run(lambda: json_response(answer.whole(gathered)))
        await response(scope, receive, send)

    def _parse(self, data: bytearray) -> Answer:
        answer = self.kind(self.kind.body_type.parse(data), self.model)
        if answer.num_choices > (most := self.settings.max_batch + self.settings.max_queue):
            problem = f"asks for {answer.num_choices:,} completions; the queue holds {most:,}"
            raise bad_field("n" if answer.n > most else answer.prompt_field, problem)
        return answer

    async def _submit(self, answer: Answer, job: Job) -> None:
        """A prompt at a time, so that a long list keeps no thread from other requests."""
        threads = self.compilers if answer.is_constrained else self.workers
        with blaming(answer.prompt_field, answer.fields):
            await self.workers.run(answer.prepare)
            for position in range(len(answer.prompts)):
                choices = range(position * answer.n, (position + 1) * answer.n)
                add = functools.partial(self.stepper.add, job, choices)
                await threads.run(answer.submit, position, add)

    async def _updates(
        self, answer: Answer, job: Job, started: float
    ) -> AsyncGenerator[Updates, None]:
        updates = await job.take()
        self.metrics.first_token_seconds.observe(time.perf_counter() - started)
        while True:
            answer.note(updates)
            yield updates
            if answer.is_finished:
                break
            updates = await job.take()
        self.metrics.answer_seconds.observe(time.perf_counter() - started)

    async def _stream(
        self, answer: Answer, job: Job, arrivals: AsyncIterator[Updates], send: Send
    ) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        end = b"data: [DONE]\n\n"
        try:
            async for updates in arrivals:
                if answer.scores_prompts:
                    events = await self.workers.run(answer.events, updates)
                else:
                    events = answer.events(updates)
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except Exception as error:  # The status has been sent, so the error becomes an event.
            failure = error if isinstance(error, ApiError) else logged(error, "a stream")
            job.fail(failure)
            self.metrics.broken_streams.inc()
            end = event(failure.body) + end
        await send({"type": "http.response.body", "body": end})

"""Threads for the work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class Workers:
    def __init__(self, count: int, name: str):
        self._threads = ThreadPoolExecutor(count, name)
        # Calls wait here, since the executor's queue would keep a cancelled one's arguments.
        self._idle = asyncio.Semaphore(count)

    async def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Cancelling drops a call that has not started, and waits for one that has."""
        async with self._idle:
            running = asyncio.wrap_future(self._threads.submit(call, *arguments))
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError:
                await asyncio.gather(running, return_exceptions=True)
                raise
            return running.result()

    async def stop(self) -> None:
        await asyncio.to_thread(self._threads.shutdown)

"""Bounds how many episodes run at once, and can have them take their turns together."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any


class Rounds:
    """The local engine sizes a batch by the requests that wait, so turns that arrived one by one would run one by one.

    `in_step`, a round starts once every running episode is ready, in a fixed order. So a run also repeats bit for bit.
    """

    def __init__(self, places: int, in_step: bool) -> None:
        self._places, self._in_step = places, in_step
        self._running = 0
        self._queue: deque[asyncio.Future[None]] = deque()
        self._ready: dict[Any, asyncio.Future[None]] = {}

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """A place passes straight to the next in line, so that no round starts in between."""
        if self._running < self._places:
            self._running += 1
        else:
            self._queue.append(turn := asyncio.get_running_loop().create_future())
            await turn
        try:
            yield
        finally:
            while self._queue and self._queue[0].cancelled():
                self._queue.popleft()
            if self._queue:
                self._queue.popleft().set_result(None)
            else:
                self._running -= 1
                self._start_if_ready()

    async def next_round(self, order: Any) -> None:
        if self._in_step:
            loop = asyncio.get_running_loop()
            self._ready[order] = turn = loop.create_future()
            loop.call_soon(self._start_if_ready)  # episodes that were begun with this one have yet to take their places
            await turn

    def _start_if_ready(self) -> None:
        if len(self._ready) >= self._running:
            ready, self._ready = self._ready, {}
            for order in sorted(ready):
                if not ready[order].cancelled():
                    ready[order].set_result(None)

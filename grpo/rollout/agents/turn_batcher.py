"""Bounds how many episodes run at once, and can have them send their turns to the engine together."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any


class TurnBatcher:
    """Lets `max_episodes` run at once. In `lockstep`, their turns start together, in a fixed order.

    The local engine needs that: it sizes a batch by the requests that wait, so turns that arrived one by one would run
    one by one. The fixed order also makes a run repeat bit for bit.
    """

    def __init__(self, max_episodes: int, lockstep: bool) -> None:
        self._max_episodes = max_episodes
        self._lockstep = lockstep
        self._running = 0
        self._waiting_for_slot: deque[asyncio.Future[None]] = deque()
        self._ready_for_turn: dict[Any, asyncio.Future[None]] = {}

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Held for a whole episode. It passes straight to the next in line, so that no batch starts in between."""
        if self._running < self._max_episodes:
            self._running += 1
        else:
            granted = asyncio.get_running_loop().create_future()
            self._waiting_for_slot.append(granted)
            await granted
        try:
            yield
        finally:
            self._pass_slot_on()

    async def wait_for_batch(self, order: Any) -> None:
        """In lockstep, waits until every running episode is ready for its turn. They go on sorted by `order`."""
        if not self._lockstep:
            return
        loop = asyncio.get_running_loop()
        started = loop.create_future()
        self._ready_for_turn[order] = started
        loop.call_soon(self._start_batch_if_ready)  # episodes that began with this one have yet to take their slots
        await started

    def _pass_slot_on(self) -> None:
        while self._waiting_for_slot:
            granted = self._waiting_for_slot.popleft()
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._running -= 1
        self._start_batch_if_ready()

    def _start_batch_if_ready(self) -> None:
        if len(self._ready_for_turn) < self._running:
            return
        ready = self._ready_for_turn
        self._ready_for_turn = {}
        for order in sorted(ready):
            if not ready[order].cancelled():
                ready[order].set_result(None)

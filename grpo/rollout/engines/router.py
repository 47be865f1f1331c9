"""Decides which sampler a request goes to, and when."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count

from grpo.rollout.engines.replica import Replica


class Router:
    """The oldest group goes first, since the learner needs it first, and to the least busy sampler.

    A group's other requests follow it there, for the prefix cache, even past `limit` requests per sampler.
    """

    def __init__(self, samplers: Sequence[Replica], limit: int) -> None:
        """`samplers` changes as they come and go."""
        self._samplers, self._limit = samplers, limit
        self._waiting: list[tuple[int, int, int, asyncio.Future[Replica]]] = []
        self._arrivals = count()
        self._homes: dict[int, Replica] = {}
        self._failure: Exception | None = None

    @asynccontextmanager
    async def place(self, group: int, requests: int = 1) -> AsyncIterator[Replica]:
        ticket: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (group, next(self._arrivals), requests, ticket))
        self.dispatch()
        try:
            yield await ticket
        finally:
            if not ticket.cancelled() and not ticket.exception():
                ticket.result().load -= requests
                self.dispatch()

    def dispatch(self) -> None:
        while self._waiting:
            group, _, requests, ticket = self._waiting[0]
            if ticket.cancelled():
                pass
            elif self._failure:
                ticket.set_exception(self._failure)
            elif sampler := self._home(group):
                sampler.load += requests
                ticket.set_result(sampler)
            else:
                return
            heapq.heappop(self._waiting)

    def forget_homes(self) -> None:
        """With new weights the caches are empty, and the groups can be shared out afresh."""
        self._homes.clear()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self.dispatch()

    def _home(self, group: int) -> Replica | None:
        if group not in self._homes or not self._homes[group].is_open:
            free = [sampler for sampler in self._samplers if sampler.is_open and sampler.load < self._limit]
            if not free:
                return None
            self._homes[group] = min(free, key=lambda sampler: sampler.load)
        return self._homes[group]

"""Decides which replica a request goes to, and when."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

from grpo.rollout.engines.replica import Replica


class _Waiter(NamedTuple):
    """A caller of `place` that has no replica yet. Waiters sort by group, and then by arrival."""

    group: int
    arrival: int
    requests: int
    placed: asyncio.Future[Replica]


class Router:
    """A queue of requests for replicas. The oldest group goes first, since the learner needs it first.

    It goes to the least busy replica, which becomes its home. The group's other requests follow it there, for the
    prefix cache, even past `limit` requests for each replica.
    """

    def __init__(self, replicas: Sequence[Replica], limit: int) -> None:
        """`replicas` changes as they come and go."""
        self._replicas = replicas
        self._limit = limit
        self._waiting: list[_Waiter] = []  # a heap
        self._arrivals = count()
        self._homes: dict[int, Replica] = {}
        self._failure: Exception | None = None

    @asynccontextmanager
    async def place(self, group: int, requests: int = 1) -> AsyncIterator[Replica]:
        """Waits for an open replica, and counts that many requests in its load until the block ends."""
        placed: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, _Waiter(group, next(self._arrivals), requests, placed))
        self.dispatch()
        try:
            yield await placed
        finally:
            if not placed.cancelled() and not placed.exception():
                placed.result().load -= requests
                self.dispatch()

    def dispatch(self) -> None:
        """Places waiting requests, in order, until one finds no room."""
        while self._waiting:
            waiter = self._waiting[0]
            if waiter.placed.cancelled():
                pass
            elif self._failure:
                waiter.placed.set_exception(self._failure)
            else:
                replica = self._home(waiter.group)
                if replica is None:
                    return
                replica.load += waiter.requests
                waiter.placed.set_result(replica)
            heapq.heappop(self._waiting)

    def forget_homes(self) -> None:
        """Lets the groups be shared out afresh, as new weights have emptied the caches."""
        self._homes.clear()

    def fail(self, error: Exception) -> None:
        """Raises `error` in every request that waits, now or later."""
        self._failure = error
        self.dispatch()

    def _home(self, group: int) -> Replica | None:
        """The group's replica. A group with no open one gets the least busy, if any has room."""
        if group not in self._homes or not self._homes[group].is_open:
            free = [replica for replica in self._replicas if replica.is_open and replica.load < self._limit]
            if not free:
                return None
            self._homes[group] = min(free, key=lambda replica: replica.load)
        return self._homes[group]

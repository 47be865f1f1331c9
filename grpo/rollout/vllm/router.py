"""Decides which server a request goes to, and when."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count

from grpo.rollout.vllm.client import Server


class Router:
    """The oldest group goes first, since the learner needs it first, and to the least busy server.

    A group's other requests follow it there, for the prefix cache, even past `limit` requests per server.
    """

    def __init__(self, servers: Sequence[Server], limit: int) -> None:
        """`servers` changes as they come and go."""
        self._servers, self._limit = servers, limit
        self._waiting: list[tuple[int, int, asyncio.Future[Server]]] = []
        self._arrivals = count()
        self._homes: dict[int, Server] = {}
        self._failure: Exception | None = None

    @asynccontextmanager
    async def place(self, group: int) -> AsyncIterator[Server]:
        ticket: asyncio.Future[Server] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (group, next(self._arrivals), ticket))
        self.dispatch()
        try:
            yield await ticket
        finally:
            if not ticket.cancelled() and not ticket.exception():
                ticket.result().load -= 1
                self.dispatch()

    def dispatch(self) -> None:
        while self._waiting:
            group, _, ticket = self._waiting[0]
            if ticket.cancelled():
                pass
            elif self._failure:
                ticket.set_exception(self._failure)
            elif server := self._home(group):
                server.load += 1
                ticket.set_result(server)
            else:
                return
            heapq.heappop(self._waiting)

    def forget_homes(self) -> None:
        """With new weights the caches are empty, and the groups can be shared out afresh."""
        self._homes.clear()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self.dispatch()

    def _home(self, group: int) -> Server | None:
        if group not in self._homes or not self._homes[group].is_open:
            free = [server for server in self._servers if server.is_open and server.load < self._limit]
            if not free:
                return None
            self._homes[group] = min(free, key=lambda server: server.load)
        return self._homes[group]

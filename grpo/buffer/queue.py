"""The actor behind a detached buffer. Items lie in runs, each a list or a TensorDict, in order of arrival."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from typing import Any


class BatchQueue:
    def __init__(self, batch_size: int, limit: int) -> None:
        self._batch_size = batch_size
        self._full = limit * batch_size if limit > 0 else math.inf
        self._runs: deque[Any] = deque()
        self._items = 0
        self._kind: str | None = None
        self._unfinished = 0  # the last items, which came with a `put` that is still waiting
        self._producer, self._changed = asyncio.Lock(), asyncio.Condition()

    async def put(self, run: Any, kind: str, timeout: float | None) -> int:
        """Returns how many items went in. When time runs out, those that are still here come out again."""
        added = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._producer, self._changed:
                try:
                    while added < len(run):
                        self._check(kind)
                        if not (count := self._room_for(len(run) - added)):
                            await self._changed.wait()
                            continue
                        self._runs.append(_copied(run[added : added + count]))
                        self._kind, self._items, added = kind, self._items + count, added + count
                        self._unfinished += count
                        self._changed.notify_all()
                finally:
                    if added < len(run):
                        added -= self._unfinished
                        self._withdraw(self._unfinished)
                    self._unfinished = 0
        return added

    async def take(self) -> list[Any] | None:
        """The runs of the oldest batch, if there is one. It never waits, or a consumer that left would lose it."""
        async with self._changed:
            if self._items < self._batch_size:
                return None
            runs, missing = [], self._batch_size
            while missing:
                run = self._runs.popleft()
                if len(run) > missing:
                    self._runs.appendleft(run[missing:])
                runs.append(_own(run[:missing]))
                missing -= len(runs[-1])
            self._items -= self._batch_size
            self._unfinished = min(self._unfinished, self._items)
            self._changed.notify_all()
            return runs

    async def wait(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._changed:
                await self._changed.wait_for(lambda: self._items >= self._batch_size)

    async def length(self) -> int:
        return self._items // self._batch_size

    async def contents(self) -> list[Any]:
        return [_own(run) for run in self._runs]

    async def replace(self, run: Any, kind: str | None) -> None:
        async with self._changed:
            self._unfinished = 0
            self._runs, self._items, self._kind = deque([_copied(run)] if len(run) else []), len(run), kind
            self._changed.notify_all()

    def _room_for(self, count: int) -> int:
        """Part of a batch does not count, but a `put` that must wait leaves none, which `replace` would drop."""
        if self._items + count < self._full + self._batch_size:
            return count
        return int(max(self._full - self._items, 0))

    def _check(self, kind: str) -> None:
        if self._items and kind != self._kind:
            raise ValueError(f"The buffer holds {self._kind}, and was given {kind}.")

    def _withdraw(self, count: int) -> None:
        self._items -= count
        while count:
            run = self._runs.pop()
            if len(run) > count:
                self._runs.append(run[: len(run) - count])
            count -= min(count, len(run))


def _copied(run: Any) -> Any:
    """A group arrives as a view of Ray's object store, which keeping it would fill."""
    return [group.copy() for group in run] if isinstance(run, list) else run


def _own(run: Any) -> Any:
    """A slice of a tensor would be sent with all of its storage."""
    return run if isinstance(run, list) else run.clone()

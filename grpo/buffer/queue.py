"""The Ray actor behind a detached buffer."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from typing import Any


class BatchQueue:
    """A bounded queue that takes any number of items and gives out whole batches.

    Items lie in chunks, each a list or a TensorDict, in order of arrival.
    """

    def __init__(self, batch_size: int, limit: int) -> None:
        self._batch_size = batch_size
        self._capacity = limit * batch_size if limit > 0 else math.inf
        self._chunks: deque[Any] = deque()
        self._items = 0
        self._kind: str | None = None
        self._unfinished = 0  # the last items, which came with a `put` that is still waiting
        self._producer = asyncio.Lock()  # so that the items of one `put` stay together
        self._changed = asyncio.Condition()

    async def put(self, chunk: Any, kind: str, timeout: float | None) -> int:
        """Returns how many items went in. When time runs out, those that are still here come out again."""
        added = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._producer, self._changed:
                try:
                    while added < len(chunk):
                        self._check_kind(kind)
                        count = self._room_for(len(chunk) - added)
                        if not count:
                            await self._changed.wait()
                            continue
                        self._chunks.append(_out_of_object_store(chunk[added : added + count]))
                        self._kind = kind
                        self._items += count
                        added += count
                        self._unfinished += count
                        self._changed.notify_all()
                finally:
                    if added < len(chunk):
                        added -= self._unfinished
                        self._withdraw(self._unfinished)
                    self._unfinished = 0
        return added

    async def take(self) -> list[Any] | None:
        """The chunks of the oldest batch, if there is one. It never waits, or a consumer that left would lose it."""
        async with self._changed:
            if self._items < self._batch_size:
                return None
            chunks = []
            missing = self._batch_size
            while missing:
                chunk = self._chunks.popleft()
                if len(chunk) > missing:
                    self._chunks.appendleft(chunk[missing:])
                chunks.append(_with_own_storage(chunk[:missing]))
                missing -= len(chunks[-1])
            self._items -= self._batch_size
            self._unfinished = min(self._unfinished, self._items)
            self._changed.notify_all()
            return chunks

    async def wait(self, timeout: float) -> None:
        """Returns when there is a batch to take, or when time runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._changed:
                await self._changed.wait_for(lambda: self._items >= self._batch_size)

    async def length(self) -> int:
        return self._items // self._batch_size

    async def contents(self) -> list[Any]:
        return [_with_own_storage(chunk) for chunk in self._chunks]

    async def replace(self, chunk: Any, kind: str | None) -> None:
        async with self._changed:
            self._unfinished = 0
            self._chunks = deque([_out_of_object_store(chunk)] if len(chunk) else [])
            self._items = len(chunk)
            self._kind = kind
            self._changed.notify_all()

    def _room_for(self, count: int) -> int:
        """Part of a batch does not count, but a `put` that must wait leaves none, which `replace` would drop."""
        if self._items + count < self._capacity + self._batch_size:
            return count
        return int(max(self._capacity - self._items, 0))

    def _check_kind(self, kind: str) -> None:
        if self._items and kind != self._kind:
            raise ValueError(f"The buffer holds {self._kind}, and was given {kind}.")

    def _withdraw(self, count: int) -> None:
        self._items -= count
        while count:
            chunk = self._chunks.pop()
            if len(chunk) > count:
                self._chunks.append(chunk[: len(chunk) - count])
            count -= min(count, len(chunk))


def _out_of_object_store(chunk: Any) -> Any:
    """A group arrives as a view of Ray's object store, which keeping it would fill."""
    return [group.copy() for group in chunk] if isinstance(chunk, list) else chunk


def _with_own_storage(chunk: Any) -> Any:
    """A slice of a tensor would be sent with all of its storage."""
    return chunk if isinstance(chunk, list) else chunk.clone()

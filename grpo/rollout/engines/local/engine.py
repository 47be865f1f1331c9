"""Serves requests from one decode loop."""

import asyncio
from concurrent.futures import Executor
from itertools import count

from grpo.rollout.engines.interface import NOTHING, Generation, Request
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.distributed import DistributedDecoding


class LocalEngine:
    """An `Engine`. No request outlives a version."""

    def __init__(self, decoding: Decoding | DistributedDecoding, compute: Executor) -> None:
        self._decoding, self._compute = decoding, compute
        self.library_versions: dict[str, str] = {}
        self._version, self._numbers = 0, count()
        self._tokens_reported = 0
        self._results: dict[int, asyncio.Future[Generation]] = {}
        self._arrived: dict[int, Request] = {}
        self._pump: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        number = next(self._numbers)
        self._results[number] = result = asyncio.get_running_loop().create_future()
        self._arrived[number] = request
        self._pump = self._pump or asyncio.create_task(self._serve())
        return await result

    async def interrupt(self) -> None:
        if self._pump:
            self._decoding.is_interrupted = True
            await asyncio.shield(self._pump)

    async def update(self, version: int) -> None:
        await self.interrupt()
        self._version = version
        self.take_metrics()  # so that an evaluation does not count towards the next step
        await self._forget()

    async def release(self) -> None:
        await self.interrupt()
        await self._forget()

    def take_metrics(self) -> dict[str, float]:
        total = self._decoding.tokens_computed
        new = total - self._tokens_reported
        self._tokens_reported = total
        return {"rollout/tokens_computed": new}

    async def _forget(self) -> None:
        await asyncio.wrap_future(self._compute.submit(self._decoding.forget))

    async def _serve(self) -> None:
        decoding, submit = self._decoding, self._compute.submit
        try:
            while self._results and not decoding.is_interrupted:
                arrived, self._arrived = self._arrived, {}
                self._deliver(await asyncio.wrap_future(submit(decoding.advance, arrived, self._version)))
            if self._results:
                self._deliver(await asyncio.wrap_future(submit(decoding.stop, self._version)))
                self._deliver(dict.fromkeys(self._results, NOTHING))
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
        finally:
            self._results, self._arrived, self._pump, decoding.is_interrupted = {}, {}, None, False

    def _deliver(self, finished: dict[int, Generation]) -> None:
        for number, generation in finished.items():
            if not (result := self._results.pop(number)).done():
                result.set_result(generation)

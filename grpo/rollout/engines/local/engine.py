"""The built-in `Engine`, which serves concurrent requests from one decode loop."""

import asyncio
from concurrent.futures import Executor
from itertools import count

from grpo.rollout.engines.interface import NOTHING, Generation, Request
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.distributed import DistributedDecoding


class LocalEngine:
    """An `Engine` on the learner's own model. A new version aborts every request in flight.

    Requests are taken on the event loop. Each decoding step runs on `compute`, with all that arrived since the last.
    """

    def __init__(self, decoding: Decoding | DistributedDecoding, compute: Executor) -> None:
        self._decoding = decoding
        self._compute = compute
        self.library_versions: dict[str, str] = {}
        self._version = 0
        self._numbers = count()
        self._tokens_reported = 0
        self._results: dict[int, asyncio.Future[Generation]] = {}
        self._arrived: dict[int, Request] = {}
        self._serving: asyncio.Task[None] | None = None  # `_serve`, while any request is in flight

    async def generate(self, request: Request) -> Generation:
        number = next(self._numbers)
        result = asyncio.get_running_loop().create_future()
        self._results[number] = result
        self._arrived[number] = request
        if self._serving is None:
            self._serving = asyncio.create_task(self._serve())
        return await result

    async def interrupt(self) -> None:
        if self._serving:
            self._decoding.is_interrupted = True
            await asyncio.shield(self._serving)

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
        """The decode loop. It runs until no request is left, or it is interrupted."""
        decoding = self._decoding
        try:
            while self._results and not decoding.is_interrupted:
                arrived = self._arrived
                self._arrived = {}
                step = self._compute.submit(decoding.advance, arrived, self._version)
                self._answer(await asyncio.wrap_future(step))
            if self._results:
                stop = self._compute.submit(decoding.stop, self._version)
                self._answer(await asyncio.wrap_future(stop))
                self._answer(dict.fromkeys(self._results, NOTHING))  # those that no step has seen
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
        finally:
            self._results = {}
            self._arrived = {}
            self._serving = None
            decoding.is_interrupted = False

    def _answer(self, finished: dict[int, Generation]) -> None:
        for number, generation in finished.items():
            result = self._results.pop(number)
            if not result.done():  # its caller may have cancelled it
                result.set_result(generation)

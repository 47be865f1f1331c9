"""Keeps samplers alive and on the learner's version, and sends requests to them."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager, suppress

from grpo.models.weights import Weights
from grpo.rollout.config import FleetConfig
from grpo.rollout.engines.delivery import LABEL_PREFIX, Delivery
from grpo.rollout.engines.interface import NOTHING, Generation, Request
from grpo.rollout.engines.probe import Probe
from grpo.rollout.engines.replica import Lost, Replica
from grpo.rollout.engines.router import Router
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError, UserError

Maker = Callable[[], Replica]


class Fleet:
    """An `Engine`. A sampler gets requests only while it holds checked weights, and is drained before they change.

    So each reply is of one version, and the caller goes on with it under the next. A lost sampler's requests
    return empty, and are sent again the same way. Weights are read only between `update` and `release`.
    The samplers end when the event loop cancels its tasks.
    """

    def __init__(
        self,
        makers: Sequence[Maker],
        config: FleetConfig,
        weights: Weights,
        delivery: Delivery,
        probe: Probe,
        compute: Executor,
        shares_gpu: bool = False,
    ) -> None:
        self.library_versions: dict[str, str] = {}
        self._makers, self._config, self._weights, self._delivery = makers, config, weights, delivery
        self._probe, self._compute, self._shares_gpu = probe, compute, shares_gpu
        self._samplers: list[Replica] = []
        self.router = Router(self._samplers, config.max_requests)
        self._supervisors: list[asyncio.Task[None]] = []
        self._yet_to_serve = set(makers)
        self._version, self._staged, self._run = -1, "", uuid.uuid4().hex[:8]
        self._may_read_weights = False
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._failure: Exception | None = None
        self._restarts = 0
        self._metrics: dict[str, float] = {}

    async def generate(self, request: Request) -> Generation:
        with suppress(Lost):
            async with self.router.place(request.group) as sampler:
                return await sampler.generate(request)
        return NOTHING

    async def interrupt(self) -> None:
        async with self._turn:
            await self._close_for(Replica.drain, [sampler for sampler in self._samplers if sampler.is_open])

    async def update(self, version: int) -> None:
        self._supervisors = self._supervisors or [asyncio.create_task(self._supervise(make)) for make in self._makers]
        async with self._turn:
            self._version, self._may_read_weights = version, True
            self._changed.set()
            await self._deliver()
        await self._until(lambda: not self._yet_to_serve and any(sampler.is_open for sampler in self._samplers))

    async def release(self) -> None:
        async with self._turn:
            self._may_read_weights = False
            if self._shares_gpu:
                await _on_each(self._samplers, lambda sampler: sampler.sleep())
        if self._shares_gpu:
            await self._until(lambda: all(sampler.is_asleep for sampler in self._samplers))  # or has been ended

    def add_metrics(self, counts: dict[str, float]) -> None:
        for name, count in counts.items():
            self._metrics[name] = self._metrics.get(name, 0) + count

    def take_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return {**metrics, f"{self._config.key.removeprefix('rollout.')}/restarts": self._restarts}

    async def _deliver(self) -> None:
        alive = [sampler for sampler in self._samplers if not sampler.lost.done()]
        if not (behind := [one for one in alive if not one.is_open or one.version != self._version]):
            return
        began, label = time.perf_counter(), f"{LABEL_PREFIX}{self._run}-{self._version}"
        await asyncio.wrap_future(self._compute.submit(self._stage, label))
        self.router.forget_homes()
        await self._close_for(lambda sampler: self._deliver_to(sampler, label), behind)
        self.add_metrics({"time/delivery": time.perf_counter() - began})

    def _stage(self, label: str) -> None:
        if label != self._staged:
            if not self._weights.are_finite():  # otherwise the samplers would be blamed, and restarted
                raise RunError(
                    "The learner's weights are not finite, so they were not sent. The checkpoints are intact."
                )
            self._delivery.stage(label)
            self._staged = label
        if self._shares_gpu:
            self._weights.free_memory()

    async def _deliver_to(self, sampler: Replica, label: str) -> None:
        """If sending fails it stays paused: generating from half-loaded weights would kill a vLLM server."""
        await sampler.drain()
        await sampler.pause()
        await self._delivery.send(sampler, label)
        await sampler.resume(label, self._version)
        sampler.version = self._version
        gap = await self._probe.check(sampler, self._delivery.likely_fault)
        self._metrics["sampling/probe_gap"] = max(gap, self._metrics.get("sampling/probe_gap", 0))
        sampler.deliveries += 1

    async def _close_for(self, action: Callable[[Replica], Awaitable[None]], samplers: Sequence[Replica]) -> None:
        """They open again all at once, or the first would take every request."""
        await _on_each(samplers, action)
        for sampler in samplers:
            sampler.is_open = not sampler.lost.done()
        self.router.dispatch()
        self._changed.set()

    async def _supervise(self, make: Maker) -> None:
        failures, limit = 0, self._config.max_restarts
        try:
            while True:
                sampler = make()
                sampler.lost.add_done_callback(lambda _: self._changed.set())
                try:
                    cause = await self._serve(sampler, make)
                finally:
                    post_mortem = await self._end(sampler)
                failures = 1 if sampler.deliveries > 1 else failures + 1  # one that served a version starts afresh
                if make in self._yet_to_serve:
                    kind = UserError if cause.endswith("status 2") else RunError  # how vLLM rejects its arguments
                    raise kind(f"{sampler.name} did not start: {cause}. {post_mortem}")
                if failures > limit:
                    raise RunError(f"{sampler.name} is lost, after {limit} restarts in a row: {cause}. {post_mortem}")
                self._restarts += 1
                warn(f"{sampler.name} is lost: {cause}. Its work will be sent again. Restart {failures} of {limit}.")
        except Exception as error:
            self._failure = self._failure or error
            self.router.fail(self._failure)
            self._changed.set()

    async def _serve(self, sampler: Replica, make: Maker) -> str:
        """One life. Returns why it ended."""
        watch = None
        try:
            if self._shares_gpu:
                async with self._learner_waiting(sampler):
                    await asyncio.wrap_future(self._compute.submit(self._weights.free_memory))
                    await self._start(sampler)
            else:
                await self._start(sampler)
            watch = asyncio.create_task(sampler.watch())
            async with self._learner_waiting(sampler):
                await self._deliver()
            if sampler.deliveries:
                say(f"{sampler.name} is ready, with version {sampler.version} of the weights.")
                self._yet_to_serve.discard(make)
                self._changed.set()
            return await asyncio.shield(sampler.lost)
        except Lost as error:
            return str(error)
        finally:
            if watch:
                watch.cancel()

    async def _start(self, sampler: Replica) -> None:
        sampler.facts = await sampler.start()
        self.library_versions |= sampler.facts.library_versions
        self._samplers.append(sampler)

    async def _end(self, sampler: Replica) -> str:
        try:
            with suppress(Lost, RunError, TimeoutError):
                if sampler in self._samplers:
                    await asyncio.wait_for(self._delivery.leave(sampler), 6)
        finally:
            post_mortem = await sampler.end()
        with suppress(ValueError):
            self._samplers.remove(sampler)
        self._changed.set()
        return post_mortem

    @asynccontextmanager
    async def _learner_waiting(self, sampler: Replica) -> AsyncIterator[None]:
        """Inside, the learner's weights are those of `_version`, and it does not use its GPU."""
        while True:
            await self._until(lambda: self._may_read_weights or sampler.lost.done())
            if sampler.lost.done():
                raise Lost(sampler.lost.result())
            async with self._turn:
                if self._may_read_weights:
                    yield
                    return

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure


async def _on_each(samplers: Sequence[Replica], action: Callable[[Replica], Awaitable[None]]) -> None:
    """One that is lost on the way is its supervisor's concern."""
    for outcome in await asyncio.gather(*map(action, samplers), return_exceptions=True):
        if isinstance(outcome, BaseException) and not isinstance(outcome, Lost):
            raise outcome

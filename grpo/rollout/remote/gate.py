"""The engine that a Ray actor gives its rollout worker."""

import asyncio

from grpo.rollout.engines.interface import Generation, Request
from grpo.rollout.engines.vllm.server import Server
from grpo.rollout.remote.local import LocalCopy

_SECONDS_BETWEEN_ABORTS = 0.02


class GatedEngine:
    """An `Engine` that holds requests back from the actor's sampler while the trainer changes its weights.

    The trainer closes the gate with `interrupt`, delivers and checks the new weights past it, and opens it with
    `update`. Meanwhile episodes keep their environments, and rewards go on.
    """

    def __init__(self, sampler: LocalCopy | Server) -> None:
        self.library_versions: dict[str, str] = {}
        self.requests_in_sampler = 0
        self._sampler = sampler
        self._open = asyncio.Event()

    async def generate(self, request: Request) -> Generation:
        while not self._open.is_set():  # it may close again before a waiter wakes
            await self._open.wait()
        return await self.generate_past_gate(request)

    async def generate_past_gate(self, request: Request) -> Generation:
        """For the trainer's probe. It is counted as any request is, so that a hang in it is noticed."""
        self.requests_in_sampler += 1
        try:
            return await self._sampler.generate(request)
        finally:
            self.requests_in_sampler -= 1

    async def interrupt(self) -> None:
        self._open.clear()
        while self.requests_in_sampler:  # a request still on its way to a server misses an abort
            await self._sampler.abort()
            await asyncio.sleep(_SECONDS_BETWEEN_ABORTS)

    async def update(self, version: int) -> None:
        """Opens the gate. The sampler was given the weights, and their version, by the trainer."""
        self._open.set()

    async def release(self) -> None:
        """Does nothing, since the sampler shares nothing with the learner."""

    def take_metrics(self) -> dict[str, float]:
        return self._sampler.take_metrics() if isinstance(self._sampler, LocalCopy) else {}

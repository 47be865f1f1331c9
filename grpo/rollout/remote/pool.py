"""Hands groups to Ray workers, and takes them back from the detached buffer."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, cast

from grpo.buffer import DetachedReplayBuffer
from grpo.records import Response, Task
from grpo.rewards.scorer import Tally
from grpo.rollout.engines.fleet import Fleet
from grpo.rollout.engines.interface import NOTHING, Generation, Sampling
from grpo.rollout.engines.replica import Lost
from grpo.rollout.remote.handle import RemoteWorker
from grpo.runtime.errors import RunError


class WorkerPool:
    """`Rollouts` whose slots, versions and drafts stay with the trainer, so that a worker holds nothing irreplaceable.

    A lost worker's groups are handed out again under the same tickets, and the first of a ticket to arrive counts.
    """

    def __init__(self, engine: Fleet, buffer: DetachedReplayBuffer, tally: Tally) -> None:
        self.engine, self.tally, self._buffer = engine, tally, buffer
        self._tickets = count()
        self._expected: dict[int, tuple[asyncio.Future[list[Response]], str]] = {}
        self._collector: asyncio.Task[None] | None = None

    async def run(
        self,
        task: Task,
        sampling: Sampling,
        seeds: Sequence[int],
        trainer_state: Any,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Response]:
        self._collector = self._collector or asyncio.create_task(self._collect())
        drafts, ticket = drafts or [NOTHING] * len(seeds), next(self._tickets)
        arrival: asyncio.Future[list[Response]] = asyncio.get_running_loop().create_future()
        self._expected[ticket] = arrival, split
        while not arrival.done():
            with suppress(Lost):
                async with self.engine.router.place(ticket, len(seeds)) as sampler:
                    worker = cast(RemoteWorker, sampler)
                    arguments = ticket, task, sampling, seeds, drafts
                    unfinished, counts = await worker.ask("write", *arguments, is_timed=False)
                if split == "train":
                    self.engine.add_metrics(counts)
                if unfinished:
                    drafts[:] = unfinished
                    continue
                # Outside its place, so that a delivery does not wait for a slow reward.
                await worker.ask("score", ticket, task, trainer_state, split, is_timed=False)
                outcomes: list[asyncio.Future[Any]] = [arrival, self._collector]
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if self._collector.done():
                self._collector.result()
        return arrival.result()

    async def _collect(self) -> None:
        while True:
            try:
                ((ticket, responses, counted),) = await asyncio.to_thread(self._buffer.sample, timeout=1)
            except TimeoutError:  # so that the thread ends with the run
                continue
            except RuntimeError as error:
                raise RunError("The Ray actor that holds the rollout buffer is gone.") from error
            if ticket in self._expected:
                arrival, split = self._expected.pop(ticket)
                self.tally.add(split, *counted)
                arrival.set_result(responses)

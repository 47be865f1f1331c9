"""Hands groups to Ray workers, and takes them back from the detached buffer."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, cast

from grpo.buffer import DetachedReplayBuffer
from grpo.records import Task, Trajectory
from grpo.rewards.scorer import RolloutMetrics
from grpo.rollout.engines.fleet import Fleet
from grpo.rollout.engines.interface import NOTHING, Generation, SamplingParams
from grpo.rollout.engines.replica import Lost
from grpo.rollout.remote.actor import GroupJob
from grpo.rollout.remote.handle import RemoteWorker
from grpo.runtime.errors import RunError


class WorkerPool:
    """`Rollouts` from the workers on Ray. A group stays on one worker until it is scored, or that worker is lost.

    Slots, versions and a copy of the drafts stay with the trainer, so a worker holds nothing irreplaceable. A lost
    worker's groups are handed out again under the same tickets, and the first of a ticket to arrive counts.
    """

    def __init__(self, engine: Fleet, buffer: DetachedReplayBuffer, metrics: RolloutMetrics) -> None:
        self.engine = engine
        self.metrics = metrics
        self._buffer = buffer
        self._tickets = count()
        self._expected: dict[int, tuple[asyncio.Future[list[Trajectory]], str]] = {}  # with each one's split
        self._collector: asyncio.Task[None] | None = None

    async def run(
        self,
        task: Task,
        sampling: SamplingParams,
        seeds: Sequence[int],
        trainer_state: Any,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Trajectory]:
        self._collector = self._collector or asyncio.create_task(self._collect())
        drafts = drafts or [NOTHING] * len(seeds)
        job = GroupJob(next(self._tickets), task, sampling, seeds, trainer_state, drafts, split)
        arrival: asyncio.Future[list[Trajectory]] = asyncio.get_running_loop().create_future()
        self._expected[job.ticket] = (arrival, split)
        while not arrival.done():
            with suppress(Lost):
                await self._run_on_a_worker(job)
                outcomes: list[asyncio.Future[Any]] = [arrival, self._collector]
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if self._collector.done():
                self._collector.result()  # raises why
        return arrival.result()

    async def _run_on_a_worker(self, job: GroupJob) -> None:
        async with self.engine.router.place(job.ticket, len(job.seeds)) as worker:
            counts = await cast(RemoteWorker, worker).run(job)
        if job.split == "train":
            self.engine.add_metrics(counts)

    async def _collect(self) -> None:
        while True:
            try:
                (handed_in,) = await asyncio.to_thread(self._buffer.sample, timeout=1)
            except TimeoutError:  # so that the thread ends with the run
                continue
            except RuntimeError as error:
                raise RunError("The Ray actor that holds the rollout buffer is gone.") from error
            ticket, trajectories, (failures, logged) = handed_in
            if ticket in self._expected:
                arrival, split = self._expected.pop(ticket)
                self.metrics.add(split, failures, logged)
                arrival.set_result(trajectories)

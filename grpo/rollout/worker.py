"""The rollout worker: it has an agent attempt one task several times, and scores the attempts as a group."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Protocol

from grpo.records import Task, Trajectory
from grpo.rewards.scorer import RolloutMetrics, Scorer
from grpo.rewards.text import as_logged
from grpo.rollout.agents.interface import Agent, AgentResult, Attempt
from grpo.rollout.engines.interface import NOTHING, Engine, Generation, SamplingParams
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError

MAX_FAILED_GROUPS_IN_A_ROW = 16


class Rollouts(Protocol):
    """Whatever makes groups: a `RolloutWorker` in this process, or a pool of them on Ray."""

    @property
    def engine(self) -> Engine: ...

    @property
    def metrics(self) -> RolloutMetrics: ...

    async def run(
        self,
        task: Task,
        sampling: SamplingParams,
        seeds: Sequence[int],
        trainer_state: Any,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Trajectory]:
        """A trajectory for each seed, scored as one group.

        It goes on from `drafts`, one for each seed, and keeps that list up to date. Rewards get `trainer_state`, and
        `metrics` gets the group's metrics under `split`.
        """


class RolloutWorker:
    """`Rollouts` from one engine, one agent and one scorer. With no scorer, its trajectories have no rewards.

    It runs the same in the trainer's process and in a Ray actor. Any number of groups may be running at once.
    """

    def __init__(self, engine: Engine, agent: Agent, scorer: Scorer | None = None) -> None:
        self.engine = engine
        self.metrics = scorer.metrics if scorer else RolloutMetrics([])
        self._agent = agent
        self._scorer = scorer
        self._group_numbers = count()
        self._failed_groups_in_a_row = 0
        self._has_reported_failure = False

    async def run(
        self,
        task: Task,
        sampling: SamplingParams,
        seeds: Sequence[int],
        trainer_state: Any = None,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Trajectory]:
        drafts = drafts or [NOTHING] * len(seeds)
        group = next(self._group_numbers)
        until_scored = AsyncExitStack()
        attempts = [
            Attempt(
                engine=self.engine,
                task=task,
                sampling=sampling,
                seed=seed,
                group=group,
                group_seed=seeds[0],
                draft=drafts[index],
                save_draft=partial(drafts.__setitem__, index),
                until_scored=until_scored,
            )
            for index, seed in enumerate(seeds)
        ]
        async with until_scored:
            results = await asyncio.gather(*(self._agent.run(attempt) for attempt in attempts))
            for result in results:
                self.metrics.add(split, failures={}, logged=result.metrics)
            self._watch_failures(results)
            trajectories = await self._score(task, results, trainer_state, split)
        return [_with_plain_messages(trajectory) for trajectory in trajectories]

    async def _score(
        self, task: Task, results: Sequence[AgentResult], trainer_state: Any, split: str
    ) -> list[Trajectory]:
        """Every attempt's trajectory. Rewards never see one that failed, so its scores are all missing."""
        if not self._scorer:
            return [result.trajectory for result in results]
        whole = [result.trajectory for result in results if not result.failure]
        if whole:
            environments = [result.environment for result in results if not result.failure]
            whole = await self._scorer.score(task, whole, trainer_state, split, environments)
        scored = iter(whole)
        return [
            replace(result.trajectory, scores=dict.fromkeys(self._scorer.names)) if result.failure else next(scored)
            for result in results
        ]

    def _watch_failures(self, results: Sequence[AgentResult]) -> None:
        """Reports the first attempt that fails, and ends the run when group after group has nothing else."""
        failures = [result.failure for result in results if result.failure]
        if failures and not self._has_reported_failure:
            self._has_reported_failure = True
            first = failures[0]
            warn(f"{first.culprit} failed, so that episode has no reward, and is counted. The cause: {first.cause}")
        if len(failures) < len(results):
            self._failed_groups_in_a_row = 0
            return
        self._failed_groups_in_a_row += 1
        if self._failed_groups_in_a_row >= MAX_FAILED_GROUPS_IN_A_ROW:
            last = failures[-1]
            raise RunError(f"{last.culprit} failed in {self._failed_groups_in_a_row} groups in a row: {last.cause}")


def _with_plain_messages(trajectory: Trajectory) -> Trajectory:
    """Turns its messages into JSON's types. Rewards got the tools' own objects, which a checkpoint cannot hold."""
    if trajectory.messages is None:
        return trajectory
    messages = as_logged(list(trajectory.messages))
    assert not isinstance(messages, str)
    return replace(trajectory, messages=messages)

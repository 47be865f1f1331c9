"""Generates and scores the responses to one task."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol

import numpy as np

from grpo.models.special_tokens import ResponseDecoder
from grpo.records import Response, Task, Trajectory
from grpo.rewards.scorer import Scorer, Tally
from grpo.rollout.agents.interface import Agent, Attempt
from grpo.rollout.engines.interface import NOTHING, Engine, Generation, Request, Sampling


class Rollouts(Protocol):
    """A worker in this process, or a pool of them elsewhere."""

    @property
    def engine(self) -> Engine: ...

    @property
    def tally(self) -> Tally: ...

    async def run(
        self,
        task: Task,
        sampling: Sampling,
        seeds: Sequence[int],
        trainer_state: Any,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Response]:
        """A response for each seed, scored as one group. It goes on from `drafts`, and keeps them up to date."""


class RolloutWorker:
    """Has an agent make a group's trajectories with an engine."""

    def __init__(self, engine: Engine, agent: Agent) -> None:
        self.engine = engine
        self._agent = agent
        self._group_numbers = count()

    async def run(self, task: Task, sampling: Sampling, seeds: Sequence[int]) -> list[Trajectory]:
        group = next(self._group_numbers)
        drafts = [NOTHING] * len(seeds)
        attempts = [
            Attempt(self.engine, task, sampling, seed, group, seeds[0], NOTHING, partial(drafts.__setitem__, index))
            for index, seed in enumerate(seeds)
        ]
        results = await asyncio.gather(*map(self._agent.run, attempts))
        return [result.trajectory for result in results]


class ResponseWorker:
    def __init__(self, engine: Engine, scorer: Scorer, tokenizer: Any) -> None:
        self.engine = engine
        self._scorer = scorer
        self._decoder = ResponseDecoder(tokenizer)
        self._groups = count()

    @property
    def tally(self) -> Tally:
        return self._scorer.tally

    async def run(
        self,
        task: Task,
        sampling: Sampling,
        seeds: Sequence[int],
        trainer_state: Any,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Response]:
        drafts, group = drafts or [NOTHING] * len(seeds), next(self._groups)

        async def finish(index: int) -> None:
            while (draft := drafts[index]).finish_reason == "abort":
                request = continuation(task, sampling, seeds[index], draft, group)
                drafts[index] = draft.followed_by(await self.engine.generate(request))

        await asyncio.gather(*map(finish, range(len(seeds))))
        responses = [as_response(task, draft, self._decoder) for draft in drafts]
        return await self._scorer.score(task, responses, trainer_state, split)


def continuation(task: Task, sampling: Sampling, seed: int, draft: Generation, group: int) -> Request:
    return Request(task.prompt_ids, sampling, seed, tuple(draft.ids.tolist()), group)


def as_response(task: Task, draft: Generation, decoder: ResponseDecoder) -> Response:
    return Response(
        prompt=task.prompt,
        prompt_ids=task.prompt_ids,
        ids=draft.ids,
        logprobs=draft.logprobs,
        versions=draft.versions,
        loss_mask=np.ones(len(draft.ids), np.bool_),
        finish_reason=draft.finish_reason,
        text=decoder.decode(draft.ids.tolist()),
        extras={"completion_prefix": task.completion_prefix} if task.completion_prefix else {},
    )

"""Generates and scores the responses to one task."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from grpo.rewards.scorer import Scorer
from grpo.rollout.engine import NOTHING, Engine, Generation, Request, Sampling
from grpo.runtime.records import Response, Task


class RolloutWorker:
    def __init__(self, engine: Engine, scorer: Scorer, tokenizer: Any) -> None:
        self.engine, self.scorer, self._tokenizer = engine, scorer, tokenizer
        self._groups = count()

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
        drafts, group = drafts or [NOTHING] * len(seeds), next(self._groups)

        async def finish(index: int) -> None:
            while (draft := drafts[index]).finish_reason == "abort":
                request = Request(task.prompt_ids, sampling, seeds[index], tuple(draft.ids.tolist()), group)
                drafts[index] = draft.followed_by(await self.engine.generate(request))

        await asyncio.gather(*map(finish, range(len(seeds))))
        return await self.scorer.score(task, [self._response(task, draft) for draft in drafts], trainer_state, split)

    def _response(self, task: Task, draft: Generation) -> Response:
        return Response(
            prompt=task.prompt,
            prompt_ids=task.prompt_ids,
            ids=draft.ids,
            logprobs=draft.logprobs,
            versions=draft.versions,
            loss_mask=np.ones(len(draft.ids), np.bool_),
            finish_reason=draft.finish_reason,
            text=self._tokenizer.decode(draft.ids.tolist(), skip_special_tokens=True),
        )

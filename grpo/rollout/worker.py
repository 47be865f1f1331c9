"""Generates and scores the responses to one task."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo.rewards.scorer import Scorer
from grpo.rollout.engine import Engine, Generation, Request, Sampling
from grpo.runtime.records import Response, Task


class RolloutWorker:
    def __init__(self, engine: Engine, scorer: Scorer, tokenizer: Any) -> None:
        self.engine, self.scorer, self._tokenizer = engine, scorer, tokenizer

    async def run(self, task: Task, sampling: Sampling, seeds: Sequence[int], trainer_state: Any) -> list[Response]:
        """A response for each seed, scored as one group."""
        responses = await asyncio.gather(*(self._respond(task, sampling, seed) for seed in seeds))
        return await self.scorer.score(task, responses, trainer_state)

    async def _respond(self, task: Task, sampling: Sampling, seed: int) -> Response:
        parts: list[Generation] = []
        ids = task.prompt_ids[:0]
        while not parts or parts[-1].finish_reason == "abort":
            parts.append(await self.engine.generate(Request(task.prompt_ids, sampling, seed, tuple(ids.tolist()))))
            ids = np.concatenate([ids, parts[-1].ids])
        return Response(
            prompt=task.prompt,
            prompt_ids=task.prompt_ids,
            ids=ids,
            logprobs=np.concatenate([part.logprobs for part in parts]),
            versions=np.concatenate([part.versions for part in parts]),
            loss_mask=np.ones(len(ids), np.bool_),
            finish_reason=parts[-1].finish_reason,
            text=self._tokenizer.decode(ids.tolist(), skip_special_tokens=True),
        )

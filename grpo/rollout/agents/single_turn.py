"""The agent that answers a prompt with one response."""

from typing import Any

import numpy as np

from grpo.models.special_tokens import ResponseDecoder
from grpo.records import TokenSequence, Trajectory
from grpo.rollout.agents.interface import AgentResult, Attempt, generate_to_end
from grpo.rollout.engines.interface import Request


class SingleTurnAgent:
    """An `Agent` whose trajectory is one response. Its draft is all of its state, so it loses no token to a resume."""

    def __init__(self, tokenizer: Any) -> None:
        self._decoder = ResponseDecoder(tokenizer)

    async def run(self, attempt: Attempt) -> AgentResult:
        task = attempt.task
        request = Request(task.prompt_ids, attempt.sampling, attempt.seed, group=attempt.group, images=task.images)
        response = await generate_to_end(attempt.engine, request, attempt.draft, attempt.save_draft)
        sequence = TokenSequence(
            prompt_ids=task.prompt_ids,
            ids=response.ids,
            logprobs=response.logprobs,
            versions=response.versions,
            loss_mask=np.ones(len(response.ids), np.bool_),
            images=task.images,
            routing=response.routing,
        )
        trajectory = Trajectory(
            prompt=task.prompt,
            sequences=(sequence,),
            finish_reason=response.finish_reason,
            text=self._decoder.decode(response.ids.tolist()),
            extras={"completion_prefix": task.completion_prefix} if task.completion_prefix else {},
            string_prompt=task.string_prompt,
        )
        return AgentResult(trajectory)

    def close(self) -> None:
        pass

"""Samples and scores the held-out prompts."""

import asyncio
from collections.abc import Sequence
from typing import Any

from grpo.rollout.engine import Sampling
from grpo.rollout.worker import Rollouts
from grpo.runtime.records import Response, Task
from grpo.runtime.seeds import derive_seed


async def sample_held_out(
    worker: Rollouts, tasks: Sequence[Task], sampling: Sampling, group_size: int, seed: int, trainer_state: Any
) -> list[Response]:
    """Every evaluation of a run uses the same random numbers, so that a change in score is the policy's."""

    async def group(task: Task) -> list[Response]:
        seeds = [derive_seed(seed, "eval", task.prompt_id, index) for index in range(group_size)]
        return await worker.run(task, sampling, seeds, trainer_state, split="eval")

    return [response for responses in await asyncio.gather(*map(group, tasks)) for response in responses]

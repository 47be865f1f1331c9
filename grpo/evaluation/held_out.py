"""Samples and scores held-out prompts."""

import asyncio
from collections.abc import Sequence
from typing import Any

from grpo.records import Task, Trajectory
from grpo.rollout.engines.interface import SamplingParams
from grpo.rollout.worker import Rollouts
from grpo.runtime.seeds import derive_seed


async def sample_group(
    worker: Rollouts, task: Task, sampling: SamplingParams, size: int, seed: int, trainer_state: Any
) -> list[Trajectory]:
    """`size` scored trajectories of one task.

    Every evaluation with this seed uses the same random numbers, so that a change in score is the policy's.
    """
    seeds = [derive_seed(seed, "eval", task.prompt_id, index) for index in range(size)]
    return await worker.run(task, sampling, seeds, trainer_state, split="eval")


async def sample_held_out(
    worker: Rollouts, tasks: Sequence[Task], sampling: SamplingParams, group_size: int, seed: int, trainer_state: Any
) -> list[Trajectory]:
    """`group_size` scored trajectories of each task, in the order of the tasks."""
    groups = (sample_group(worker, task, sampling, group_size, seed, trainer_state) for task in tasks)
    return [trajectory for group in await asyncio.gather(*groups) for trajectory in group]

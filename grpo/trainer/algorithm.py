"""The parts of the algorithm that act on whole groups."""

import sys
from collections.abc import Sequence
from functools import partial

from grpo.buffer import GroupAwareReplayBuffer
from grpo.buffer.advantages import group_advantages
from grpo.curriculum.sources import TaskSource
from grpo.rewards.functions import Reward
from grpo.rollout.engine import Sampling
from grpo.rollout.scheduler import Scheduler
from grpo.trainer.config import GRPOConfig


class Algorithm:
    """The leader makes it before any weights load."""

    def __init__(self, config: GRPOConfig, rewards: Sequence[Reward]) -> None:
        self._config = config

    def scheduler(self, source: TaskSource, sampling: Sampling, max_staleness: int) -> Scheduler:
        config = self._config
        buffer = _buffer(config, max_staleness)
        return Scheduler(source, buffer, sampling, config.rollout.prompts_per_step, config.seed, max_staleness)


def _buffer(config: GRPOConfig, max_staleness: int) -> GroupAwareReplayBuffer:
    loss = config.loss
    return GroupAwareReplayBuffer(
        config.rollout.group_size,
        max_groups=sys.maxsize,  # the scheduler's slots bound it, and a checkpoint may come from a run with more
        max_staleness=max_staleness,
        expire_after=None,  # an engine finishes every group or ends the run, however long that takes
        advantage_fn=partial(group_advantages, scale=loss.scale_rewards == "group", std=loss.reward_std),
    )

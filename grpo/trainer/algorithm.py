"""The parts of the algorithm that act on whole groups."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo.buffer import GroupAwareReplayBuffer, GroupBufferEntry
from grpo.buffer.advantages import Table, batch_advantages, normalized_sum
from grpo.curriculum.sources import TaskSource
from grpo.rewards.functions import Reward
from grpo.rollout.engine import Sampling
from grpo.rollout.scheduler import Scheduler
from grpo.runtime.records import Response
from grpo.trainer.config import GRPOConfig
from grpo.trainer.custom_loss import custom_loss
from grpo.trainer.user_functions import UserFunction

_ARGUMENTS = ("rewards", "scores", "lengths", "truncated")


class Algorithm:
    """The leader makes it before any weights load, which finds and checks the user's functions."""

    def __init__(self, config: GRPOConfig, rewards: Sequence[Reward]) -> None:
        self._config, self._weights = config, {reward.name: reward.weight for reward in rewards}
        if loss := custom_loss(config.loss):
            loss.try_out()
        self._estimator = _if_named("loss.advantage", config.loss.advantage)

    def scheduler(self, source: TaskSource, sampling: Sampling, max_staleness: int) -> Scheduler:
        rollout = self._config.rollout
        buffer = GroupAwareReplayBuffer(
            rollout.group_size,
            max_groups=sys.maxsize,  # the scheduler's slots bound it, and a checkpoint may come from a run with more
            max_staleness=max_staleness,
            expire_after=None,  # an engine finishes every group or ends the run, however long that takes
        )
        return Scheduler(
            source, buffer, sampling, rollout.prompts_per_step, self._config.seed, max_staleness, self.set_advantages
        )

    def set_advantages(self, batch: Sequence[GroupBufferEntry]) -> None:
        """Replaces those that the buffer gave each group alone."""
        arguments = self._arguments([group.responses for group in batch])
        for group, row in zip(batch, self._advantages(arguments).tolist(), strict=True):
            group.advantages = [None if reward is None else one for reward, one in zip(group.rewards, row, strict=True)]

    def _advantages(self, arguments: dict[str, Any]) -> Table:
        loss = self._config.loss
        if self._estimator:
            return _estimated(self._estimator, arguments)
        if loss.multi_objective_aggregation == "normalize_then_sum":
            return normalized_sum(list(arguments["scores"].values()), list(self._weights.values()), loss.reward_std)
        leave_one_out = loss.advantage == "leave_one_out"
        return batch_advantages(arguments["rewards"], loss.scale_rewards, loss.reward_std, leave_one_out)

    def _arguments(self, groups: Sequence[Sequence[Response]]) -> dict[str, Any]:
        """Arrays of [groups, responses]. A response whose total is missing has no scores either."""
        rewards = np.array([[one.reward for one in group] for group in groups], np.float64)
        scores = {
            name: np.array([[one.scores.get(name) for one in group] for group in groups], np.float64)
            for name in self._weights
        }
        return {
            "rewards": rewards,
            "scores": {name: np.where(np.isnan(rewards), np.nan, table) for name, table in scores.items()},
            "lengths": np.array([[one.loss_mask.sum() for one in group] for group in groups]),
            "truncated": np.array([[one.finish_reason == "length" for one in group] for group in groups]),
        }


def _if_named(setting: str, value: str) -> UserFunction | None:
    return UserFunction(setting, value, _ARGUMENTS) if ":" in value else None


def _estimated(estimator: UserFunction, arguments: dict[str, Any]) -> Table:
    is_scored = ~np.isnan(arguments["rewards"])
    result = estimator(arguments)
    try:
        advantages = np.asarray(result, np.float64)
    except (TypeError, ValueError, RuntimeError):
        advantages = np.empty(0)
    if advantages.shape != is_scored.shape:
        raise estimator.wrong_result(f"an array of the rewards' shape, {list(is_scored.shape)}", result)
    if not np.isfinite(advantages[is_scored]).all():
        raise estimator.wrong_result("a finite advantage for each reward (a missing one is NaN)", result)
    return advantages

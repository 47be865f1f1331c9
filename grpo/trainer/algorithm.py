"""The parts of the algorithm that act on whole groups."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from grpo.algorithms.custom_loss import custom_loss
from grpo.algorithms.user_functions import UserFunction
from grpo.buffer import GroupBufferEntry
from grpo.buffer.advantages import Table, batch_advantages, is_flat, normalized_sum
from grpo.curriculum.sources import TaskSource
from grpo.records import Response
from grpo.rewards.functions import Reward
from grpo.rollout.engines.interface import Sampling
from grpo.rollout.scheduler import Scheduler, make_scheduler
from grpo.runtime.errors import UserError
from grpo.trainer.config import RunConfig

_ARGUMENTS = ("rewards", "scores", "lengths", "truncated")


class Algorithm:
    """The leader makes it before any weights load, which finds and checks the user's functions."""

    def __init__(self, config: RunConfig, rewards: Sequence[Reward]) -> None:
        self._config, self._weights = config, {reward.name: reward.weight for reward in rewards}
        if loss := custom_loss(config.loss):
            loss.try_out()
        self._estimator = _if_named("loss.advantage", config.loss.advantage)
        self._filter = _if_named("rollout.group_filter", config.rollout.group_filter)
        if (name := config.rollout.group_filter_reward) and name not in self._weights:
            raise UserError(
                f"rollout.group_filter_reward: {name!r} is none of the rewards: {', '.join(self._weights)}."
            )

    def scheduler(self, source: TaskSource, sampling: Sampling, max_staleness: int) -> Scheduler:
        config = self._config
        keeps = None if config.rollout.group_filter == "none" else self._keeps
        return make_scheduler(source, config.rollout, sampling, config.seed, max_staleness, keeps, self.set_advantages)

    def set_advantages(self, batch: Sequence[GroupBufferEntry]) -> None:
        """Replaces those that the buffer gave each group alone."""
        arguments = self._arguments([one for group in batch for one in group.responses], (len(batch), -1))
        for group, row in zip(batch, self._advantages(arguments).tolist(), strict=True):
            group.advantages = [None if reward is None else one for reward, one in zip(group.rewards, row, strict=True)]

    def _keeps(self, responses: Sequence[Response]) -> bool:
        arguments = self._arguments([one for one in responses if one.reward is not None])
        if name := self._config.rollout.group_filter_reward:
            arguments["rewards"] = arguments["scores"][name]
        if not self._filter:
            return not is_flat(arguments["rewards"])
        verdict = self._filter(arguments)
        if not isinstance(verdict, bool | np.bool_):
            raise self._filter.wrong_result("True or False", verdict)
        return bool(verdict)

    def _advantages(self, arguments: dict[str, Any]) -> Table:
        loss = self._config.loss
        if self._estimator:
            return _estimated(self._estimator, arguments)
        if loss.multi_objective_aggregation == "normalize_then_sum":
            return normalized_sum(list(arguments["scores"].values()), list(self._weights.values()), loss.reward_std)
        leave_one_out = loss.advantage == "leave_one_out"
        return batch_advantages(arguments["rewards"], loss.scale_rewards, loss.reward_std, leave_one_out)

    def _arguments(self, responses: Sequence[Response], shape: Sequence[int] = (-1,)) -> dict[str, Any]:
        """What is missing is NaN. A response whose total is missing has no scores either."""

        def array(values: Iterable[Any], kind: type = float) -> Any:
            return np.array(list(values), kind).reshape(shape)

        return {
            "rewards": array(one.reward for one in responses),
            "scores": {
                name: array(None if one.reward is None else one.scores.get(name) for one in responses)
                for name in self._weights
            },
            "lengths": array((one.loss_mask.sum() for one in responses), int),
            "truncated": array((one.finish_reason == "length" for one in responses), bool),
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

"""Turns rewards into advantages. A missing reward has no advantage, and no part in the others'."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from grpo.algorithms.config import LossConfig
from grpo.algorithms.rewards import function_of_rewards, is_flat, reward_arrays
from grpo.learner.user_function import UserFunction
from grpo.records import Group

Deviation = Literal["population", "sample"]
Values = NDArray[np.float64]  # [groups, group size], NaN where missing

# For each kind of standard deviation: the degrees of freedom that it gives up, and the term that guards the division.
_DEVIATIONS = {"population": (0, 1e-8), "sample": (1, 1e-4)}


class AdvantageEstimator:
    """The estimator that the settings choose. Making it finds and checks a user's own."""

    def __init__(self, config: LossConfig, reward_weights: Mapping[str, float]) -> None:
        self._config = config
        self._reward_weights = reward_weights
        self._custom = function_of_rewards("loss.advantage", config.advantage)

    def __call__(self, batch: Sequence[Group]) -> list[Group]:
        """The same groups, with each trajectory's `advantage` set."""
        trajectories = [trajectory for group in batch for trajectory in group.trajectories]
        advantages = self._estimate(reward_arrays(trajectories, self._reward_weights, shape=(len(batch), -1)))
        return [_with_advantages(group, own) for group, own in zip(batch, advantages.tolist(), strict=True)]

    def _estimate(self, arrays: dict[str, Any]) -> Values:
        config = self._config
        if self._custom:
            return _custom_advantages(self._custom, arrays)
        if config.multi_objective_aggregation == "normalize_then_sum" and self._reward_weights:
            scores = list(arrays["scores"].values())
            return normalized_sum(scores, list(self._reward_weights.values()), config.reward_std)
        leave_one_out = config.advantage == "leave_one_out"
        return batch_advantages(arrays["rewards"], config.scale_rewards, config.reward_std, leave_one_out)


def batch_advantages(
    rewards: Values, scale: Literal["group", "batch", "none"], std: Deviation, leave_one_out: bool = False
) -> Values:
    """Each reward less its group's mean, over the standard deviation of the group's or the batch's rewards."""
    advantages = np.array([_centred(group) for group in rewards])
    if leave_one_out:  # a reward less the mean of the other n - 1 is n / (n - 1) times as far from the mean of all
        counts = np.isfinite(rewards).sum(1, keepdims=True)
        advantages *= counts / (counts - 1)
    if scale == "group":
        return advantages / np.array([[_divisor(group, std)] for group in rewards])
    if scale == "batch":
        return advantages / _divisor(rewards, std)
    return advantages


def normalized_sum(scores: Sequence[Values], weights: Sequence[float], std: Deviation) -> Values:
    """Each function's scores are normalised within their groups, and the weighted sum over the batch."""
    parts = [weight * batch_advantages(own, "group", std) for own, weight in zip(scores, weights, strict=True)]
    summed = np.where(np.isnan(parts).all(0), np.nan, np.nansum(parts, 0))
    # Where functions cancel, the division would magnify what rounding leaves.
    summed[np.abs(summed) < 1e-6 * np.abs(weights).max()] = 0
    return summed / _divisor(summed, std)  # its mean is already 0, as each part's is


def _centred(rewards: Values) -> Values:
    if is_flat(rewards):  # the mean of equal numbers can round away from them, and a division would magnify that
        return rewards - rewards
    return rewards - rewards[~np.isnan(rewards)].mean()


def _divisor(rewards: Values, std: Deviation) -> float:
    if is_flat(rewards):
        return 1.0
    ddof, guard = _DEVIATIONS[std]
    return float(rewards[~np.isnan(rewards)].std(ddof=ddof)) + guard


def _custom_advantages(estimator: UserFunction, arrays: dict[str, Any]) -> Values:
    is_scored = ~np.isnan(arrays["rewards"])
    result = estimator(arrays)
    try:
        advantages = np.asarray(result, np.float64)
    except (TypeError, ValueError, RuntimeError):
        advantages = np.empty(0)
    if advantages.shape != is_scored.shape:
        raise estimator.wrong_result(f"an array of the rewards' shape, {list(is_scored.shape)}", result)
    if not np.isfinite(advantages[is_scored]).all():
        raise estimator.wrong_result("a finite advantage for each reward (a missing one is NaN)", result)
    return advantages


def _with_advantages(group: Group, advantages: Sequence[float]) -> Group:
    trajectories = [
        replace(trajectory, advantage=None if trajectory.reward is None else advantage)
        for trajectory, advantage in zip(group.trajectories, advantages, strict=True)
    ]
    return replace(group, trajectories=tuple(trajectories))

"""Trajectories' rewards as arrays, which advantage estimators and group filters take."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from grpo.learner.user_function import UserFunction
from grpo.records import Trajectory
from grpo.rewards.importing import find_function

_ARRAYS = ("rewards", "scores", "lengths", "truncated")


def reward_arrays(
    trajectories: Sequence[Trajectory], reward_names: Collection[str], shape: Sequence[int] = (-1,)
) -> dict[str, Any]:
    """An entry for each trajectory. What is missing is NaN, and one whose total is missing has no scores either."""

    def array(values: Iterable[Any], kind: type = float) -> Any:
        return np.array(list(values), kind).reshape(shape)

    def score(trajectory: Trajectory, name: str) -> float | None:
        return None if trajectory.reward is None else trajectory.scores.get(name)

    return {
        "rewards": array(one.reward for one in trajectories),
        "scores": {name: array(score(one, name) for one in trajectories) for name in reward_names},
        "lengths": array((one.sampled_tokens for one in trajectories), int),
        "truncated": array((one.finish_reason == "length" for one in trajectories), bool),
    }


def function_of_rewards(setting: str, value: str) -> UserFunction | None:
    """The user's function of those arrays, if the setting names one as file.py:function."""
    if ":" not in value:
        return None
    function, _ = find_function(value, setting)
    return UserFunction(f"{setting}: {value}", function, _ARRAYS)


def is_flat(rewards: Any) -> bool:
    """Whether the rewards that are present are all the same, which leaves nothing to learn from comparing them."""
    values = np.asarray(rewards, np.float64)
    return len(np.unique(values[~np.isnan(values)])) < 2

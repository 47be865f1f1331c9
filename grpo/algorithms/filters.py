"""Which finished groups are worth training on, for dynamic sampling."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from grpo.algorithms.rewards import function_of_rewards, is_flat, reward_arrays
from grpo.records import Trajectory
from grpo.rollout.config import RolloutConfig
from grpo.runtime.errors import UserError

KeepsGroup = Callable[[Sequence[Trajectory]], bool]


def choose_filter(config: RolloutConfig, reward_names: Collection[str]) -> KeepsGroup | None:
    """The test that `rollout.group_filter` names, or None if every group is kept."""
    custom = function_of_rewards("rollout.group_filter", config.group_filter)
    judged = config.group_filter_reward
    if judged and judged not in reward_names:
        raise UserError(f"rollout.group_filter_reward: {judged!r} is none of the rewards: {', '.join(reward_names)}.")

    def keeps(trajectories: Sequence[Trajectory]) -> bool:
        arrays = reward_arrays([one for one in trajectories if one.reward is not None], reward_names)
        if judged:
            arrays["rewards"] = arrays["scores"][judged]
        if not custom:
            return not is_flat(arrays["rewards"])
        verdict = custom(arrays)
        if not isinstance(verdict, bool | np.bool_):
            raise custom.wrong_result("True or False", verdict)
        return bool(verdict)

    return None if config.group_filter == "none" else keeps

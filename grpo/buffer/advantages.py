"""The advantages that `GroupAwareReplayBuffer` gives by default. A training run's are in `grpo.algorithms`."""

from collections.abc import Sequence

import numpy as np


def group_advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Each reward less the group's mean, over its standard deviation. A missing reward has no part and no advantage."""
    present = [reward for reward in rewards if reward is not None]
    if len(set(present)) < 2:  # the mean of equal numbers can round away from them, and a division would magnify that
        return [None if reward is None else 0.0 for reward in rewards]
    mean = float(np.mean(present))
    deviation = float(np.std(present)) + 1e-8
    return [None if reward is None else (reward - mean) / deviation for reward in rewards]

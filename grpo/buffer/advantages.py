"""Turns a group's rewards into advantages."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

# For each kind of standard deviation: the degrees of freedom it gives up, and the term that guards the division.
_DEVIATIONS = {"population": (0, 1e-8), "sample": (1, 1e-4)}


def group_advantages(
    rewards: Sequence[float | None], scale: bool = True, std: Literal["population", "sample"] = "population"
) -> list[float | None]:
    """A missing reward has no advantage and no part in the others'."""
    scores = np.array([reward for reward in rewards if reward is not None], dtype=np.float64)
    if scores.min() == scores.max():
        # The mean of equal numbers can round away from them, and the division would magnify that.
        return [None if reward is None else 0.0 for reward in rewards]
    ddof, guard = _DEVIATIONS[std]
    mean, divisor = scores.mean(), (scores.std(ddof=ddof) + guard if scale else 1.0)
    return [None if reward is None else float((reward - mean) / divisor) for reward in rewards]

"""Turns rewards into advantages. A missing reward has no advantage and no part in the others'."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Deviation = Literal["population", "sample"]
Table = NDArray[np.float64]  # [groups, group size], NaN where missing

# For each kind of standard deviation: the degrees of freedom it gives up, and the term that guards the division.
_DEVIATIONS = {"population": (0, 1e-8), "sample": (1, 1e-4)}


def group_advantages(
    rewards: Sequence[float | None], scale: bool = True, std: Deviation = "population"
) -> list[float | None]:
    (advantages,) = batch_advantages(np.array([rewards], np.float64), "group" if scale else "none", std)
    return [None if reward is None else float(one) for reward, one in zip(rewards, advantages, strict=True)]


def batch_advantages(
    rewards: Table, scale: Literal["group", "batch", "none"], std: Deviation, leave_one_out: bool = False
) -> Table:
    advantages = np.array([_centred(group) for group in rewards])
    if leave_one_out:  # a reward less the mean of the other n - 1 is n / (n - 1) times as far from the mean of all
        counts = np.isfinite(rewards).sum(1, keepdims=True)
        advantages *= counts / (counts - 1)
    if scale == "group":
        return advantages / np.array([[_divisor(group, std)] for group in rewards])
    return advantages / _divisor(rewards, std) if scale == "batch" else advantages


def normalized_sum(scores: Sequence[Table], weights: Sequence[float], std: Deviation) -> Table:
    """Each function's scores are normalised within their groups, and the weighted sum over the batch."""
    parts = [weight * batch_advantages(table, "group", std) for table, weight in zip(scores, weights, strict=True)]
    summed = np.where(np.isnan(parts).all(0), np.nan, np.nansum(parts, 0))
    # Where functions cancel, the division would magnify what rounding leaves.
    summed[np.abs(summed) < 1e-6 * np.abs(weights).max()] = 0
    return summed / _divisor(summed, std)  # its mean is already 0, as each part's is


def is_flat(rewards: Sequence[float | None] | NDArray[np.float64]) -> bool:
    return len(np.unique(_present(np.asarray(rewards, np.float64)))) < 2


def _centred(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    # The mean of equal numbers can round away from them, and a division would magnify that.
    return rewards - (rewards if is_flat(rewards) else _present(rewards).mean())


def _divisor(rewards: NDArray[np.float64], std: Deviation) -> float:
    ddof, guard = _DEVIATIONS[std]
    return 1.0 if is_flat(rewards) else float(_present(rewards).std(ddof=ddof)) + guard


def _present(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    return rewards[~np.isnan(rewards)]

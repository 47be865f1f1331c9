"""Estimators and 95% intervals. The unit is the prompt: responses to one prompt are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

Interval = list[float] | None

_Z = NormalDist().inv_cdf(0.975)


def share_interval(share: float, count: int) -> Interval:
    """Wilson's interval, which stays honest at 0 and 1. For a mean of values from 0 to 1 it errs on the wide side."""
    if not count:
        return None
    spread = _Z * math.sqrt(share * (1 - share) / count + (_Z / count / 2) ** 2)
    centre = share + _Z**2 / count / 2
    scale = 1 + _Z**2 / count
    low = (centre - spread) / scale
    high = (centre + spread) / scale
    return [max(0.0, min(low, share)), min(1.0, max(high, share))]


def mean_and_interval(values: ArrayLike, counts: ArrayLike | None = None) -> tuple[float | None, Interval]:
    """A mean and its interval, by the normal approximation.

    With `counts`, each value is a sum over that many things, and the mean is over the things.
    """
    sums = np.asarray(values, np.float64)
    sizes = np.ones_like(sums) if counts is None else np.asarray(counts, np.float64)
    if not sizes.sum():
        return None, None
    mean = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return mean, None
    residuals = sums - mean * sizes
    spread = float(_Z * residuals.std(ddof=1) / sizes.mean() / math.sqrt(len(sums)))
    return mean, [mean - spread, mean + spread]


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass (Chen et al. 2021)."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def best_of_n(scores: Sequence[float], truth: Sequence[float], n: int) -> float:
    """The mean `truth` of the highest-scored response, over every subset of n. Ties are broken evenly."""
    # A level is one distinct score, counted from the lowest.
    _, levels, counts = np.unique(scores, return_inverse=True, return_counts=True)
    subsets = math.comb(len(scores), n)
    chance_of_none_higher = [math.comb(up_to, n) / subsets for up_to in counts.cumsum().tolist()]
    chance_of_being_highest = np.diff([0, *chance_of_none_higher])
    mean_truth = np.bincount(levels, weights=truth) / counts
    return float(chance_of_being_highest @ mean_truth)


def doublings(most: int) -> list[int]:
    """1, 2, 4 and so on, ending with `most`."""
    return sorted({2**power for power in range(most.bit_length())} | {most})

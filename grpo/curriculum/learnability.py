"""The learnability sampler. It prefers tasks that are sometimes solved, whose success rate p has a high p(1 - p)."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, pvariance
from typing import Any

import numpy as np

from grpo.curriculum.config import LearnabilitySettings
from grpo.curriculum.space import Points, Space

_CANDIDATES = 1024
_PRIOR_RESULTS = 0.1  # the weight of p = 1/2, which makes a task far from any result look worth trying


def widened(extremes: Sequence[float], seen: Iterable[float]) -> list[float]:
    """The worst and the best performance so far, of the earlier `extremes` and those just `seen`. Empty before any."""
    values = [*extremes, *seen]
    return [min(values), max(values)] if values else []


def group_performance(rewards: Sequence[float], extremes: Sequence[float]) -> float:
    """A group's mean reward. A group with no rewards teaches nothing, so it counts as the worst so far."""
    return fmean(rewards) if rewards else extremes[0]


def binary_performance(rewards: Sequence[float], extremes: Sequence[float]) -> float:
    """The mean of a group that varies as much as this one, but whose rewards are all the worst or the best.

    So its p(1 - p) is this group's variance, which is what GRPO learns from. The plain mean would put a flat group of
    half marks at the peak. Of the two such means, it is the one nearer to the plain mean.
    """
    worst, best = extremes
    mean = group_performance(rewards, extremes)
    if set(rewards) <= {worst, best}:
        return mean
    middle = (worst + best) / 2
    distance = math.sqrt(max((best - middle) ** 2 - pvariance(rewards), 0))
    return min(middle + distance, best) if mean > middle else max(middle - distance, worst)


def success_rate(performance: Any, worst: float, best: float) -> Any:
    """A performance, or an array of them, on a scale from 0 at the worst to 1 at the best."""
    return (performance - worst) / ((best - worst) or 1)


def learnability(rate: Any) -> Any:
    """p(1 - p), scaled to 1 at its peak."""
    return 4 * rate * (1 - rate)


class Learnability:
    """A `Sampler` that draws tasks in proportion to p(1 - p).

    A task's p is a mean of recent results, weighted by a Gaussian kernel of their distance from it.
    """

    def __init__(self, settings: LearnabilitySettings, space: Space, points: Points, rates: np.ndarray) -> None:
        self._bandwidth = settings.bandwidth
        self._space = space
        self._points = points
        self._rates = rates

    def propose(self, count: int, generator: np.random.Generator) -> Points:
        candidates = self._space.rounded(generator.random((_CANDIDATES, self._points.shape[1])))
        weights = np.exp(-0.5 * _squared_distances(candidates, self._points) / self._bandwidth**2)
        successes = (weights @ self._rates.astype(np.float32)).astype(np.float64)
        rates = (successes + _PRIOR_RESULTS / 2) / (weights.sum(1) + _PRIOR_RESULTS)
        preferences = learnability(rates)
        return generator.choice(candidates, count, p=preferences / preferences.sum())


def _squared_distances(first: Points, second: Points) -> np.ndarray:
    """The squared distance of every pair, [first, second]. It is in float32, in which the kernel is faster."""
    squares = np.zeros((len(first), len(second)), dtype=np.float32)
    for ours, theirs in zip(first.T.astype(np.float32), second.T.astype(np.float32), strict=True):
        squares += np.subtract.outer(ours, theirs) ** 2
    return squares

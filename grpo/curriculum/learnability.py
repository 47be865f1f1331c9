"""Prefers tasks that are sometimes solved: those whose success rate p has a high p(1 - p)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from grpo.curriculum.config import LearnabilitySettings
from grpo.curriculum.space import Points, Space

_CANDIDATES = 1024
_PRIOR_RESULTS = 0.1  # the weight of p = 1/2, which makes a task far from any result look worth trying


def widened(extremes: Sequence[float], seen: Iterable[float]) -> list[float]:
    """The worst and the best so far; empty before any."""
    values = [*extremes, *seen]
    return [min(values), max(values)] if values else []


def success_rate(performance: Any, worst: float, best: float) -> Any:
    return (performance - worst) / ((best - worst) or 1)


def learnability(rate: Any) -> Any:
    """p(1 - p), scaled to 1 at its peak."""
    return 4 * rate * (1 - rate)


class Learnability:
    """p is a mean of recent results, weighted by a Gaussian kernel. Tasks are drawn in proportion to p(1 - p)."""

    def __init__(self, settings: LearnabilitySettings, space: Space, points: Points, rates: np.ndarray) -> None:
        self._space, self._points, self._rates, self._bandwidth = space, points, rates, settings.bandwidth

    def propose(self, count: int, generator: np.random.Generator) -> Points:
        candidates = self._space.rounded(generator.random((_CANDIDATES, self._points.shape[1])))
        squares = (candidates**2).sum(1)[:, None] - 2 * candidates @ self._points.T + (self._points**2).sum(1)
        weights = np.exp(-0.5 * squares.clip(0) / self._bandwidth**2)
        rates = (weights @ self._rates + _PRIOR_RESULTS / 2) / (weights.sum(1) + _PRIOR_RESULTS)
        return generator.choice(candidates, count, p=learnability(rates) / learnability(rates).sum())

"""Tasks as points of the unit cube, where the samplers work."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo.curriculum.config import ParameterRange
from grpo.runtime.errors import UserError

Points = NDArray[np.float64]  # [tasks, parameters]
Parameters = dict[str, float]


class Space:
    """Each value of an integer has an equal stretch of its axis."""

    def __init__(self, ranges: Mapping[str, ParameterRange]) -> None:
        self.ranges = dict(sorted(ranges.items()))

    def task_at(self, point: NDArray[np.float64]) -> Parameters:
        task = {}
        for (name, limits), share in zip(self.ranges.items(), point.tolist(), strict=True):
            value = min(limits.min_value + share * _width(limits), limits.max_value)
            task[name] = math.floor(value) if limits.integer else value
        return task

    def point_of(self, task: Mapping[str, Any]) -> list[float]:
        point = []
        for name, limits in self.ranges.items():
            low, high, width = limits.min_value, limits.max_value, _width(limits)
            slack = 1e-6 * max(abs(low), abs(high))  # it may have been through float32
            if not low - slack <= (value := as_number(task.get(name))) <= high + slack:
                raise UserError(f"{name} must be a number from {low:g} to {high:g}, not {task.get(name)!r:.40}.")
            point.append((value + limits.integer / 2 - low) / width if width else 0.5)
        return point

    def rounded(self, points: Points) -> Points:
        """Where the results of their tasks would lie: an integer's is in the middle of its stretch."""
        widths = np.array([_width(limits) or 1 for limits in self.ranges.values()])
        is_discrete = [limits.integer or not _width(limits) for limits in self.ranges.values()]
        return np.where(is_discrete, (np.floor(points * widths) + 0.5) / widths, points)

    def spread(self, count: int) -> list[Parameters]:
        """Tasks to evaluate on: a Latin hypercube, which covers each range evenly, and is the same in every run."""
        generator = np.random.default_rng(0)
        ranks = np.stack([generator.permutation(count) for _ in self.ranges], 1)
        return [self.task_at(point) for point in (ranks + 0.5) / count]


def as_number(value: Any) -> float:
    """NaN for anything else."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _width(limits: ParameterRange) -> float:
    return limits.max_value - limits.min_value + limits.integer

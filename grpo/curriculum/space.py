"""The space of a curriculum's tasks. Samplers see each task as a point of the unit cube, with an axis a parameter."""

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
    """Maps a task's parameters to a point of the unit cube, and back.

    Each value of an integer has an equal stretch of its axis, and its point is in the middle of that stretch.
    """

    def __init__(self, ranges: Mapping[str, ParameterRange]) -> None:
        self.ranges = dict(sorted(ranges.items()))

    def task_at(self, point: NDArray[np.float64]) -> Parameters:
        task = {}
        for (name, limits), share in zip(self.ranges.items(), point.tolist(), strict=True):
            value = min(limits.min_value + share * _width(limits), limits.max_value)
            task[name] = math.floor(value) if limits.integer else value
        return task

    def columns_at(self, points: Points) -> dict[str, NDArray[np.float64]]:
        """As `task_at`, for many points at once: an array for each parameter."""
        columns = {}
        for (name, limits), shares in zip(self.ranges.items(), points.T, strict=True):
            values = np.minimum(limits.min_value + shares * _width(limits), limits.max_value)
            columns[name] = np.floor(values) if limits.integer else values
        return columns

    def point_of(self, task: Mapping[str, Any]) -> list[float]:
        point = []
        for name, limits in self.ranges.items():
            low = limits.min_value
            high = limits.max_value
            value = as_number(task.get(name))
            slack = 1e-6 * max(abs(low), abs(high))  # it may have been through float32
            if not low - slack <= value <= high + slack:
                raise UserError(f"{name} must be a number from {low:g} to {high:g}, not {task.get(name)!r:.40}.")
            if limits.integer:
                value += 0.5
            width = _width(limits)
            point.append((value - low) / width if width else 0.5)
        return point

    def rounded(self, points: Points) -> Points:
        """The points, with each integer moved to the middle of its stretch, where its task's result would lie."""
        widths = np.array([_width(limits) or 1 for limits in self.ranges.values()])
        is_discrete = [limits.integer or not _width(limits) for limits in self.ranges.values()]
        stretches = np.minimum(np.floor(points * widths), widths - 1)  # 1 itself is in the last
        return np.where(is_discrete, (stretches + 0.5) / widths, points)

    def spread(self, count: int) -> list[Parameters]:
        """Tasks to evaluate on: a Latin hypercube, which covers each range evenly, and is the same in every run."""
        generator = np.random.default_rng(0)
        ranks = np.stack([generator.permutation(count) for _ in self.ranges], axis=1)
        return [self.task_at(point) for point in (ranks + 0.5) / count]


def as_number(value: Any) -> float:
    """The value as a float, or NaN if it is not a number."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _width(limits: ParameterRange) -> float:
    """The length of a parameter's range. That of an integer is the number of its values."""
    width = limits.max_value - limits.min_value
    return width + 1 if limits.integer else width

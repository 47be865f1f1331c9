"""`EpisodeStream`: a curriculum as SAC uses it. Thousands of episodes may end in a second, so tasks go in arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from grpo.curriculum.background import BackgroundBehavior
from grpo.curriculum.behavior import Behavior
from grpo.curriculum.config import ControlCurriculumConfig, LearnabilitySettings
from grpo.curriculum.space import Points

_RESULTS_PER_ENV = 4
_MOST_RESULTS = 1024  # the cost of a draw grows with them
_DRAWS_PER_EPISODE = 4  # a draw costs about the same for any number of tasks, so each serves a share of the envs


class EpisodeStream:
    """A queue of a `Behavior`'s proposals, as points of its `space`, for the episodes of `num_envs` environments."""

    def __init__(self, settings: ControlCurriculumConfig, num_envs: int, seed: int) -> None:
        if settings.sampler == "active":
            self._behavior: Behavior = BackgroundBehavior(settings, num_envs, seed)
        else:
            self._behavior = Behavior(_with_capacity_for(num_envs, settings), seed)
        self.space = self._behavior.space
        self.num_repeat = self._behavior.num_repeat  # 1 where episodes are pooled
        self._least_drawn = num_envs // _DRAWS_PER_EPISODE
        self._proposed = np.zeros((0, len(settings.parameters)))

    def take(self, count: int) -> Points:
        missing = count - len(self._proposed)
        if missing > 0:
            drawn = self._behavior.propose_points(math.ceil(max(missing, self._least_drawn) / self.num_repeat))
            self._proposed = np.concatenate([self._proposed, *[self.space.rounded(drawn)] * self.num_repeat])
        taken, self._proposed = np.split(self._proposed, [count])
        return taken

    def observe(self, points: Points, returns: np.ndarray) -> None:
        """Hears how episodes went."""
        self._behavior.record_attempts(np.column_stack([points, returns]).tolist())

    def count_step(self) -> None:
        """Hears that every environment has taken a step."""
        self._behavior.count_step()

    def close(self) -> None:
        self._behavior.close()

    def state_dict(self) -> dict[str, Any]:
        proposed = [self.space.task_at(point) for point in self._proposed]
        return {"behavior": self._behavior.state_dict(), "proposed": proposed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._behavior.load_state_dict(state["behavior"])
        points = [self.space.point_of(task) for task in state["proposed"]]
        self._proposed = np.reshape(points, (-1, len(self.space.ranges)))


def _with_capacity_for(num_envs: int, settings: ControlCurriculumConfig) -> ControlCurriculumConfig:
    """The settings, with room for a few episodes of each environment if the capacity is the default.

    One step of many environments can end more episodes than the default holds, and a rare success would be forgotten.
    """
    if settings.learnability.capacity != LearnabilitySettings().capacity:  # by value, as a saved config names them all
        return settings
    capacity = max(settings.learnability.capacity, min(_RESULTS_PER_ENV * num_envs, _MOST_RESULTS))
    return settings.model_copy(update={"learnability": settings.learnability.model_copy(update={"capacity": capacity})})

"""The tasks of one behaviour: rounds of results in, proposals out."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from grpo.curriculum.config import TaskSettings
from grpo.curriculum.learnability import Learnability, success_rate, widened
from grpo.curriculum.space import Parameters, Points, Space, as_number
from grpo.runtime.errors import UserError
from grpo.runtime.extras import require
from grpo.runtime.seeds import derive_seed


class Sampler(Protocol):
    """It is made from the results so far, and made again after each round."""

    def propose(self, count: int, generator: np.random.Generator) -> Points: ...


class Behavior:
    """Proposals follow from the seed, the number of earlier requests and the results, which are all its state."""

    def __init__(self, settings: TaskSettings, seed: int) -> None:
        if settings.sampler == "active":
            require("curriculum", "botorch", user="The active sampler")
        self._settings, self._seed, self.space = settings, seed, Space(settings.parameters)
        self._requests = self._rounds = 0
        self._waiting: list[list[float]] = []  # of the round under way: a point, then its performance
        self._results: list[list[float]] = []  # a point, its round, then the mean of its repeats
        self._extremes: list[float] = []
        self._has_own_scale = False
        self._sampler: Sampler | None = None

    def propose(self, count: int) -> list[Parameters]:
        settings = self._settings
        count = max(count, settings.num_batch) if settings.sampler == "active" else count
        generator = np.random.default_rng(derive_seed(self._seed, self._requests))
        points = generator.random((count, len(settings.parameters)))
        preferred = generator.random(count) >= settings.exploration
        if preferred.any() and (sampler := self._fitted()):
            points[preferred] = sampler.propose(int(preferred.sum()), generator)
        self._requests += 1
        return [self.space.task_at(point) for _ in range(settings.num_repeat) for point in points]

    def record(self, results: Iterable[tuple[Mapping[str, float], float]]) -> bool:
        """Returns whether a round was completed. If one result is refused, none is kept."""
        rows = list(map(self._row, results))
        if self._settings.sampler == "uniform":
            return False
        rows, size = self._waiting + rows, self._settings.num_repeat * self._settings.num_batch
        if self._settings.num_repeat > 1:  # a task's repeats go into one round, however far apart they came
            rows = [[*point, one] for point, repeats in _by_task(rows).items() for one in repeats]
        whole = len(rows) // size * size
        for start in range(0, whole, size):
            self._end_round(rows[start : start + size])
        self._waiting = rows[whole:]
        return whole > 0

    def place_between(self, extremes: Sequence[float]) -> None:
        """For a caller that knows what failure and success score, as from the single rewards behind each mean."""
        self._extremes, self._has_own_scale = list(extremes), True

    def state_dict(self) -> dict[str, Any]:
        return {
            "ranges": {name: limits.model_dump() for name, limits in self.space.ranges.items()},
            "requests": self._requests,
            "rounds": self._rounds,
            "waiting": list(self._waiting),
            "results": list(self._results),
            "extremes": list(self._extremes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["ranges"] != (ranges := self.state_dict()["ranges"]):
            raise UserError(f"The saved curriculum has the parameters {state['ranges']}, and this one has {ranges}.")
        self._requests, self._rounds, self._sampler = state["requests"], state["rounds"], None
        self._waiting, self._results, self._extremes = (list(state[key]) for key in ("waiting", "results", "extremes"))

    def _row(self, result: Any) -> list[float]:
        if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[0], Mapping):
            raise UserError(f"Each result must be a pair of a task and its performance, not {result!r:.80}.")
        task, performance = result
        if not math.isfinite(number := as_number(performance)):
            raise UserError(f"The performance on {task} is {performance!r:.40}. Leave out a task that has no result.")
        return [*self.space.point_of(task), number]

    def _end_round(self, rows: list[list[float]]) -> None:
        settings = self._settings
        new = [[*point, self._rounds, fmean(repeats)] for point, repeats in _by_task(rows).items()]
        capacity = (settings.active_learning if settings.sampler == "active" else settings.learnability).capacity
        self._results = (self._results + new)[-capacity:]
        self._extremes = widened(self._extremes, (row[-1] for row in rows))
        self._rounds, self._sampler = self._rounds + 1, None

    def _fitted(self) -> Sampler | None:
        """Fitting waits for a request, so that rounds which end together cost one fit."""
        settings = self._settings
        if self._sampler is None and self._results:
            table = np.array(self._results)
            points, rounds, performances = table[:, :-2], table[:, -2], table[:, -1]
            if settings.sampler == "learnability":
                worst, best = self._extremes
                are_rates = not self._has_own_scale and 0 <= worst <= best <= 1
                rates = performances if are_rates else success_rate(performances, worst, best)
                self._sampler = Learnability(settings.learnability, self.space, points, rates)
            elif settings.sampler == "active" and self._rounds >= max(2, settings.active_learning.warmup_steps):
                from grpo.curriculum.active import ActiveLearning

                self._sampler = ActiveLearning(settings.active_learning, points, rounds, performances)
        return self._sampler


def _by_task(rows: list[list[float]]) -> dict[tuple[float, ...], list[float]]:
    repeats = defaultdict(list)
    for *point, performance in rows:
        repeats[tuple(point)].append(performance)
    return repeats

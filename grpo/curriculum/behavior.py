"""`Behavior`: the curriculum of one family of tasks. It gathers their results in rounds, and proposes the next."""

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

# Results are flat lists of numbers, as they are saved.
Attempt = list[float]  # a task's point, then its performance
_Result = list[float]  # a task's point, its round, then the mean performance of its repeats


class Sampler(Protocol):
    """A way to choose tasks from the results so far. It is made anew after each round."""

    def propose(self, count: int, generator: np.random.Generator) -> Points: ...


class Behavior:
    """Proposes tasks, and learns from their results.

    Its proposals follow from the seed, the number of earlier requests and the results, which are all its state.
    """

    def __init__(self, settings: TaskSettings, seed: int) -> None:
        if settings.sampler == "active":
            require("curriculum", "botorch", user="The active sampler")
        self.space = Space(settings.parameters)
        self.num_repeat = settings.num_repeat
        self._settings = settings
        self._seed = seed
        self._requests = 0
        self._rounds = 0
        self._waiting: list[Attempt] = []  # of the round under way
        self._results: list[_Result] = []
        self._extremes: list[float] = []  # the worst and the best performance
        self._are_extremes_given = False
        self._sampler: Sampler | None = None

    def propose(self, count: int) -> list[Parameters]:
        """`count` tasks, or under active learning at least `num_batch`. The list comes `num_repeat` times."""
        points = self.propose_points(count)
        return [self.space.task_at(point) for _ in range(self._settings.num_repeat) for point in points]

    def propose_points(self, count: int) -> Points:
        """As `propose`, but it gives the tasks' points, and each only once."""
        settings = self._settings
        if settings.sampler == "active":
            count = max(count, settings.num_batch)
        generator = np.random.default_rng(derive_seed(self._seed, self._requests))
        points = generator.random((count, len(settings.parameters)))
        from_sampler = generator.random(count) >= settings.exploration  # the others stay uniform
        if from_sampler.any():
            # Fitting waits for a request, so that rounds which end together cost one fit.
            self._sampler = self._sampler or self._fit_sampler()
            if self._sampler:
                points[from_sampler] = self._sampler.propose(int(from_sampler.sum()), generator)
        self._requests += 1
        return points

    def record(self, results: Iterable[tuple[Mapping[str, float], float]]) -> bool:
        """Takes tasks with their performances, and says whether that ended a round. If one is refused, none is kept."""
        return self.record_attempts([self._checked_attempt(result) for result in results])

    def record_attempts(self, attempts: list[Attempt]) -> bool:
        """As `record`, for points that it proposed itself, with performances that are known to be finite."""
        settings = self._settings
        if settings.sampler == "uniform":
            return False
        attempts = self._waiting + attempts
        if settings.num_repeat > 1:  # a task's repeats go into one round, however far apart they came
            by_task = _performances_by_task(attempts)
            attempts = [[*point, performance] for point, repeats in by_task.items() for performance in repeats]
        round_size = settings.num_repeat * settings.num_batch
        whole_rounds = len(attempts) // round_size
        for index in range(whole_rounds):
            self._end_round(attempts[index * round_size : (index + 1) * round_size])
        self._waiting = attempts[whole_rounds * round_size :]
        return whole_rounds > 0

    def count_step(self) -> None:
        """Hears that SAC's environments have taken a step. That is the clock of a fit made in the background."""

    def close(self) -> None:
        """Ends the process that fits in the background, if there is one."""

    def set_extremes(self, extremes: Sequence[float]) -> None:
        """Says what failure and success score, for a caller that knows, as from the single rewards behind each mean."""
        self._extremes = list(extremes)
        self._are_extremes_given = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "ranges": self._ranges(),
            "requests": self._requests,
            "rounds": self._rounds,
            "waiting": list(self._waiting),
            "results": list(self._results),
            "extremes": list(self._extremes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        ranges = self._ranges()
        if state["ranges"] != ranges:
            raise UserError(f"The saved curriculum has the parameters {state['ranges']}, and this one has {ranges}.")
        self._requests = state["requests"]
        self._rounds = state["rounds"]
        self._waiting = list(state["waiting"])
        self._results = list(state["results"])
        self._extremes = list(state["extremes"])
        self._sampler = None

    def _ranges(self) -> dict[str, Any]:
        return {name: limits.model_dump() for name, limits in self.space.ranges.items()}

    def _checked_attempt(self, result: Any) -> Attempt:
        if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[0], Mapping):
            raise UserError(f"Each result must be a pair of a task and its performance, not {result!r:.80}.")
        task, performance = result
        number = as_number(performance)
        if not math.isfinite(number):
            raise UserError(f"The performance on {task} is {performance!r:.40}. Leave out a task that has no result.")
        return [*self.space.point_of(task), number]

    def _end_round(self, attempts: list[Attempt]) -> None:
        settings = self._settings
        capacity = settings.active_learning.capacity if settings.sampler == "active" else settings.learnability.capacity
        new = [[*point, self._rounds, fmean(repeats)] for point, repeats in _performances_by_task(attempts).items()]
        self._results = (self._results + new)[-capacity:]
        self._extremes = widened(self._extremes, [attempt[-1] for attempt in attempts])
        self._rounds += 1
        self._sampler = None

    def _fit_sampler(self) -> Sampler | None:
        """The sampler for the results so far. None while tasks are still to be uniform."""
        settings = self._settings
        if not self._results:
            return None
        results = np.array(self._results)
        points = results[:, :-2]
        rounds = results[:, -2]
        performances = results[:, -1]
        if settings.sampler == "learnability":
            return Learnability(settings.learnability, self.space, points, self._success_rates(performances))
        if settings.sampler == "active" and self._is_warmed_up():
            from grpo.curriculum.active import ActiveLearning  # BoTorch is optional, and slow to import

            return ActiveLearning(settings.active_learning, points, rounds, performances)
        return None

    def _is_warmed_up(self) -> bool:
        """Whether the active sampler has had its uniform rounds. It takes two to see a gain."""
        return self._rounds >= max(2, self._settings.active_learning.warmup_steps)

    def _success_rates(self, performances: np.ndarray) -> np.ndarray:
        """Performances on a scale from 0 to 1. Those that have always been within it are taken to be rates already."""
        worst, best = self._extremes
        if not self._are_extremes_given and 0 <= worst <= best <= 1:
            return performances
        return success_rate(performances, worst, best)


def _performances_by_task(attempts: list[Attempt]) -> dict[tuple[float, ...], list[float]]:
    repeats = defaultdict(list)
    for *point, performance in attempts:
        repeats[tuple(point)].append(performance)
    return repeats

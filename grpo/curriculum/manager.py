"""`TaskManager`: proposes each behaviour's tasks, and learns from their results."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from grpo.curriculum.config import TaskSettings
from grpo.curriculum.learnability import Learnability, success_rate
from grpo.curriculum.space import Parameters, Points, Space, as_number
from grpo.runtime.config import validate
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import check_format, write_text
from grpo.runtime.seeds import derive_seed

FORMAT_VERSION = 1


class TaskManager:
    """Use it from one thread at a time.

    Args:
        settings: Maps each behaviour's name to its `TaskSettings`, or to a dict of them.
        restore: Goes on from the state at `state_path`.
        state_path: A JSON file, which is rewritten at each change.
        seed: Decides the proposals, with the results.
    """

    def __init__(
        self,
        settings: Mapping[str, TaskSettings | Mapping[str, Any]] | None = None,
        restore: bool = False,
        *,
        state_path: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        self._behaviors = {name: _behavior(name, given, seed) for name, given in (settings or {}).items()}
        self._path = None if state_path is None else Path(state_path).expanduser()
        if restore:
            self._restore()
        elif self._path and self._path.exists() and self._path.stat().st_size:
            raise UserError(f"{self._path} exists. Pass restore=True to go on from it, or another state_path.")

    def get_tasks(self, behavior_name: str, num_samples: int) -> list[Parameters]:
        """`num_samples` tasks, or under active learning at least `num_batch`; the list comes `num_repeat` times."""
        if num_samples < 0:
            raise UserError(f"num_samples is {num_samples}, and cannot be negative.")
        tasks = self._find(behavior_name).propose(num_samples)
        self._save()
        return tasks

    def update(self, behavior_name: str, task_perfs: Iterable[tuple[Mapping[str, float], float]]) -> tuple[bool, bool]:
        """Takes tasks, each with its performance, higher being better.

        Returns whether that completed a round, so that the model changed, and whether the environments must be reset.
        No sampler here needs that: the tasks under way stay valid.
        """
        updated = self._find(behavior_name).record(task_perfs)
        self._save()
        return updated, False

    def state_dict(self) -> dict[str, Any]:
        """JSON values only."""
        behaviors = {name: behavior.state_dict() for name, behavior in self._behaviors.items()}
        return {"format_version": FORMAT_VERSION, "behaviors": behaviors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A behaviour that the state lacks is left as it is."""
        check_format("The task manager's state", state["format_version"], FORMAT_VERSION)
        for name, saved in state["behaviors"].items():
            if name not in self._behaviors or saved["ranges"] != self._behaviors[name].state_dict()["ranges"]:
                raise UserError(f"The saved state has {name!r} with {saved['ranges']}, and the settings do not.")
        for name, saved in state["behaviors"].items():
            self._behaviors[name].load_state_dict(saved)

    def _find(self, name: str) -> "Behavior":
        """What follows a `?` names a team."""
        if behavior := self._behaviors.get(name) or self._behaviors.get(name.partition("?")[0]):
            return behavior
        raise UserError(f"There is no behaviour {name!r}. There are: {', '.join(self._behaviors) or 'none'}.")

    def _save(self) -> None:
        if self._path:
            write_text(self._path, [json.dumps(self.state_dict())])

    def _restore(self) -> None:
        if not self._path or not self._path.is_file():
            raise UserError(f"restore=True, but there is no state at state_path ({self._path}).")
        try:
            self.load_state_dict(json.loads(self._path.read_bytes()))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self._path} is damaged, or is not a task manager's state. {brief(error)}") from None


class Sampler(Protocol):
    """It is made from the results so far, and made again after each round."""

    def propose(self, count: int, generator: np.random.Generator) -> Points: ...


class Behavior:
    """Proposals follow from the seed, the number of earlier requests and the results, which are all its state."""

    def __init__(self, settings: TaskSettings, seed: int) -> None:
        if settings.sampler == "active" and find_spec("botorch") is None:
            raise UserError("The active sampler needs BoTorch. Run pip install '.[curriculum]' in grpo's folder.")
        self._settings, self._seed, self.space = settings, seed, Space(settings.parameters)
        self._requests = self._rounds = 0
        self._waiting: list[list[float]] = []  # of the round under way: a point, then its performance
        self._results: list[list[float]] = []  # a point, its round, then the mean of its repeats
        self._extremes = [0.0, 1.0]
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
        rows = [[*self.space.point_of(task), _checked(task, performance)] for task, performance in results]
        if self._settings.sampler == "uniform":
            return False
        rows, size = self._waiting + rows, self._settings.num_repeat * self._settings.num_batch
        whole = len(rows) // size * size
        for start in range(0, whole, size):
            self._end_round(rows[start : start + size])
        self._waiting = rows[whole:]
        return whole > 0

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
        self._requests, self._rounds, self._sampler = state["requests"], state["rounds"], None
        self._waiting, self._results, self._extremes = (list(state[key]) for key in ("waiting", "results", "extremes"))

    def _end_round(self, rows: list[list[float]]) -> None:
        settings, repeats = self._settings, defaultdict(list)
        for *point, performance in rows:
            repeats[tuple(point)].append(performance)
        new = [[*point, self._rounds, fmean(performances)] for point, performances in repeats.items()]
        capacity = (settings.active_learning if settings.sampler == "active" else settings.learnability).capacity
        seen = [*self._extremes, *(row[-1] for row in rows)]
        self._results, self._extremes = (self._results + new)[-capacity:], [min(seen), max(seen)]
        self._rounds, self._sampler = self._rounds + 1, None

    def _fitted(self) -> Sampler | None:
        """Fitting waits for a request, so that rounds which end together cost one fit."""
        settings = self._settings
        if self._sampler is None and self._results:
            table = np.array(self._results)
            points, rounds, performances = table[:, :-2], table[:, -2], table[:, -1]
            if settings.sampler == "learnability":
                rates = success_rate(performances, *self._extremes)
                self._sampler = Learnability(settings.learnability, self.space, points, rates)
            elif settings.sampler == "active" and self._rounds >= max(2, settings.active_learning.warmup_steps):
                from grpo.curriculum.active import ActiveLearning

                self._sampler = ActiveLearning(settings.active_learning, points, rounds, performances)
        return self._sampler


def _behavior(name: str, given: Any, seed: int) -> Behavior:
    try:
        settings = validate(TaskSettings, given)
    except UserError as error:
        raise UserError(f"The behaviour {name!r}: {error}") from None
    if not settings.parameters:
        raise UserError(f"The behaviour {name!r} has no parameters.")
    return Behavior(settings, derive_seed(seed, name))


def _checked(task: Mapping[str, float], performance: Any) -> float:
    if not math.isfinite(number := as_number(performance)):
        raise UserError(f"The performance on {task} is {performance!r:.40}. Leave out a task that has no result.")
    return number

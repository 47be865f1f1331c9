"""Sources of prompts that follow a curriculum: rows of a data set, or what a generator makes."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from grpo.curriculum.config import CurriculumConfig
from grpo.curriculum.learnability import learnability, success_rate
from grpo.curriculum.sources import ShuffledTasks
from grpo.curriculum.space import Parameters, as_number
from grpo.curriculum.stream import Outcome, TaskStream
from grpo.runtime.errors import UserError
from grpo.runtime.records import Task
from grpo.runtime.seeds import derive_seed


class LearnableRows(ShuffledTasks):
    """Goes through the shuffle, and passes over a row by chance if its last group was nearly all right or all wrong.

    So it differs from the shuffle only from the second epoch on.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, config: CurriculumConfig) -> None:
        super().__init__(tasks, seed, shuffle)
        self._exploration = max(config.exploration, 0.01)  # or a data set that is all solved would never give a row
        self._means = np.full(max(task.prompt_id for task in tasks) + 1, np.nan)
        self._extremes = [0.0, 1.0]

    def next(self) -> Task:
        while True:
            task = super().next()
            preference = learnability(success_rate(self._means[task.prompt_id], *self._extremes))
            chance = derive_seed(self._seed, "keep", self._drawn) / 2**63
            if np.isnan(preference) or chance < self._exploration + (1 - self._exploration) * preference:
                return task

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        self._means[prompt_id], seen = fmean(rewards), [*self._extremes, *rewards]
        self._extremes = [min(seen), max(seen)]
        return _outcome(prompt_id, {}, rewards)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"means": self._means.copy(), "extremes": self._extremes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if len(state["means"]) != len(self._means):
            raise UserError("The checkpoint's curriculum was about other rows. Use the same data, or a new output_dir.")
        self._means, self._extremes = state["means"].copy(), state["extremes"]


class RowsByColumns(ShuffledTasks):
    """The parameters are columns. It gives the row nearest to each proposal, and of equally near ones any.

    The uniform sampler is the plain shuffle, with its choices logged.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, config: CurriculumConfig, table: str) -> None:
        super().__init__(tasks, seed, shuffle)
        self._is_uniform = config.sampler == "uniform"
        self._stream = TaskStream(config, derive_seed(seed, "curriculum"))
        self._points = np.array([self._point_of(task, table) for task in tasks])
        if len(outside := np.argwhere((self._points < 0) | (self._points > 1))):
            task, name = tasks[outside[0, 0]], list(self._stream.space.ranges)[outside[0, 1]]
            raise UserError(
                f"{table}, row {task.prompt_id + 1}: {name} is {task.columns[name]}, "
                f"outside the range in curriculum.parameters.{name}."
            )

    def next(self) -> Task:
        if self._is_uniform:
            return super().next()
        (wanted,) = self._stream.take(1)
        distances = ((self._points - self._stream.space.point_of(wanted)) ** 2).sum(1)
        nearest = np.flatnonzero(distances == distances.min())
        self._drawn += 1
        return self._tasks[nearest[derive_seed(self._seed, "row", self._drawn) % len(nearest)]]

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        columns = self.get(prompt_id).columns
        outcome = _outcome(prompt_id, {name: as_number(columns[name]) for name in self._stream.space.ranges}, rewards)
        self._stream.observe([outcome])
        return outcome

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stream": self._stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream.load_state_dict(state["stream"])

    def _point_of(self, task: Task, table: str) -> list[float]:
        try:
            return self._stream.space.point_of(task.columns)
        except UserError as error:
            raise UserError(f"{table}, row {task.prompt_id + 1}: {error}") from None


class GeneratedTasks:
    """`make` gives the same task for the same prompt id and parameters, so only those are saved."""

    epoch = 0.0

    def __init__(self, make: Callable[[int, Parameters], Task], seed: int, config: CurriculumConfig) -> None:
        self._make, self._stream = make, TaskStream(config, derive_seed(seed, "curriculum"))
        self._drawn = 0
        self._unanswered: dict[int, Parameters] = {}

    def next(self) -> Task:
        (self._unanswered[self._drawn],) = self._stream.take(1)
        self._drawn += 1
        return self.get(self._drawn - 1)

    def get(self, prompt_id: Any) -> Task:
        return self._make(prompt_id, self._unanswered[prompt_id])

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        outcome = _outcome(prompt_id, self._unanswered.pop(prompt_id), rewards)
        self._stream.observe([outcome])
        return outcome

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "unanswered": list(self._unanswered.items()), "stream": self._stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn, self._unanswered = state["drawn"], dict(state["unanswered"])
        self._stream.load_state_dict(state["stream"])


def _outcome(prompt_id: int, parameters: Parameters, rewards: Sequence[float]) -> Outcome:
    return {"prompt_id": prompt_id, "parameters": parameters, "performance": fmean(rewards)}

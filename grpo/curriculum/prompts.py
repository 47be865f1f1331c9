"""Sources of prompts that follow a curriculum: rows of a data set, or what a generator makes."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from grpo.curriculum.config import CurriculumConfig, ParameterRange
from grpo.curriculum.learnability import learnability, success_rate, widened
from grpo.curriculum.sources import Moves, ShuffledTasks
from grpo.curriculum.space import Parameters, Space, as_number
from grpo.curriculum.stream import Outcome, TaskStream
from grpo.records import Task
from grpo.runtime.errors import UserError
from grpo.runtime.seeds import derive_seed

MAX_HELD_OUT_IN_A_ROW = 1000


class LearnableRows(ShuffledTasks):
    """Goes through the shuffle, and passes over a row by chance if its last group was nearly all right or all wrong.

    So it differs from the shuffle only from the second epoch on.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, config: CurriculumConfig) -> None:
        super().__init__(tasks, seed, shuffle)
        self._exploration = max(config.exploration, 0.01)  # or a data set that is all solved would never give a row
        self._means = np.full(max(task.prompt_id for task in tasks) + 1, np.nan)
        self._extremes: list[float] = []

    def next(self) -> Task:
        while True:
            task = super().next()
            if np.isnan(mean := self._means[task.prompt_id]):
                return task
            preference = learnability(success_rate(mean, *self._extremes))
            chance = derive_seed(self._seed, "keep", self._drawn) / 2**63
            if chance < self._exploration + (1 - self._exploration) * preference:
                return task

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        self._extremes = widened(self._extremes, rewards)
        if self._extremes:
            self._means[prompt_id] = fmean(rewards) if rewards else self._extremes[0]
        return _outcome(prompt_id, {}, rewards)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"means": self._means.copy(), "extremes": self._extremes}

    def carried_over(self, state: dict[str, Any], moves: Moves) -> dict[str, Any]:
        if state.get("size") != len(moves):
            return state
        means = np.full(len(self._means), np.nan)
        for before, now in moves.items():
            if now is not None:
                means[now] = state["means"][before]
        return super().carried_over(state, moves) | {"means": means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if len(state["means"]) != len(self._means):
            raise UserError("The checkpoint's curriculum was about other rows. Use the same data, or a new output_dir.")
        self._means, self._extremes = state["means"].copy(), state["extremes"]


class RowsByColumns(ShuffledTasks):
    """The parameters are columns. It gives the row nearest to each proposal, and of equally near ones any.

    The sampler sees each value as its rank among the column's distinct values. So gaps and outliers in the data do not
    send many proposals to a few rows. The uniform sampler is the plain shuffle, with its choices logged.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, config: CurriculumConfig, table: str) -> None:
        super().__init__(tasks, seed, shuffle)
        self._is_uniform, space = config.sampler == "uniform", Space(config.parameters)
        points = np.array([_point_of(task, space, table) for task in tasks])
        self._names, self._places = list(space.ranges), {task.prompt_id: place for place, task in enumerate(tasks)}
        self._ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in points.T], 1)
        self._counts = self._ranks.max(0) + 1
        ranges = [ParameterRange(min_value=0, max_value=count - 1, integer=True) for count in self._counts.tolist()]
        of_ranks = config.model_copy(update={"parameters": dict(zip(self._names, ranges, strict=True))})
        self._stream = TaskStream(of_ranks, derive_seed(seed, "curriculum"))

    def next(self) -> Task:
        if self._is_uniform:
            return super().next()
        (wanted,) = self._stream.take(1)
        distances = (((self._ranks - list(wanted.values())) / self._counts) ** 2).sum(1)
        nearest = np.flatnonzero(distances == distances.min())
        self._drawn += 1
        return self._tasks[nearest[derive_seed(self._seed, "row", self._drawn) % len(nearest)]]

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        columns, ranks = self.get(prompt_id).columns, self._ranks[self._places[prompt_id]].tolist()
        self._stream.observe_group(dict(zip(self._names, ranks, strict=True)), rewards)
        return _outcome(prompt_id, {name: as_number(columns[name]) for name in self._names}, rewards)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stream": self._stream.state_dict()}

    def carried_over(self, state: dict[str, Any], moves: Moves) -> dict[str, Any]:
        """A column may have gained or lost values. Each result keeps its place along the range of ranks."""
        ranges = self._stream.state_dict()["behavior"]["ranges"]
        stream = state["stream"] | {"behavior": state["stream"]["behavior"] | {"ranges": ranges}}
        return super().carried_over(state, moves) | {"stream": stream}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream.load_state_dict(state["stream"])


class GeneratedTasks:
    """`make` gives the same task for the same prompt id and parameters, so only those are saved.

    It gives None where it can make only held-out prompts. Those parameters count as having nothing to teach.
    """

    epoch = 0.0

    def __init__(self, make: Callable[[int, Parameters], Task | None], seed: int, config: CurriculumConfig) -> None:
        self._make, self._stream = make, TaskStream(config, derive_seed(seed, "curriculum"))
        self._drawn = 0
        self._unanswered: dict[int, Parameters] = {}

    def next(self) -> Task:
        for _ in range(MAX_HELD_OUT_IN_A_ROW):
            (parameters,) = self._stream.take(1)
            self._drawn += 1
            if task := self._make(self._drawn - 1, parameters):
                self._unanswered[task.prompt_id] = parameters
                return task
            self._stream.observe_group(parameters, [])
        raise UserError(
            f"curriculum.generator made only held-out prompts for {MAX_HELD_OUT_IN_A_ROW:,} tasks in a row. "
            "Lower data.eval_size, or raise curriculum.exploration."
        )

    def get(self, prompt_id: Any) -> Task:
        if not (task := self._make(prompt_id, self._unanswered[prompt_id])):
            raise UserError("The checkpoint was generating for a prompt that is now held out. Use the same data.")
        return task

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        self._stream.observe_group(parameters := self._unanswered.pop(prompt_id), rewards)
        return _outcome(prompt_id, parameters, rewards)

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "unanswered": list(self._unanswered.items()), "stream": self._stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn, self._unanswered = state["drawn"], dict(state["unanswered"])
        self._stream.load_state_dict(state["stream"])


def _outcome(prompt_id: int, parameters: Parameters, rewards: Sequence[float]) -> Outcome:
    return {"prompt_id": prompt_id, "parameters": parameters, "performance": fmean(rewards) if rewards else None}


def _point_of(task: Task, space: Space, table: str) -> list[float]:
    try:
        return space.point_of(task.columns)
    except UserError as error:
        raise UserError(f"{table}, row {task.prompt_id + 1}: {error}") from None

"""The sources of tasks that follow a curriculum: they choose rows of a data set, or have a generator make them."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from grpo.curriculum.config import CurriculumConfig, ParameterRange
from grpo.curriculum.learnability import binary_performance, learnability, success_rate, widened
from grpo.curriculum.sources import Moves, ShuffledTasks
from grpo.curriculum.space import Parameters, Space, as_number
from grpo.curriculum.stream import Outcome, TaskStream
from grpo.records import Task
from grpo.runtime.errors import UserError
from grpo.runtime.seeds import derive_seed

MAX_HELD_OUT_IN_A_ROW = 1000
_LEAST_EXPLORATION = 0.01  # or a data set that is all solved would never give a row


class LearnableRows(ShuffledTasks):
    """A shuffle that passes over a row by chance, if its last group was flat or nearly so.

    So it differs from the plain shuffle only from the second epoch on.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, config: CurriculumConfig) -> None:
        super().__init__(tasks, seed, shuffle)
        self._exploration = max(config.exploration, _LEAST_EXPLORATION)
        self._means = np.full(max(task.prompt_id for task in tasks) + 1, np.nan)  # of each row's last rewards
        self._extremes: list[float] = []  # the worst and the best of the single rewards

    def next(self) -> Task:
        while True:
            task = super().next()
            mean = self._means[task.prompt_id]
            if np.isnan(mean):
                return task
            worst, best = self._extremes
            preference = learnability(success_rate(mean, worst, best))
            chance_to_keep = self._exploration + (1 - self._exploration) * preference
            uniform_draw = derive_seed(self._seed, "keep", self._drawn) / 2**63
            if uniform_draw < chance_to_keep:
                return task

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        self._extremes = widened(self._extremes, rewards)
        if self._extremes:
            self._means[prompt_id] = binary_performance(rewards, self._extremes)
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
        self._means = state["means"].copy()
        self._extremes = state["extremes"]


class RowsByColumns(ShuffledTasks):
    """A curriculum whose parameters are columns. It gives the row nearest to each proposal, and breaks ties by chance.

    The sampler sees each value as its rank among the column's distinct values. So gaps and outliers in the data do not
    send many proposals to a few rows. The uniform sampler is the plain shuffle, with its choices logged.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, config: CurriculumConfig, table: str) -> None:
        super().__init__(tasks, seed, shuffle)
        self._is_uniform = config.sampler == "uniform"
        self._index_of = {task.prompt_id: index for index, task in enumerate(tasks)}

        space = Space(config.parameters)
        points = np.array([_point_of(task, space, table) for task in tasks])
        self._names = list(space.ranges)
        self._ranks = np.stack([_ranks(column) for column in points.T], axis=1)  # [tasks, parameters]
        self._value_counts = self._ranks.max(axis=0) + 1

        rank_ranges = {
            name: ParameterRange(min_value=0, max_value=count - 1, integer=True)
            for name, count in zip(self._names, self._value_counts.tolist(), strict=True)
        }
        settings = config.model_copy(update={"parameters": rank_ranges})
        self._stream = TaskStream(settings, derive_seed(seed, "curriculum"))

    def next(self) -> Task:
        if self._is_uniform:
            return super().next()
        (wanted,) = self._stream.take(1)
        offsets = (self._ranks - list(wanted.values())) / self._value_counts
        distances = (offsets**2).sum(axis=1)
        nearest = np.flatnonzero(distances == distances.min())
        self._drawn += 1
        tie_break = derive_seed(self._seed, "row", self._drawn) % len(nearest)
        return self._tasks[nearest[tie_break]]

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        columns = self.get(prompt_id).columns
        ranks = self._ranks[self._index_of[prompt_id]].tolist()
        self._stream.observe_group(dict(zip(self._names, ranks, strict=True)), rewards)
        return _outcome(prompt_id, {name: as_number(columns[name]) for name in self._names}, rewards)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stream": self._stream.state_dict()}

    def carried_over(self, state: dict[str, Any], moves: Moves) -> dict[str, Any]:
        """Also takes the present ranges, since a column may have gained or lost values. Results keep their points."""
        ranges = self._stream.state_dict()["behavior"]["ranges"]
        behavior = state["stream"]["behavior"] | {"ranges": ranges}
        stream = state["stream"] | {"behavior": behavior}
        return super().carried_over(state, moves) | {"stream": stream}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream.load_state_dict(state["stream"])


class GeneratedTasks:
    """A `TaskSource` that makes each task from the parameters that the curriculum proposes.

    `make` gives the same task for the same prompt id and parameters, so only those are saved. It gives None where it
    can make only held-out prompts. Those parameters count as having nothing to teach.
    """

    epoch = 0.0

    def __init__(self, make: Callable[[int, Parameters], Task | None], seed: int, config: CurriculumConfig) -> None:
        self._make = make
        self._stream = TaskStream(config, derive_seed(seed, "curriculum"))
        self._drawn = 0
        self._unanswered: dict[int, Parameters] = {}  # by prompt id

    def next(self) -> Task:
        for _ in range(MAX_HELD_OUT_IN_A_ROW):
            (parameters,) = self._stream.take(1)
            prompt_id = self._drawn
            self._drawn += 1
            task = self._make(prompt_id, parameters)
            if task:
                self._unanswered[task.prompt_id] = parameters
                return task
            self._stream.observe_group(parameters, [])
        raise UserError(
            f"curriculum.generator made only held-out prompts for {MAX_HELD_OUT_IN_A_ROW:,} tasks in a row. "
            "Lower data.eval_size, or raise curriculum.exploration."
        )

    def get(self, prompt_id: Any) -> Task:
        task = self._make(prompt_id, self._unanswered[prompt_id])
        if not task:
            raise UserError("The checkpoint was generating for a prompt that is now held out. Use the same data.")
        return task

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome:
        parameters = self._unanswered.pop(prompt_id)
        self._stream.observe_group(parameters, rewards)
        return _outcome(prompt_id, parameters, rewards)

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "unanswered": list(self._unanswered.items()), "stream": self._stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
        self._unanswered = dict(state["unanswered"])
        self._stream.load_state_dict(state["stream"])


def _outcome(prompt_id: int, parameters: Parameters, rewards: Sequence[float]) -> Outcome:
    return {"prompt_id": prompt_id, "parameters": parameters, "performance": fmean(rewards) if rewards else None}


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank among the distinct values, from 0."""
    _, ranks = np.unique(values, return_inverse=True)
    return ranks


def _point_of(task: Task, space: Space, table: str) -> list[float]:
    try:
        return space.point_of(task.columns)
    except UserError as error:
        raise UserError(f"{table}, row {task.prompt_id + 1}: {error}") from None

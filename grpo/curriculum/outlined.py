"""A source of tasks that reads a row's images only when the row is drawn."""

from collections.abc import Callable, Sequence
from typing import Any

from grpo.curriculum.sources import TaskSource
from grpo.curriculum.stream import Outcome
from grpo.data.tables import Table
from grpo.records import Task


class OutlinedTasks:
    """A `TaskSource` that gives whole tasks, in the order in which another gives their outlines.

    The outline of a row with images has its columns and its length, but neither its ids nor its images.
    """

    def __init__(self, outlines: TaskSource, table: Table, make_tasks: Callable[[Table], list[Task]]) -> None:
        self._outlines = outlines
        self._table = table
        self._make_tasks = make_tasks

    @property
    def epoch(self) -> float:
        return self._outlines.epoch

    def next(self) -> Task:
        return self._whole(self._outlines.next())

    def get(self, prompt_id: Any) -> Task:
        return self._whole(self._outlines.get(prompt_id))

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome | None:
        return self._outlines.observe(prompt_id, rewards)

    def state_dict(self) -> dict[str, Any]:
        return self._outlines.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._outlines.load_state_dict(state)

    def _whole(self, outline: Task) -> Task:
        if outline.prompt_id not in self._table.pictures:
            return outline
        (task,) = self._make_tasks(self._table.subset([outline.prompt_id]))
        return task

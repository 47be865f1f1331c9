"""Where tasks come from."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from grpo.curriculum.stream import Outcome
from grpo.records import Task
from grpo.runtime.errors import UserError
from grpo.runtime.seeds import derive_seed

# For each task that a checkpoint had, in order: its prompt id then, and now. None if its row is gone.
Moves = Mapping[int, int | None]


class TaskSource(Protocol):
    @property
    def epoch(self) -> float: ...

    def next(self) -> Task: ...

    def get(self, prompt_id: Any) -> Task:
        """A task that `next` gave before a resume."""

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome | None:
        """Hears the rewards, if any, of a group that was trained on or dropped. A curriculum returns what to log."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class ShuffledTasks:
    """Each task once per epoch, in an order that follows from the seed and the epoch alone.

    If the tasks change within an epoch, those that it has given go to the front of its order, and are not repeated.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool = True) -> None:
        self._tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self._drawn = 0
        self._order = np.arange(len(tasks))
        self._order_epoch = -1
        self._front: list[int] = []  # of this epoch's order

    @property
    def epoch(self) -> float:
        return self._drawn / len(self._tasks)

    def next(self) -> Task:
        epoch, place = divmod(self._drawn, len(self._tasks))
        if epoch != self._order_epoch:
            self._order = self._order_of(epoch, len(self._tasks), self._front)
            self._order_epoch = epoch
        self._drawn += 1
        if place + 1 == len(self._tasks):
            self._front = []
        return self._tasks[int(self._order[place])]

    def get(self, prompt_id: Any) -> Task:
        if prompt_id not in self._by_id:
            raise UserError(f"The checkpoint was generating for row {prompt_id + 1}, which is gone. Use the same data.")
        return self._by_id[prompt_id]

    @cached_property
    def _by_id(self) -> dict[int, Task]:
        return {task.prompt_id: task for task in self._tasks}

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome | None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "size": len(self._tasks)} | ({"front": self._front} if self._front else {})

    def carried_over(self, state: dict[str, Any], moves: Moves) -> dict[str, Any]:
        """A state that was saved with other tasks, as it applies to these. One that `moves` is not about stays."""
        if state.get("size") != len(moves):
            return state
        epoch, place = divmod(state["drawn"], state["size"])
        ids = list(moves.values())
        given = (ids[index] for index in self._order_of(epoch, state["size"], state.get("front", []))[:place])
        places = {task.prompt_id: index for index, task in enumerate(self._tasks)}
        front = [places[prompt_id] for prompt_id in given if prompt_id in places]
        drawn = epoch * len(places) + len(front)
        return state | {"drawn": drawn, "size": len(places), "front": front if len(front) < len(places) else []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "size" not in state:
            raise UserError("The checkpoint was made with a stream of prompts. Use the same data, or a new output_dir.")
        if state["size"] != len(self._tasks):
            raise UserError(
                f"The checkpoint was made with {state['size']} training prompts, and there are now "
                f"{len(self._tasks)}, so a resume would repeat or skip some. Use the same data, or a new output_dir."
            )
        self._drawn = state["drawn"]
        self._front = state.get("front", [])
        self._order_epoch = -1

    def _order_of(self, epoch: int, size: int, front: list[int]) -> np.ndarray:
        generator = np.random.default_rng(derive_seed(self._seed, "epoch", epoch))
        order = generator.permutation(size) if self._shuffle else np.arange(size)
        return np.concatenate([front, order[~np.isin(order, front)]]) if front else order

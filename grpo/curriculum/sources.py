"""`TaskSource`, from which a GRPO run takes its prompts, and the plainest one: a shuffle of the data set."""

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
    """An endless series of tasks, which hears how each went, and can be saved and resumed."""

    @property
    def epoch(self) -> float:
        """How many passes over the data it has made."""

    def next(self) -> Task: ...

    def get(self, prompt_id: Any) -> Task:
        """A task that `next` gave before a resume."""

    def observe(self, prompt_id: Any, rewards: Sequence[float]) -> Outcome | None:
        """Hears the rewards, if any, of a group that was trained on or dropped. A curriculum returns what to log."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class ShuffledTasks:
    """A `TaskSource` that gives each task once per epoch, in an order that follows from the seed and the epoch alone.

    If the tasks change within an epoch, those that it has given go to the front of its order, and are not repeated.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool = True) -> None:
        self._tasks = tasks
        self._seed = seed
        self._shuffle = shuffle
        self._drawn = 0
        self._order = np.arange(len(tasks))  # of the epoch `_order_epoch`, as indices into the tasks
        self._order_epoch = -1
        self._front: list[int] = []  # the indices that this epoch gave before the tasks changed

    @property
    def epoch(self) -> float:
        return self._drawn / len(self._tasks)

    def next(self) -> Task:
        epoch, position = divmod(self._drawn, len(self._tasks))
        if epoch != self._order_epoch:
            self._order = self._order_of(epoch, len(self._tasks), self._front)
            self._order_epoch = epoch
        self._drawn += 1
        if position + 1 == len(self._tasks):
            self._front = []
        return self._tasks[int(self._order[position])]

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
        state: dict[str, Any] = {"drawn": self._drawn, "size": len(self._tasks)}
        if self._front:
            state["front"] = self._front
        return state

    def carried_over(self, state: dict[str, Any], moves: Moves) -> dict[str, Any]:
        """A state that was saved with other tasks, translated to these. It is unchanged if `moves` is not about it."""
        if state.get("size") != len(moves):
            return state
        epoch, position = divmod(state["drawn"], state["size"])
        old_order = self._order_of(epoch, state["size"], state.get("front", []))
        new_ids = list(moves.values())
        given_ids = [new_ids[old_index] for old_index in old_order[:position]]

        index_of = {task.prompt_id: index for index, task in enumerate(self._tasks)}
        front = [index_of[prompt_id] for prompt_id in given_ids if prompt_id in index_of]
        size = len(self._tasks)
        drawn = epoch * size + len(front)
        has_epoch_ended = len(front) >= size
        return state | {"drawn": drawn, "size": size, "front": [] if has_epoch_ended else front}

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
        if not front:
            return order
        rest = order[~np.isin(order, front)]
        return np.concatenate([front, rest])

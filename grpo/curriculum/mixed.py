"""A source of tasks from several data sets (`data.mixture`)."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from grpo.curriculum.sources import Moves, ShuffledTasks
from grpo.data.mixtures import next_set
from grpo.data.tables import MixturePart
from grpo.records import Task
from grpo.runtime.errors import UserError
from grpo.runtime.seeds import derive_seed


class MixedTasks(ShuffledTasks):
    """A `TaskSource` in which the sets take turns by weight, and each goes through its own epochs."""

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, parts: Sequence[MixturePart]) -> None:
        super().__init__(tasks, seed, shuffle)
        self._weights = [part.weight for part in parts]
        self._taken = [0] * len(parts)  # how many turns each set has had
        self._sets = []
        for index, part in enumerate(parts):
            own = [task for task in tasks if task.prompt_id in part.numbers]
            if not own:
                raise UserError(f"data.mixture: every prompt in {part.name} is too long. Raise data.max_prompt_length.")
            self._sets.append(ShuffledTasks(own, derive_seed(seed, "mixture", index), shuffle))

    def next(self) -> Task:
        index = next_set(self._weights, self._taken)
        self._taken[index] += 1
        self._drawn += 1
        return self._sets[index].next()

    def state_dict(self) -> dict[str, Any]:
        sets = [one.state_dict() for one in self._sets]
        return super().state_dict() | {"weights": self._weights, "taken": list(self._taken), "sets": sets}

    def carried_over(self, state: dict[str, Any], moves: Moves) -> dict[str, Any]:
        if state.get("weights") != self._weights or state["size"] != len(moves):
            return state
        remaining_moves = iter(moves.items())  # they are in the order of the sets
        sets = []
        for one, saved in zip(self._sets, state["sets"], strict=True):
            own_moves = dict(islice(remaining_moves, saved["size"]))
            sets.append(one.carried_over(saved, own_moves))
        drawn = sum(one["drawn"] for one in sets)
        return state | {"drawn": drawn, "size": len(self._tasks), "taken": _taken(state), "sets": sets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("weights") != self._weights:
            raise UserError("The checkpoint was made with another data.mixture. Use the same, or a new output_dir.")
        super().load_state_dict(state)
        for one, saved in zip(self._sets, state["sets"], strict=True):
            one.load_state_dict(saved)
        self._taken = _taken(state)


def _taken(state: dict[str, Any]) -> list[int]:
    """How many turns each set has had. Release 1004eb5 saved only how many tasks each had drawn, then the same."""
    return list(state.get("taken") or [saved["drawn"] for saved in state["sets"]])

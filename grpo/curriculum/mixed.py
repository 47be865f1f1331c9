"""A source of prompts from several data sets."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from grpo.curriculum.sources import Moves, ShuffledTasks
from grpo.data.mixtures import next_set
from grpo.data.tables import Part
from grpo.records import Task
from grpo.runtime.errors import UserError
from grpo.runtime.seeds import derive_seed


class MixedTasks(ShuffledTasks):
    """The sets take turns by weight, and each goes through its own epochs."""

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, parts: Sequence[Part]) -> None:
        super().__init__(tasks, seed, shuffle)
        self._weights, self._taken = [part.weight for part in parts], [0] * len(parts)
        self._sets = []
        for index, part in enumerate(parts):
            if not (own := [task for task in tasks if task.prompt_id in part.numbers]):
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
        in_order = iter(moves.items())
        sets = [
            one.carried_over(saved, dict(islice(in_order, saved["size"])))
            for one, saved in zip(self._sets, state["sets"], strict=True)
        ]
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
    """How many turns each set has had."""
    return list(state.get("taken") or (saved["drawn"] for saved in state["sets"]))

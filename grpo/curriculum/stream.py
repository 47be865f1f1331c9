"""`TaskStream`: a curriculum as GRPO uses it. It hands out tasks a few at a time, and hears how each went."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from grpo.curriculum.behavior import Behavior
from grpo.curriculum.config import TaskSettings
from grpo.curriculum.learnability import binary_performance, group_performance, widened
from grpo.curriculum.space import Parameters

Outcome = dict[str, Any]  # a line of curriculum.jsonl: `parameters` and `performance`, and for a group `prompt_id`


class TaskStream:
    """A queue of a `Behavior`'s proposals, which come in whole batches and repeats, however few a trainer asks for."""

    def __init__(self, settings: TaskSettings, seed: int) -> None:
        self._behavior = Behavior(settings, seed)
        self._repeats = settings.num_repeat
        self._performance_of = binary_performance if settings.sampler == "learnability" else group_performance
        self._proposed: list[Parameters] = []
        self._extremes: list[float] = []  # the worst and the best of the single rewards

    def take(self, count: int) -> list[Parameters]:
        missing = count - len(self._proposed)
        if missing > 0:
            self._proposed += self._behavior.propose(math.ceil(missing / self._repeats))
        taken = self._proposed[:count]
        self._proposed = self._proposed[count:]
        return taken

    def observe_group(self, parameters: Parameters, rewards: Sequence[float]) -> None:
        """Hears the rewards of one GRPO group."""
        self._extremes = widened(self._extremes, rewards)
        if self._extremes:
            self._behavior.set_extremes(self._extremes)
            self._behavior.record([(parameters, self._performance_of(rewards, self._extremes))])

    def state_dict(self) -> dict[str, Any]:
        return {"behavior": self._behavior.state_dict(), "proposed": list(self._proposed), "extremes": self._extremes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._behavior.load_state_dict(state["behavior"])
        self._proposed = list(state["proposed"])
        self._extremes = state["extremes"]
        if self._extremes:
            self._behavior.set_extremes(self._extremes)


def choice_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """The mean, the least and the greatest value that each parameter had in a step's tasks."""
    if not outcomes:
        return {}
    metrics = {}
    for name in outcomes[0]["parameters"]:
        values = [outcome["parameters"][name] for outcome in outcomes]
        metrics[f"curriculum/{name}/mean"] = fmean(values)
        metrics[f"curriculum/{name}/min"] = min(values)
        metrics[f"curriculum/{name}/max"] = max(values)
    return metrics

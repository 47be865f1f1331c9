"""One behaviour's tasks as a trainer takes them: so many at a time, with a record of how each went."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from grpo.curriculum.behavior import Behavior
from grpo.curriculum.config import TaskSettings
from grpo.curriculum.learnability import widened
from grpo.curriculum.space import Parameters

Outcome = dict[str, Any]  # a line of curriculum.jsonl: `parameters` and `performance`, and for a group `prompt_id`


class TaskStream:
    def __init__(self, settings: TaskSettings, seed: int) -> None:
        self._behavior, self._repeats = Behavior(settings, seed), settings.num_repeat
        self.space = self._behavior.space
        self._proposed: list[Parameters] = []
        self._extremes: list[float] = []  # of single rewards

    def take(self, count: int) -> list[Parameters]:
        if (missing := count - len(self._proposed)) > 0:
            self._proposed += self._behavior.propose(-(-missing // self._repeats))
        taken, self._proposed = self._proposed[:count], self._proposed[count:]
        return taken

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        self._behavior.record((outcome["parameters"], outcome["performance"]) for outcome in outcomes)

    def observe_group(self, parameters: Parameters, rewards: Sequence[float]) -> None:
        """A group with no rewards teaches nothing, so it counts as the worst."""
        self._extremes = widened(self._extremes, rewards)
        if self._extremes:
            self._behavior.place_between(self._extremes)
            self._behavior.record([(parameters, fmean(rewards) if rewards else self._extremes[0])])

    def state_dict(self) -> dict[str, Any]:
        return {"behavior": self._behavior.state_dict(), "proposed": list(self._proposed), "extremes": self._extremes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._behavior.load_state_dict(state["behavior"])
        self._proposed, self._extremes = list(state["proposed"]), state["extremes"]
        if self._extremes:
            self._behavior.place_between(self._extremes)


def choice_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {
        f"curriculum/{name}/{statistic}": function(outcome["parameters"][name] for outcome in outcomes)
        for name in (outcomes[0]["parameters"] if outcomes else ())
        for statistic, function in (("mean", fmean), ("min", min), ("max", max))
    }

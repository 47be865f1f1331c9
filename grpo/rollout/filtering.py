"""Dynamic sampling: drops the finished groups that a filter rejects, up to a bound for each step."""

from collections.abc import Callable, Sequence
from typing import Any

from grpo.buffer.groups import GroupBuffer
from grpo.curriculum.sources import TaskSource
from grpo.curriculum.stream import Outcome
from grpo.records import Group, Trajectory
from grpo.runtime.console import warn

NOTHING_FILTERED: dict[str, Any] = {"rejected": 0, "overruled": 0, "outcomes": []}  # the state at a step's start


class GroupFilter:
    """Rejects the groups that `keeps` does not keep, `max_resamples` of them in a step at most.

    Past that bound it rejects nothing more, so a batch keeps its size and a step always ends.
    """

    def __init__(self, keeps: Callable[[Sequence[Trajectory]], bool], max_resamples: int) -> None:
        self.waiting: list[Group] = []  # finished, and not yet judged
        self.metrics: dict[str, float] = {}  # of the last step
        self._keeps = keeps
        self._max_resamples = max_resamples
        self._rejected = 0
        self._overruled = 0  # would have been rejected, but for the bound
        self._outcomes: list[Outcome] = []
        self._has_warned = False

    def judge_waiting(self, buffer: GroupBuffer, source: TaskSource) -> None:
        """Judges them in the order of their ids, so that which the bound spares does not depend on timing."""
        waiting = sorted(self.waiting, key=lambda group: group.group_id)
        self.waiting = []
        for group in waiting:
            if self._keeps(group.trajectories):
                continue
            if self._rejected >= self._max_resamples:
                self._overruled += 1
            elif buffer.reject(group.group_id):
                self._rejected += 1
                outcome = source.observe(group.prompt_id, [reward for reward in group.rewards if reward is not None])
                if outcome:
                    self._outcomes.append(outcome)

    def end_step(self) -> list[Outcome]:
        """Starts the counts afresh. Returns what a curriculum has to log of the step's rejected groups."""
        if self._overruled and not self._has_warned:
            self._has_warned = True
            warn(
                f"A step used up rollout.max_resamples ({self._max_resamples}), so it trains on groups that "
                "rollout.group_filter would reject. The metric group_filter/overruled counts them."
            )
        outcomes = self._outcomes
        self.metrics = {"group_filter/overruled": self._overruled}
        self.load_state_dict(NOTHING_FILTERED)
        return outcomes

    def state_dict(self) -> dict[str, Any]:
        """The counts of the step to come, whose groups an asynchronous run has already begun."""
        return {"rejected": self._rejected, "overruled": self._overruled, "outcomes": list(self._outcomes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rejected = state["rejected"]
        self._overruled = state["overruled"]
        self._outcomes = list(state["outcomes"])
        self.waiting = []

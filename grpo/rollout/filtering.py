"""Dynamic sampling: drops the finished groups that a filter rejects, up to a bound for each step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from grpo.buffer import GroupAwareReplayBuffer
from grpo.curriculum.sources import TaskSource
from grpo.curriculum.stream import Outcome
from grpo.records import Response
from grpo.runtime.console import warn


class GroupFilter:
    """Past the bound it rejects nothing more, so a batch keeps its size and a step always ends."""

    def __init__(self, keeps: Callable[[Sequence[Response]], bool], max_resamples: int) -> None:
        self._keeps, self._max_resamples = keeps, max_resamples
        self.waiting: dict[int, tuple[Hashable, Sequence[Response]]] = {}  # finished groups, by id
        self._rejected = self._overruled = 0
        self._outcomes: list[Outcome] = []
        self._has_warned = False
        self.metrics: dict[str, float] = {}  # of the last step

    def judge_waiting(self, buffer: GroupAwareReplayBuffer, source: TaskSource) -> None:
        """In the order of their ids, so that which ones the bound spares does not depend on which finished first."""
        waiting, self.waiting = self.waiting, {}
        for group_id, (prompt_id, responses) in sorted(waiting.items()):
            if self._keeps(responses):
                continue
            if self._rejected >= self._max_resamples:
                self._overruled += 1
            elif buffer.reject(group_id):
                self._rejected += 1
                if outcome := source.observe(prompt_id, [one.reward for one in responses if one.reward is not None]):
                    self._outcomes.append(outcome)

    def end_step(self) -> list[Outcome]:
        """Returns what a curriculum has to log of the step's rejected groups."""
        if self._overruled and not self._has_warned:
            self._has_warned = True
            warn(
                f"A step used up rollout.max_resamples ({self._max_resamples}), so it trains on groups that "
                "rollout.group_filter would reject. The metric group_filter/overruled counts them."
            )
        outcomes, self.metrics = self._outcomes, {"group_filter/overruled": self._overruled}
        self.load_state_dict({})
        return outcomes

    def state_dict(self) -> dict[str, Any]:
        """An asynchronous run has begun the next step's groups."""
        return {"rejected": self._rejected, "overruled": self._overruled, "outcomes": list(self._outcomes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rejected, self._overruled = state.get("rejected", 0), state.get("overruled", 0)
        self._outcomes, self.waiting = list(state.get("outcomes", [])), {}

"""A GRPO run's metrics as the diagnoses read them: in windows of steps, and with the noise of their means."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from grpo.runtime.config import flatten

Row = Mapping[str, Any]  # one line of metrics.jsonl

ROUNDING = 1e-9
_GROUPS_IN_A_WINDOW = 40
SHORTEST_WINDOW = 3


class History:
    """The rows of a run's `metrics.jsonl` so far, with its settings.

    A window is enough consecutive steps to hold about 40 groups. Adding a row reads one window, and so does a
    diagnosis, so diagnosing every step of a run takes linear time.
    """

    def __init__(self, config: Mapping[str, Any], rows: Iterable[Row] = ()) -> None:
        self.settings = flatten(config)
        self.groups_per_step = self.settings.get("rollout.prompts_per_step") or 1
        self.window = max(SHORTEST_WINDOW, math.ceil(_GROUPS_IN_A_WINDOW / self.groups_per_step))
        self.steps: list[Row] = []
        self.best_window: list[Row] = []  # by training reward, among those that end before the recent one begins
        self.evaluations: list[Row] = []
        self.best_evaluation: Row = {}
        self._steps_up_to: dict[int, int] = {}  # for the step of each evaluation, how many rows of `steps` precede it
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        """Takes the next row. A step's row may come again, with the evaluation that an interrupt had cut short."""
        if "reward" in row and not (self.steps and self.steps[-1]["step"] == row["step"]):
            self.steps.append(row)
            if len(self.steps) >= 2 * self.window and _mean_reward(self.previous) >= _mean_reward(self.best_window):
                self.best_window = self.previous
        if row.get("eval/reward") is not None:
            self.evaluations.append(row)
            self._steps_up_to[row["step"]] = len(self.steps)
            if row["eval/reward"] >= self.best_evaluation.get("eval/reward", -math.inf):
                self.best_evaluation = row

    @property
    def has_a_window(self) -> bool:
        return len(self.steps) >= self.window

    @property
    def first(self) -> list[Row]:
        return self.steps[: self.window]

    @property
    def previous(self) -> list[Row]:
        """The window before the recent one."""
        return self.steps[-2 * self.window : -self.window]

    @property
    def recent(self) -> list[Row]:
        return self.steps[-self.window :]

    @property
    def reward_names(self) -> list[str]:
        names = (name for name in self.steps[-1] if name.startswith("rewards/") and name.endswith("/failures"))
        return [name.removeprefix("rewards/").removesuffix("/failures") for name in names]

    def setting(self, key: str) -> str:
        """A setting's name as a remedy quotes it, with its value if it has one."""
        return f"{key} (now {self.settings[key]})" if self.settings.get(key) is not None else key

    def ends(self, start: int, end: int) -> tuple[list[Row], list[Row]]:
        """The first and the last window of `steps[start:end]`, or its halves if it is shorter than two."""
        length = min(self.window, (end - start) // 2)
        return self.steps[start : start + length], self.steps[end - length : end]

    def ends_between(self, earlier: Row, later: Row) -> tuple[list[Row], list[Row]]:
        """The `ends` of the steps between two evaluations."""
        return self.ends(self._steps_up_to[earlier["step"]], self._steps_up_to[later["step"]])

    def has_risen(self, before: Sequence[Row], after: Sequence[Row], errors: float = 2) -> bool:
        """Whether the training reward is higher in `after`, by that many standard errors."""
        if not before or not after:
            return False
        error = math.hypot(self._training_error(before), self._training_error(after))
        return mean(after, "reward") - mean(before, "reward") > errors * error + ROUNDING

    def has_fallen(self, before: Sequence[Row], after: Sequence[Row], errors: float = 2) -> bool:
        return self.has_risen(after, before, errors)

    def held_out_has_fallen(self, earlier: Row, later: Row, errors: float) -> bool:
        error = math.hypot(self._held_out_error(earlier), self._held_out_error(later))
        return earlier["eval/reward"] - later["eval/reward"] > errors * error + ROUNDING

    def held_out_prompts(self, evaluation: Row) -> int:
        """The number of prompts that an evaluation measured, or 0 if its row does not say."""
        responses = evaluation.get("eval/completions/count") or 0
        return round(responses / (self.settings.get("rollout.num_generations_eval") or 1))

    def _training_error(self, rows: Sequence[Row]) -> float:
        """The standard error of the mean reward. The unit is the group, whose responses are not independent."""
        deviation = mean(rows, "reward_std")
        if self.groups_per_step == 1:  # no step shows how the prompts differ
            deviation = math.hypot(deviation, pstdev(values(rows, "reward") or [0.0]))
        return deviation / math.sqrt(len(rows) * self.groups_per_step)

    def _held_out_error(self, evaluation: Row) -> float:
        if evaluation.get("eval/completions/count") == 1:  # its deviation of 0 says nothing of the noise
            return math.inf
        deviation = evaluation.get("eval/reward_std") or 0
        return deviation / math.sqrt(max(self.held_out_prompts(evaluation) - 1, 1))


def _mean_reward(rows: Sequence[Row]) -> float:
    """The mean training reward, which is lower than any other where there is none."""
    return fmean(values(rows, "reward") or [-math.inf])


def values(rows: Sequence[Row], name: str) -> list[float]:
    """A metric's finite values."""
    logged = (row.get(name) for row in rows)
    return [value for value in logged if value is not None and math.isfinite(value)]


def mean(rows: Sequence[Row], name: str) -> float:
    """The mean of a metric's finite values. If it has none this is NaN, with which every comparison is false."""
    return fmean(values(rows, name) or [math.nan])

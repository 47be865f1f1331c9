"""A GRPO run's metrics as the diagnoses read them: in windows of steps, and with the noise of their means."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from grpo.data.config import UNNAMED
from grpo.runtime.config import flatten

Row = Mapping[str, Any]  # one line of metrics.jsonl

ROUNDING = 1e-9
_GROUPS_IN_A_WINDOW = 40
SHORTEST_WINDOW = 3


def held_out_prefixes(metric_names: Iterable[str], measured: str = "completions/count") -> dict[str, str]:
    """What each held-out set's metrics start with, by its name. `measured` is a metric that every set has."""
    matches = (re.fullmatch(rf"(eval/([^/]+)/){measured}", metric) for metric in metric_names)
    named = {match[2]: match[1] for match in matches if match}
    return {UNNAMED: "eval/"} | named


class HeldOutHistory:
    """The evaluations of one held-out set."""

    def __init__(self, name: str, prefix: str, responses_per_prompt: int) -> None:
        self.name = name
        self.prefix = prefix
        self._responses_per_prompt = responses_per_prompt
        self.evaluations: list[Row] = []  # each with its `step`, and with the set's metrics less their prefix
        self.scored: list[Row] = []  # those that have a reward
        self.best: Row = {}  # by reward

    @property
    def on_set(self) -> str:
        """The words that say which set is meant, to follow "the held-out reward"."""
        return f" on {self.name}" if self.name else ""

    def add(self, row: Row) -> None:
        """Takes a row of `metrics.jsonl` that has this set's metrics."""
        own = {name.removeprefix(self.prefix): value for name, value in row.items() if name.startswith(self.prefix)}
        own["step"] = row["step"]
        self.evaluations.append(own)
        if own.get("reward") is not None:
            self.scored.append(own)
            if own["reward"] >= self.best.get("reward", -math.inf):
                self.best = own

    def prompts(self, evaluation: Row) -> int:
        """The number of prompts that one of `evaluations` measured, or 0 if it does not say."""
        return round((evaluation.get("completions/count") or 0) / self._responses_per_prompt)

    def has_fallen(self, earlier: Row, later: Row, errors: float) -> bool:
        """Whether the reward is lower in the `later` of two evaluations, by that many standard errors."""
        error = math.hypot(self._error(earlier), self._error(later))
        return earlier["reward"] - later["reward"] > errors * error + ROUNDING

    def _error(self, evaluation: Row) -> float:
        if evaluation.get("completions/count") == 1:  # its deviation of 0 says nothing of the noise
            return math.inf
        deviation = evaluation.get("reward_std") or 0
        return deviation / math.sqrt(max(self.prompts(evaluation) - 1, 1))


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
        self.held_out: dict[str, HeldOutHistory] = {}  # by name, of the sets that have been measured
        self._steps_up_to: dict[int, int] = {}  # for the step of each evaluation, how many rows of `steps` precede it
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        """Takes the next row. A step's row may come again, with the evaluation that an interrupt had cut short."""
        if "reward" in row and not (self.steps and self.steps[-1]["step"] == row["step"]):
            self.steps.append(row)
            if len(self.steps) >= 2 * self.window and _mean_reward(self.previous) >= _mean_reward(self.best_window):
                self.best_window = self.previous
        evaluated = [metric for metric in row if metric.startswith("eval/")]
        for name, prefix in held_out_prefixes(evaluated).items():
            if f"{prefix}reward" not in row:
                continue
            if name not in self.held_out:
                responses = self.settings.get("rollout.num_generations_eval") or 1
                self.held_out[name] = HeldOutHistory(name, prefix, responses)
            self.held_out[name].add(row)
            self._steps_up_to[row["step"]] = len(self.steps)

    @property
    def has_teacher(self) -> bool:
        return bool(self.settings.get("loss.teacher"))

    @property
    def has_teacher_alone(self) -> bool:
        """Whether the run distils with no reward at all."""
        return self.has_teacher and not values(self.recent, "reward")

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

    def _training_error(self, rows: Sequence[Row]) -> float:
        """The standard error of the mean reward. The unit is the group, whose responses are not independent."""
        deviation = mean(rows, "reward_std")
        if self.groups_per_step == 1:  # no step shows how the prompts differ
            deviation = math.hypot(deviation, pstdev(values(rows, "reward") or [0.0]))
        return deviation / math.sqrt(len(rows) * self.groups_per_step)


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

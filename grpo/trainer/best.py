"""Which step of a run is the best by a held-out metric, and the keeping of its checkpoint."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from itertools import groupby
from typing import Any, NamedTuple

from transformers import TrainerState

from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.config import flatten
from grpo.runtime.errors import UserError
from grpo.runtime.files import discard
from grpo.trainer.config import TrainingConfig

# With one of these changed, the same weights would get another held-out score.
_SCORING_SETTINGS = (
    *("rewards", "reward_weights"),
    *("data.prompt_", "data.system_prompt", "data.few_shot", "data.prefill", "data.chat"),
    *("rollout.max_completion_length", "rollout.temperature", "rollout.eval_temperature", "rollout.top_"),
    *("rollout.stop_", "episodes.env", "episodes.tools", "episodes.agent", "episodes.scenario", "episodes.max_"),
)
_SCORING_CODE = ("the code behind ", "the model of ", "the base model of ")
_HELD_OUT = "the held-out set"


class Score(NamedTuple):
    """The value of `metric_for_best_model` after a step."""

    step: int
    metric: str  # as the log names it
    value: float


def logged_name(config: TrainingConfig, names: Iterable[str]) -> str | None:
    """Which of these names is `metric_for_best_model`. TRL writes an underscore where the log has a slash."""
    wanted = f"eval_{_underscored_metric(config)}"
    return next((name for name in names if name.startswith("eval/") and name.replace("/", "_") == wanted), None)


def score_in(config: TrainingConfig, row: Mapping[str, Any]) -> Score | None:
    """A logged row's score, if it has a finite one."""
    name = logged_name(config, row)
    if name is None or row[name] is None or not math.isfinite(row[name]):
        return None
    return Score(row["step"], name, row[name])


def scores_differently(config: TrainingConfig, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether scores cannot be compared across a resume. `before` and `now` each hold a run's settings and inputs."""
    old = flatten(before)
    new = flatten(now)
    settings = [name for name in old.keys() & new.keys() if name.startswith(_SCORING_SETTINGS)]
    if any(old[name] != new[name] for name in settings):
        return True
    if old.get("loss.teacher") != new.get("loss.teacher") and "teacher" in config.metric_for_best_model:
        return True
    if _HELD_OUT not in old:  # a checkpoint of format 2 describes no inputs
        return False
    if any(old.get(name) != new.get(name) for name in old | new if name.startswith(_SCORING_CODE)):
        return True
    return _deciding_sets(config, old[_HELD_OUT]) != _deciding_sets(config, new[_HELD_OUT])


def _underscored_metric(config: TrainingConfig) -> str:
    return config.metric_for_best_model.removeprefix("eval_").replace("/", "_")


def _deciding_sets(config: TrainingConfig, description: str) -> list[str]:
    """Of the held-out sets' description, the part on the set that the metric names, or else all of it."""
    sets = description.split("; ")
    return [one for one in sets if _underscored_metric(config).startswith(one.partition(": ")[0] + "_")] or sets


class Scores:
    """A run's logged scores, in periods within which they were measured alike.

    Attributes:
        restarts: The steps after which a resume changed how scores are measured, in order.
    """

    def __init__(self, config: TrainingConfig, progress: TrainerState) -> None:
        self.restarts: list[int] = []
        self._config = config
        self._progress = progress

    def competes(self, step: int) -> bool:
        """Whether a step is of the present period. As in transformers, the score before training is not."""
        return step > max(self.restarts, default=0)

    def best_of_each_period(self, steps: Collection[int]) -> list[Score]:
        """Among these steps, and of equal scores the earliest. A period with no score has no entry."""
        rows = (row for row in self._progress.log_history if row["step"] in steps)
        scores = filter(None, (score_in(self._config, row) for row in rows))
        choose = max if self._config.best_is_highest else min
        periods = groupby(scores, lambda score: self._period(score.step))
        return [choose(period, key=lambda score: score.value) for _, period in periods]

    def best_beside(self, score: Score) -> Score:
        """The best of all the scores in this one's period."""
        steps = (row["step"] for row in self._progress.log_history)
        (best,) = self.best_of_each_period({step for step in steps if self._period(step) == self._period(score.step)})
        return best

    def _period(self, step: int) -> int:
        return bisect_left(self.restarts, step)


def check_can_compare(config: TrainingConfig, has_held_out: bool) -> None:
    """Refuses settings that compare evaluations, in a run that would have none to compare."""
    asked = {
        "load_best_model_at_end": config.load_best_model_at_end,
        "save_strategy: best": config.save_strategy == "best",
        "early_stopping_patience": config.early_stopping_patience,
    }
    for setting, is_on in asked.items():
        if is_on and not has_held_out:
            raise UserError(f"{setting} needs a held-out set. Set data.eval_size or data.eval_path.")
        if is_on and not config.eval_steps:
            raise UserError(f"{setting} needs evaluations during training. Set eval_steps.")


class BestCheckpoints:
    """A `CheckpointStore` that never prunes the best step's checkpoint, where the settings ask for that.

    Only a step that has a checkpoint competes, so the best can always be loaded: after a resume that changed the
    metric too. A checkpoint that was written only for being the best goes once a better one is whole. The best
    of an earlier period stays, since no later score shows that it was beaten.
    """

    def __init__(
        self, checkpoints: Checkpoints, config: TrainingConfig, progress: TrainerState, scores: Scores
    ) -> None:
        self._checkpoints = checkpoints
        self._scores = scores
        self._config = config
        self._progress = progress
        self._provisional: set[int] = set()
        self._last_begun = 0  # the step of the last save, which may not be whole yet

    def best(self) -> Score | None:
        """That of the last period which has a score."""
        kept = self._kept()
        return kept[-1] if kept else None

    def claim_present_step(self) -> bool:
        """For a step that nothing else would save: whether it is to be saved, for as long as it is the best."""
        step = self._progress.global_step
        if not score_in(self._config, self._progress.log_history[-1]):
            return False
        best = self.best()
        if not best or best.step != step:
            return False
        self._provisional.add(step)
        return True

    def covers(self, step: int) -> bool:
        return self._checkpoints.covers(step)

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        tidy = self._plan_tidying(step, keep)
        self._checkpoints.save(step, state)
        tidy()

    def start_save(self, step: int, state: dict[str, Any], keep: int | None = None) -> Future[None]:
        """As `save`, in the background."""
        return self._checkpoints.start_save(step, state, once_whole=self._plan_tidying(step, keep))

    def _plan_tidying(self, step: int, keep: int | None) -> Callable[[], None]:
        """What to do once this step's checkpoint is whole. It is decided now, since later steps have no say in it."""
        self._last_begun = step
        best = self.best()
        spared = {step, *(score.step for score in self._kept())}
        beaten = (self._provisional - spared) & set(self._checkpoints.steps())

        def tidy() -> None:
            for old in beaten:
                discard(self._checkpoints.path(old))
            if keep:
                self._checkpoints.prune(keep, spared)
            if best:
                self._progress.best_model_checkpoint = str(self._checkpoints.path(best.step))

        return tidy

    def _kept(self) -> list[Score]:
        """Each period's best, among the steps that have a checkpoint or are getting one, and the present one."""
        if not self._config.keeps_best:
            return []
        steps = {*self._checkpoints.steps(), self._last_begun, self._progress.global_step}
        return self._scores.best_of_each_period(steps - {0})

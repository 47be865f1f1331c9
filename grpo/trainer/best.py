"""Which step of a run is the best by a held-out metric, and the keeping of its checkpoint."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from transformers import TrainerState

from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from grpo.runtime.files import discard
from grpo.trainer.config import TrainingConfig


class Score(NamedTuple):
    """The value of `metric_for_best_model` after a step."""

    step: int
    metric: str  # as the log names it
    value: float


def logged_name(config: TrainingConfig, names: Iterable[str]) -> str | None:
    """Which of these names is `metric_for_best_model`. TRL writes an underscore where the log has a slash."""
    wanted = "eval_" + config.metric_for_best_model.removeprefix("eval_").replace("/", "_")
    return next((name for name in names if name.startswith("eval/") and name.replace("/", "_") == wanted), None)


def score_in(config: TrainingConfig, row: Mapping[str, Any]) -> Score | None:
    """A logged row's score, if it has a finite one."""
    name = logged_name(config, row)
    if name is None or row[name] is None or not math.isfinite(row[name]):
        return None
    return Score(row["step"], name, row[name])


def best_score(config: TrainingConfig, rows: Iterable[Mapping[str, Any]]) -> Score | None:
    """The best of the rows' scores, and of equal ones the earliest."""
    scores = (score_in(config, row) for row in rows)
    choose = max if config.best_is_highest else min
    return choose(filter(None, scores), key=lambda score: score.value, default=None)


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
    metric too. A checkpoint that was written only for being the best goes once a better one is whole.
    """

    def __init__(self, checkpoints: Checkpoints, config: TrainingConfig, progress: TrainerState) -> None:
        self._checkpoints = checkpoints
        self._config = config
        self._progress = progress
        self._provisional: set[int] = set()

    def best(self) -> Score | None:
        """Among the steps that have a checkpoint, and the present one."""
        if not self._config.keeps_best:
            return None
        steps = {*self._checkpoints.steps(), self._progress.global_step} - {0}
        return best_score(self._config, (row for row in self._progress.log_history if row["step"] in steps))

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
        self._checkpoints.save(step, state)
        best = self.best()
        spared = {step, best.step} if best else {step}
        for beaten in self._provisional - spared:
            discard(self._checkpoints.path(beaten))
        self._provisional &= spared
        if keep:
            self._checkpoints.prune(keep, spared)
        if best:
            self._progress.best_model_checkpoint = str(self._checkpoints.path(best.step))

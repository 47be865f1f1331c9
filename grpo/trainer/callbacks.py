"""Calls transformers' `TrainerCallback`s, and keeps the best held-out score that they compare with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState

from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError
from grpo.runtime.numbers import counted
from grpo.trainer.best import Scores, logged_name, score_in
from grpo.trainer.config import TrainingConfig
from grpo.trainer.method import Evaluation, logged_names, trl_names


class _EarlyStopping(EarlyStoppingCallback):
    """The setting `early_stopping_patience`."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """The plan has checked the settings."""

    def on_train_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if self.early_stopping_patience_counter >= self.early_stopping_patience and state.global_step < args.max_steps:
            evaluations = counted(self.early_stopping_patience_counter, "evaluation")
            say(f"Stopped early, after {evaluations} with no better {args.metric_for_best_model}.")


class Callbacks:
    """The user's callbacks, with the `state` that they read and the `control` through which they steer the run.

    `context` holds the keywords that every event gets, such as `model`.
    """

    def __init__(
        self, callbacks: Sequence[Any], config: TrainingConfig, state: TrainerState, scores: Scores, **context: Any
    ) -> None:
        self.state = state
        self._scores = scores
        self.control = TrainerControl()
        self._config = config
        self._context = context
        self._callbacks: list[Any] = []
        if config.early_stopping_patience:
            self.add(_EarlyStopping(config.early_stopping_patience, config.early_stopping_threshold))
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Any) -> None:
        """Takes a callback or its class."""
        self._callbacks.append(callback() if isinstance(callback, type) else callback)

    def listens_to(self, event: str) -> bool:
        """Whether any callback has a method of its own for this event."""
        methods = (getattr(callback, event) for callback in self._callbacks)
        return any(getattr(method, "__func__", None) is not getattr(TrainerCallback, event) for method in methods)

    def fire(self, event: str, **details: Any) -> None:
        """Calls each callback's method of this name, in the order in which they were added."""
        if event in ("on_train_begin", "on_step_begin"):
            self.control.should_save = False
            self.control.should_evaluate = False
        if event == "on_train_begin":
            self.control.should_training_stop = False
            self._replay_evaluations()
        elif event == "on_step_begin":
            self._check_early_stopping_can_act()
        elif event == "on_log":  # after `on_evaluate`, in which a callback compares with the best score before it
            self._update_best(details["logs"])
        for callback in self._callbacks:
            with self._direction_filled_in():
                returned = getattr(callback, event)(self._config, self.state, self.control, **self._context, **details)
            if returned is not None:  # the loop holds on to `self.control`, so it is changed in place
                vars(self.control).update(vars(returned))

    def report_evaluation(self, evaluation: Evaluation) -> None:
        """Fires `on_evaluate`, with each metric under the log's name, `eval/NAME`, and transformers', `eval_NAME`."""
        logged = logged_names(evaluation)
        metrics = logged | trl_names(evaluation)
        metric = self._config.metric_for_best_model.removeprefix("eval_")
        name = logged_name(self._config, logged)
        if name:
            metrics[f"eval_{metric}"] = logged[name]  # under the spelling that a callback will look for
        self.fire("on_evaluate", metrics=metrics)

    def check_measured(self, evaluation: Evaluation) -> None:
        """Refuses an evaluation of the run's own sets that lacks `metric_for_best_model`, if anything needs that."""
        config = self._config
        logged = logged_names(evaluation)
        if logged_name(config, logged):
            return
        metric = config.metric_for_best_model.removeprefix("eval_")
        measured = ", ".join(name.removeprefix("eval/") for name in logged)
        problem = f"metric_for_best_model = {metric!r} is not measured. These are: {measured}."
        if self.early_stoppers or config.keeps_best:
            raise UserError(problem)
        is_default = config.metric_for_best_model == type(config).model_fields["metric_for_best_model"].default
        if self.state.global_step == 0 and not is_default:
            warn(problem)

    @property
    def early_stoppers(self) -> list[EarlyStoppingCallback]:
        return [callback for callback in self._callbacks if isinstance(callback, EarlyStoppingCallback)]

    @contextmanager
    def _direction_filled_in(self) -> Iterator[None]:
        """Callbacks read `greater_is_better`. Its default is not kept, or config.yaml would give it to any metric."""
        given = self._config.greater_is_better
        self._config.greater_is_better = self._config.best_is_highest
        try:
            yield
        finally:
            self._config.greater_is_better = given

    def _score(self, row: Mapping[str, Any]) -> float | None:
        """A logged row's `metric_for_best_model`, if that competes."""
        score = score_in(self._config, row)
        return score.value if score and self._scores.competes(score.step) else None

    def _update_best(self, row: Mapping[str, Any]) -> None:
        score = self._score(row)
        if score is None:
            return
        best = self.state.best_metric
        sign = 1 if self._config.best_is_highest else -1
        if best is None or sign * score > sign * best:
            self.state.best_metric = score
            self.state.best_global_step = row["step"]

    def _replay_evaluations(self) -> None:
        """Brings the best score and the patience that is used up to where the logged evaluations left them."""
        self.state.best_metric = None
        self.state.best_global_step = None
        for stopper in self.early_stoppers:
            stopper.early_stopping_patience_counter = 0
        for row in self.state.log_history:
            score = self._score(row)
            if score is not None:
                for stopper in self.early_stoppers:
                    with self._direction_filled_in():
                        stopper.check_metric_value(self._config, self.state, self.control, score)
                self._update_best(row)
        for stopper in self.early_stoppers:
            waited = stopper.early_stopping_patience_counter
            if waited and waited >= stopper.early_stopping_patience:
                say(f"The run has stopped early. To go on, raise early_stopping_patience above {waited}.")
                self.control.should_training_stop = True

    def _check_early_stopping_can_act(self) -> None:
        """Without evaluations during training it would never stop the run, and say nothing."""
        if not self.early_stoppers:
            return
        if not self._config.eval_steps:
            raise UserError(
                "EarlyStoppingCallback needs evaluations during training. Set eval_steps, and in TRL's settings "
                'eval_strategy="steps" too.'
            )
        if self.state.global_step == 0 and not self.state.log_history:  # a held-out set has been evaluated by now
            raise UserError("EarlyStoppingCallback needs a held-out set. Give an eval_dataset, or set data.eval_size.")

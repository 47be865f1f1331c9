"""Calls transformers' `TrainerCallback`s."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerControl, TrainerState

from grpo.trainer.config import RunConfig


class Callbacks:
    """`context` holds the keywords that every event gets, such as `model`."""

    def __init__(self, callbacks: Sequence[Any], config: RunConfig, state: TrainerState, **context: Any) -> None:
        self._callbacks: list[Any] = []
        for callback in callbacks:
            self.add(callback)
        self._config, self._context = config, context
        self.state, self.control = state, TrainerControl()

    def add(self, callback: Any) -> None:
        self._callbacks.append(callback() if isinstance(callback, type) else callback)

    def report_evaluation(self, measured: Mapping[str, Any]) -> None:
        """Under our names and under TRL's."""
        self.fire("on_evaluate", metrics={f"eval{mark}{name}": measured[name] for name in measured for mark in "/_"})

    def fire(self, event: str, **details: Any) -> None:
        if event == "on_train_begin":
            self.control.should_training_stop = False
        if event in ("on_train_begin", "on_step_begin"):
            self.control.should_save = self.control.should_evaluate = False
        for callback in self._callbacks:
            control = getattr(callback, event)(self._config, self.state, self.control, **self._context, **details)
            vars(self.control).update(vars(control or self.control))

"""A progress bar on a terminal, under a line for each report. Elsewhere the lines carry the ETA."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from grpo.runtime.console import console, say


class StepBar(Progress):
    """A run's progress bar. Its ETA counts the steps and evaluations left: one every `eval_steps`, one at the end."""

    def __init__(self, step: int, last_step: int, eval_steps: int = 0) -> None:
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        super().__init__(*columns, console=console, transient=True, refresh_per_second=1)
        self.seconds_per_evaluation = 0.0
        self._last_step = last_step
        self._eval_steps = eval_steps
        self._task = self.add_task("", total=last_step, completed=step)

    def show(self, step: int, parts: Sequence[str], seconds_per_step: float | None) -> None:
        """Moves the bar to `step`, and prints a line of `parts` above it."""
        eta = ""
        if seconds_per_step and step < self._last_step:
            training = seconds_per_step * (self._last_step - step)
            evaluation = self.seconds_per_evaluation * times_due(self._eval_steps, step, self._last_step)
            eta = f"ETA {timedelta(seconds=round(training + evaluation))}"
        self.update(self._task, completed=step, description=eta)
        say("  ".join([f"step {step}/{self._last_step}", *parts, "" if console.is_terminal else eta]).rstrip())


def times_due(interval: int, done: int, last: int) -> int:
    """How often something is due in the steps after `done`: every `interval`, and at the last."""
    if done == last:
        return 0
    if not interval:
        return 1
    before_the_last = (last - 1) // interval - done // interval
    return before_the_last + 1


def figures(row: Mapping[str, Any], forms: Mapping[str, str]) -> list[str]:
    """The row's values that `forms` names, each in its format."""
    return [form.format(row[name]) for name, form in forms.items() if row.get(name) is not None]

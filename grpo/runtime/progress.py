"""A progress bar on a terminal, under a line for each report. Elsewhere the lines carry the ETA."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from grpo.runtime.console import console, say


class StepBar(Progress):
    def __init__(self, step: int, last_step: int) -> None:
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        super().__init__(*columns, console=console, transient=True, refresh_per_second=1)
        self._last_step, self._task = last_step, self.add_task("", total=last_step, completed=step)

    def show(self, step: int, parts: Sequence[str], seconds_per_step: float | None) -> None:
        steps_left = self._last_step - step
        eta = (
            f"ETA {timedelta(seconds=round(seconds_per_step * steps_left))}" if seconds_per_step and steps_left else ""
        )
        self.update(self._task, completed=step, description=eta)
        say("  ".join([f"step {step}/{self._last_step}", *parts, "" if console.is_terminal else eta]).rstrip())


def figures(row: Mapping[str, Any], forms: Mapping[str, str]) -> list[str]:
    return [form.format(row[name]) for name, form in forms.items() if row.get(name) is not None]

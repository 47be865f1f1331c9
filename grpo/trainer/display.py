"""What the user sees of any run: a progress bar, a line per step and a summary."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from rich.table import Table

from grpo.evaluation.history import Row, mean
from grpo.runtime.console import console, say
from grpo.runtime.numbers import counted, decimal_places
from grpo.runtime.progress import StepBar
from grpo.trainer.config import TrainingConfig

_STEPS_IN_THE_ETA = 10


class Display(ABC):
    """The console during one call of `train()`."""

    unit: str  # what a held-out set is counted in

    def __init__(self, rows: Sequence[Row], step: int, config: TrainingConfig) -> None:
        """`rows` are the metrics of the steps before a resume."""
        self.bar = StepBar(step, config.max_steps, config.eval_steps)
        self._rows: dict[int, Row] = {}  # by step. A step's row comes again if its evaluation was cut short.
        self._step_times: deque[float] = deque(maxlen=_STEPS_IN_THE_ETA)
        for row in rows:
            self._add(row)

    def show_first_evaluation(self, size: int) -> None:
        say(f"Evaluating on {counted(size, f'held-out {self.unit}')}...", "dim")

    def show_step(self, row: Row) -> None:
        self._add(row)
        self.bar.show(row["step"], list(self._step_line(row)), fmean(self._step_times) if self._step_times else None)

    def show_summary(self, final_step: int) -> None:
        """Compares the start with the step whose model is in `final/`."""
        rows = [row for step, row in self._rows.items() if step <= final_step]
        if not any(row["step"] for row in rows):
            return
        table = Table("", "before", "after", box=None)
        for line in self._summary(rows):
            table.add_row(*line)
        console.print(table)

    @abstractmethod
    def _step_line(self, row: Row) -> Iterable[str]:
        """The figures to show for a step."""

    @abstractmethod
    def _summary(self, rows: Sequence[Row]) -> Iterable[Sequence[str]]:
        """The summary's lines: each a label, a figure before training and one after."""

    def _add(self, row: Row) -> None:
        self._rows[row["step"]] = row
        if "step_time" in row:
            self._step_times.append(row["step_time"])
        if "time/evaluation" in row:
            self.bar.seconds_per_evaluation = row["time/evaluation"]


def training_ends(rows: Sequence[Row], labels: dict[str, str]) -> Iterator[list[str]]:
    """For each metric that was logged, a line of the summary with its means over the first and the last steps."""
    steps = [row for row in rows if row["step"]]
    span = max(1, min(5, len(steps) // 2))
    basis = f"mean of the first and last {span} of {len(steps)} steps" if len(steps) > 1 else "mean of the one step"
    for name, label in labels.items():
        if any(row.get(name) is not None for row in steps):
            yield [f"{label} ({basis})", *(decimal_places(mean(end, name)) for end in (steps[:span], steps[-span:]))]


def held_out_ends(rows: Sequence[Row], name: str) -> tuple[Row, Row] | None:
    """The first and the last row that have a value for this metric, if two have."""
    measured = [row for row in rows if row.get(name) is not None]
    return (measured[0], measured[-1]) if len(measured) > 1 else None


def held_out_label(name: str, what: str) -> str:
    """How the console names a metric of the held-out set with this name, which may be empty."""
    return f"{name or 'held-out'} {what}"

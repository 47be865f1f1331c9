"""What the user sees of a run: a progress bar, a line per step, sample responses and a summary."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from grpo.buffer import GroupBufferEntry
from grpo.runtime.console import console, literal, say

_STEP_LINE = {
    "reward": "reward {:.3f}",
    "loss": "loss {:.4f}",
    "grad_norm": "grad norm {:.2f}",
    "kl": "kl {:.4f}",
    "completions/mean_length": "length {:.0f}",
    "step_time": "{:.1f} s",
    "eval/reward": "held-out reward {:.3f}",
}
_EXCERPT = 400


class Display:
    def __init__(self, history: Sequence[Mapping[str, Any]], step: int, max_steps: int) -> None:
        """`history` is the run's metrics, which grow as it goes."""
        self._history, self._max_steps = history, max_steps
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=1)
        self._task = self.bar.add_task("", total=max_steps, completed=step)

    def show_step(self, row: Mapping[str, Any]) -> None:
        parts = [form.format(row[name]) for name, form in _STEP_LINE.items() if row.get(name) is not None]
        if failures := sum(value for name, value in row.items() if name.endswith("/failures")):
            parts.append(f"{failures} reward failures")
        recent = [earlier["step_time"] for earlier in self._history[-10:] if "step_time" in earlier]
        steps_left = self._max_steps - row["step"]
        eta = f"ETA {timedelta(seconds=round(fmean(recent) * steps_left))}" if recent and steps_left else ""
        self.bar.update(self._task, completed=row["step"], description=eta)
        say("  ".join([f"step {row['step']}/{self._max_steps}", *parts, "" if console.is_terminal else eta]).rstrip())

    def show_samples(self, groups: Sequence[GroupBufferEntry], count: int) -> None:
        """From the best to the worst of a group whose rewards differ, where there is one."""
        group = max(groups, key=lambda group: any(group.advantages))
        ranked = sorted((one for one in group.responses if one.reward is not None), key=lambda one: -one.reward)
        count = min(count, len(ranked))
        prompt = ranked[0].prompt
        say(f"  prompt: {_excerpt(prompt if isinstance(prompt, str) else str(prompt[-1]['content']))}", "dim")
        for index in range(count):
            response = ranked[index * (len(ranked) - 1) // max(count - 1, 1)]
            say(f"  {response.reward:6.2f}: {_excerpt(response.text)}", "dim")

    def show_summary(self) -> None:
        table = Table("", "before", "after", box=None)
        trained = [row for row in self._history if row["step"]]
        span = max(1, min(5, len(trained) // 2))
        evaluated = [row["eval/reward"] for row in self._history if row.get("eval/reward") is not None]
        if len(evaluated) > 1:
            table.add_row("held-out reward", f"{evaluated[0]:.3f}", f"{evaluated[-1]:.3f}")
        for name, label in (("reward", "training reward"), ("completions/mean_length", "response length")):
            ends = (f"{fmean(row[name] for row in rows):.3f}" for rows in (trained[:span], trained[-span:]))
            table.add_row(literal(f"{label} (first and last {span} of {len(trained)} steps)"), *ends)
        console.print(table)


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _EXCERPT else f"{text[: _EXCERPT // 2]} [...] {text[-_EXCERPT // 2 :]}"

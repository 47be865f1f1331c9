"""What the user sees of a run: a progress bar, a line per step, diagnoses, sample responses and a summary."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.table import Table

from grpo.buffer import GroupBufferEntry
from grpo.evaluation.diagnoses import diagnose
from grpo.runtime.console import console, literal, say, warn
from grpo.runtime.progress import StepBar, figures
from grpo.trainer.config import GRPOConfig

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
    def __init__(self, history: Sequence[Mapping[str, Any]], step: int, config: GRPOConfig) -> None:
        """`history` is the run's metrics, which grow as it goes."""
        self._history, self.bar = history, StepBar(step, config.max_steps)
        self._settings, self._diagnosed = config.model_dump(mode="json"), set[str]()

    def show_step(self, row: Mapping[str, Any]) -> None:
        parts = figures(row, _STEP_LINE)
        if failures := sum(value for name, value in row.items() if name.endswith("/failures")):
            parts.append(f"{failures} reward failures")
        recent = [earlier["step_time"] for earlier in self._history[-10:] if "step_time" in earlier]
        self.bar.show(row["step"], parts, fmean(recent) if recent else None)
        for one in diagnose(self._history, self._settings):
            if one.name not in self._diagnosed:
                self._diagnosed.add(one.name)
                warn(f"Diagnosis: {one.title}. {one.evidence}\n  {one.remedy}")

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
        if not (trained := [row for row in self._history if "reward" in row]):
            return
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

"""What the user sees of a run: a progress bar, a line per step, diagnoses, sample responses and a summary."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.table import Table

from grpo.evaluation.diagnoses import Diagnosis, judge
from grpo.evaluation.history import History, Row, mean, values
from grpo.records import Group, Prompt
from grpo.rewards.images import marked_text
from grpo.runtime.console import console, say, warn
from grpo.runtime.numbers import counted, decimal_places, told_apart
from grpo.runtime.progress import StepBar, figures
from grpo.trainer.config import RunConfig

_STEP_LINE = {
    "loss": "loss {:.4f}",
    "grad_norm": "grad norm {:.2f}",
    "kl": "kl {:.4f}",
    "completions/mean_length": "length {:.0f}",
    "step_time": "{:.1f} s",
}
_EXCERPT = 400


class Display:
    """The console during one call of `train()`."""

    def __init__(self, rows: Sequence[Row], step: int, config: RunConfig) -> None:
        """`rows` are the metrics of the steps before a resume."""
        self._run = History(config.model_dump(mode="json"), rows)
        self._diagnosed: set[str] = set()
        self.bar = StepBar(step, config.max_steps, config.eval_steps)
        for row in rows:
            self._note_evaluation_time(row)

    def show_step(self, row: Row) -> None:
        self._run.add(row)
        self._note_evaluation_time(row)
        parts = [*_rewards(row, "reward", ""), *figures(row, _STEP_LINE), *_rewards(row, "held-out reward", "eval/")]
        failures = sum(value for name, value in row.items() if name.endswith("/failures"))
        if failures:
            parts.append(f"{failures} reward failures")
        recent = values(self._run.steps[-10:], "step_time")
        self.bar.show(row["step"], parts, fmean(recent) if recent else None)
        self._show_new(judge(self._run))

    def show_samples(self, groups: Sequence[Group], count: int) -> None:
        """From the best to the worst of a group whose rewards differ, where there is one."""
        group = max(groups, key=lambda group: any(group.advantages))
        scored = [trajectory for trajectory in group.trajectories if trajectory.reward is not None]
        ranked = sorted(scored, key=lambda trajectory: trajectory.reward or 0, reverse=True)
        count = min(count, len(ranked))
        chosen = [ranked[index * (len(ranked) - 1) // max(count - 1, 1)] for index in range(count)]
        shown = None
        for response, reward in zip(chosen, told_apart([one.reward or 0 for one in chosen]), strict=True):
            question = _excerpt(_question(response.prompt))
            if question != shown:  # an agent's episodes may begin in different ways
                say(f"  prompt: {question}", "dim")
                shown = question
            say(f"  {reward:>6}: {_excerpt(response.text)}", "dim")

    def show_summary(self) -> None:
        steps = self._run.steps
        if not steps:
            return
        self._show_new(judge(self._run, is_over=True))
        table = Table("", "before", "after", box=None)
        evaluations = self._run.evaluations
        if len(evaluations) > 1:
            first = evaluations[0]
            last = evaluations[-1]
            prompts = counted(self._run.held_out_prompts(last), "prompt")
            basis = f"mean of {prompts}, steps {first['step']} and {last['step']}"
            table.add_row(f"held-out reward ({basis})", *(decimal_places(one["eval/reward"]) for one in (first, last)))
        span = max(1, min(5, len(steps) // 2))
        basis = f"mean of the first and last {span} of {len(steps)} steps" if len(steps) > 1 else "mean of the one step"
        for name, label in (("reward", "training reward"), ("completions/mean_length", "response length")):
            ends = (decimal_places(mean(rows, name)) for rows in (steps[:span], steps[-span:]))
            table.add_row(f"{label} ({basis})", *ends)
        console.print(table)

    def _note_evaluation_time(self, row: Row) -> None:
        if "time/evaluation" in row:
            self.bar.seconds_per_evaluation = row["time/evaluation"]

    def _show_new(self, diagnoses: Sequence[Diagnosis]) -> None:
        for one in diagnoses:
            if one.name not in self._diagnosed:
                self._diagnosed.add(one.name)
                warn(f"Diagnosis: {one.title}. {one.evidence}\n  {one.remedy}")


def _rewards(row: Row, label: str, prefix: str) -> Iterator[str]:
    """The mean total reward, if the row has it, and where there are several functions, the mean of each."""
    if f"{prefix}reward" not in row:
        return
    parts = [
        f"{name.removeprefix(f'{prefix}rewards/').removesuffix('/mean')} {_score(value)}"
        for name, value in row.items()
        if name.startswith(f"{prefix}rewards/") and name.endswith("/mean")
    ]
    total = f"{label} {_score(row[f'{prefix}reward'])}"
    yield f"{total} ({', '.join(parts)})" if len(parts) > 1 else total


def _score(value: float | None) -> str:
    return "missing" if value is None else decimal_places(value)


def _question(prompt: Prompt) -> str:
    """A string prompt, or the last turn that is not the assistant's, since that would be a prefill."""
    if isinstance(prompt, str):
        return prompt
    turns = [turn for turn in prompt if turn["role"] != "assistant"] or prompt
    return marked_text(turns[-1].get("content") or "")


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _EXCERPT else f"{text[: _EXCERPT // 2]} [...] {text[-_EXCERPT // 2 :]}"

"""What the user sees of a GRPO run: its rewards, diagnoses and sample responses."""

from collections.abc import Iterator, Sequence
from itertools import product

from grpo.evaluation.diagnoses import Diagnosis, judge
from grpo.evaluation.history import History, Row
from grpo.records import Group, Prompt
from grpo.rewards.images import marked_text
from grpo.runtime.console import say, warn
from grpo.runtime.numbers import counted, decimal_places, told_apart
from grpo.runtime.progress import figures
from grpo.trainer.config import RunConfig
from grpo.trainer.display import Display, held_out_ends, held_out_label, training_ends
from grpo.trainer.method import log_prefix, sets_in

_STEP_LINE = {
    "loss": "loss {:.4f}",
    "grad_norm": "grad norm {:.2f}",
    "kl": "kl {:.4f}",
    "teacher/kl": "teacher kl {:.4f}",
    "completions/mean_length": "length {:.0f}",
    "step_time": "{:.1f} s",
}
_SUMMARY = {"reward": "training reward", "teacher/kl": "teacher kl", "completions/mean_length": "response length"}
_STEPS_BETWEEN_SAMPLES = 10
_EXCERPT = 400


class GRPODisplay(Display):
    """The console of `grpo train`."""

    unit = "prompt"

    def __init__(self, rows: Sequence[Row], step: int, config: RunConfig) -> None:
        super().__init__(rows, step, config)
        self._config = config
        self._run = History(config.model_dump(mode="json"), rows)
        self._diagnosed: set[str] = set()

    def show_step(self, row: Row) -> None:
        super().show_step(row)
        self._run.add(row)
        self._show_new(judge(self._run))

    def show_samples(self, groups: Sequence[Group], step: int) -> None:
        """At some steps, from the best to the worst of a group whose rewards differ, where there is one."""
        if step not in (1, self._config.max_steps) and step % _STEPS_BETWEEN_SAMPLES:
            return
        group = max(groups, key=lambda group: any(group.advantages))
        scored = [trajectory for trajectory in group.trajectories if trajectory.reward is not None]
        ranked = sorted(scored, key=lambda trajectory: trajectory.reward or 0, reverse=True)
        count = min(self._config.num_completions_to_print, len(ranked))
        chosen = [ranked[index * (len(ranked) - 1) // max(count - 1, 1)] for index in range(count)]
        shown = None
        for response, reward in zip(chosen, told_apart([one.reward or 0 for one in chosen]), strict=True):
            question = _excerpt(_question(response.prompt))
            if question != shown:  # an agent's episodes may begin in different ways
                say(f"  prompt: {question}", "dim")
                shown = question
            label = reward if response.scores else "sample"
            say(f"  {label:>6}: {_excerpt(response.text)}", "dim")

    def show_summary(self, final_step: int) -> None:
        if self._run.steps:
            self._show_new(judge(self._run, is_over=True))
        super().show_summary(final_step)

    def _step_line(self, row: Row) -> Iterator[str]:
        yield from _rewards(row, "reward", "")
        yield from figures(row, _STEP_LINE)
        for name in sets_in(row, "reward"):
            yield from _rewards(row, held_out_label(name, "reward"), log_prefix(name))
            divergence = row.get(f"{log_prefix(name)}teacher/kl")
            if divergence is not None:
                yield f"{held_out_label(name, 'teacher kl')} {divergence:.4f}"
        failures = sum(value for name, value in row.items() if name.endswith("/failures"))
        if failures:
            yield f"{failures} reward failures"

    def _summary(self, rows: Sequence[Row]) -> Iterator[list[str]]:
        for name, metric in product(sets_in(rows[-1], "reward"), ("reward", "teacher/kl")):
            prefix = log_prefix(name)
            ends = held_out_ends(rows, prefix + metric)
            if not ends:
                continue
            first, last = ends
            prompts = counted(last[f"{prefix}completions/count"] // self._config.rollout.num_generations_eval, "prompt")
            basis = f"mean of {prompts}, steps {first['step']} and {last['step']}"
            label = held_out_label(name, metric.replace("/", " "))
            yield [f"{label} ({basis})", *(decimal_places(row[prefix + metric]) for row in ends)]
        yield from training_ends(rows, _SUMMARY)

    def _show_new(self, diagnoses: Sequence[Diagnosis]) -> None:
        for one in diagnoses:
            if one.name not in self._diagnosed:
                self._diagnosed.add(one.name)
                warn(f"Diagnosis: {one.title}. {one.evidence}\n  {one.remedy}")


def _rewards(row: Row, label: str, prefix: str) -> Iterator[str]:
    """The mean total reward, if the row has it, and each function's mean unless that says the same."""
    means = {
        name.removeprefix(f"{prefix}rewards/").removesuffix("/mean"): _score(value)
        for name, value in row.items()
        if name.startswith(f"{prefix}rewards/") and name.endswith("/mean")
    }
    if not means and row.get(f"{prefix}reward") is None:  # there are no rewards, or this row has none of them
        return
    total = _score(row[f"{prefix}reward"])
    parts = ", ".join(f"{name} {mean}" for name, mean in means.items())
    yield f"{label} {total}" if list(means.values()) in ([], [total]) else f"{label} {total} ({parts})"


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

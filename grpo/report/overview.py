"""The head of the page: how far each run has come, and its main figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from grpo.evaluation.diagnoses import Diagnosis, diagnose_whole_run, window
from grpo.report.runs import KINDS, Run
from grpo.report.timing import duration
from grpo.report.views import shown

# For each metric: its label, and the most rows that are averaged at each end.
_CHANGES = {
    "eval/reward": ("Held-out reward", 1),
    "reward": ("Training reward", 5),
    "completions/mean_length": ("Response length", 5),
    "eval/return": ("Evaluation return", 1),
    "Train/mean_reward": ("Training return", 1),
}
_RESULTS = {
    "reward": "Reward",
    "pass@1": "pass@1",
    "prompts": "Prompts",
    "accuracy": "Accuracy",
    "examples": "Examples",
}


@dataclass(frozen=True)
class Overview:
    run: Run
    description: str
    figures: dict[str, str]
    diagnoses: list[Diagnosis]
    is_judged: bool


def overview(run: Run) -> Overview:
    subject = run.config.get("env" if run.kind == "sac" else "model")
    description = " · ".join(str(part) for part in (KINDS[run.kind], subject, _progress(run)) if part)
    diagnoses = diagnose_whole_run(run.metrics, run.config) if run.kind == "grpo" else []
    is_judged = len(run.series("reward")[0]) >= window(run.config)
    return Overview(run, description, dict(_figures(run)), diagnoses, is_judged)


def _progress(run: Run) -> str:
    if run.kind.startswith("eval"):
        return "finished" if run.results else "not finished"
    step, last = (
        run.metrics[-1]["step"] if run.metrics else 0,
        run.config.get("max_steps", run.config.get("total_steps")),
    )
    return f"step {step:,}" + (f" of {shown(last)}" if last else "")


def _figures(run: Run) -> Iterator[tuple[str, str]]:
    for name, (title, most) in _CHANGES.items():
        if values := run.series(name)[1]:
            span = max(1, min(most, len(values) // 2))
            ends = [values[:span], values[-span:]][: len(values)]
            yield title, " → ".join(shown(fmean(end)) for end in ends)
    if seconds := sum(run.series("step_time")[1]) or max(run.series("train_time")[1], default=0):
        yield "Training time", duration(seconds)
    yield from ((title, shown(run.results[name])) for name, title in _RESULTS.items() if name in run.results)

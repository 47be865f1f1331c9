"""The head of the page: how far each run has come, and its main figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpo.evaluation.diagnoses import Diagnosis, diagnose_whole_run, doubts
from grpo.evaluation.history import History
from grpo.report.runs import KINDS, LoggedRun
from grpo.report.views import duration, shown
from grpo.runtime.numbers import counted, told_apart

_STEPS_AVERAGED = 5  # at each end of a run
_RESULTS = {
    "eval": {"reward": "Mean reward", "pass@1": "pass@1", "prompts": "Prompts"},
    "eval-reward": {"reward": "Reward", "accuracy": "Accuracy", "examples": "Examples"},
}


@dataclass(frozen=True)
class Figure:
    """A number in the head of the page, or a change in one. `basis` says what it was measured on, and when."""

    title: str
    value: str
    basis: str = ""


@dataclass(frozen=True)
class Overview:
    """All that the head of the page and its diagnoses say about one run."""

    run: LoggedRun
    description: str
    figures: list[Figure]
    diagnoses: Sequence[Diagnosis] = ()
    doubts: Sequence[str] = ()
    is_judged: bool = False  # whether it has enough steps to be diagnosed


def overview(run: LoggedRun) -> Overview:
    subject = run.config.get("env" if run.kind == "sac" else "model")
    description = " · ".join(str(part) for part in (KINDS[run.kind], subject, _progress(run)) if part)
    if run.kind == "sac":
        return Overview(run, description, [*_sac_figures(run), *_training_time(run)])
    if run.is_evaluation:
        return Overview(run, description, list(_results(run)))
    history = History(run.config, run.metrics)
    return Overview(
        run,
        description,
        figures=[*_grpo_figures(run, history), *_training_time(run)],
        diagnoses=diagnose_whole_run(run.metrics, run.config),
        doubts=list(doubts(history)),
        is_judged=history.has_a_window,
    )


def _progress(run: LoggedRun) -> str:
    if run.is_evaluation:
        return "finished" if run.results else "not finished"
    step = run.metrics[-1]["step"] if run.metrics else 0
    last = run.config.get("max_steps", run.config.get("total_steps"))
    if not last:
        return f"step {step:,}"
    # A callback may end a run early, which then has its result.
    is_finished = step >= last or (run.path / "final").exists()
    progress = f"step {step:,} of {shown(last)}"
    return progress if is_finished else f"{progress}, not finished"


def _grpo_figures(run: LoggedRun, history: History) -> Iterator[Figure]:
    prompts = history.held_out_prompts(history.evaluations[-1]) if history.evaluations else 0
    yield from _first_and_latest(run, "eval/reward", "Held-out reward", _mean_of(prompts, "prompt"))
    for name, title in (("reward", "Training reward"), ("completions/mean_length", "Response length")):
        steps, values = run.series(name)
        if len(values) == 1:
            yield Figure(title, shown(values[0]), f"mean of step {steps[0]:,}")
        elif values:
            span = min(_STEPS_AVERAGED, len(values) // 2)
            change = _change(fmean(values[:span]), fmean(values[-span:]))
            ends = f"{span} steps" if span > 1 else "step"
            yield Figure(title, change, f"mean of the first and last {ends}")


def _sac_figures(run: LoggedRun) -> Iterator[Figure]:
    episodes = _mean_of(run.config.get("eval_episodes"), "episode")
    yield from _first_and_latest(run, "eval/return", "Evaluation return", episodes)
    yield from _first_and_latest(run, "Train/mean_reward", "Training return", "mean of recent episodes")


def _first_and_latest(run: LoggedRun, name: str, title: str, basis: str) -> Iterator[Figure]:
    """A metric's first and latest value, with their steps, since training may have gone on past the latest."""
    steps, values = run.series(name)
    if len(steps) > 1:
        yield Figure(title, _change(values[0], values[-1]), f"{basis}, at steps {steps[0]:,} and {steps[-1]:,}")
    elif steps == [0]:
        yield Figure(f"{title} before training", shown(values[0]), f"{basis}, at step 0; not measured since")
    elif steps:
        yield Figure(title, shown(values[0]), f"{basis}, at step {steps[0]:,}")


def _training_time(run: LoggedRun) -> Iterator[Figure]:
    _, step_times = run.series("step_time")  # GRPO's
    _, running_totals = run.series("train_time")  # SAC's
    seconds = sum(step_times) or max(running_totals, default=0)
    if seconds:
        yield Figure("Training time", duration(seconds), "without evaluation")


def _results(run: LoggedRun) -> Iterator[Figure]:
    for name, title in _RESULTS[run.kind].items():
        if name in run.results:
            yield Figure(title, shown(run.results[name]))


def _mean_of(count: int | None, thing: str) -> str:
    return f"mean of {counted(count, thing)}" if count else "mean"


def _change(before: float, after: float) -> str:
    return " → ".join(told_apart([before, after], digits=4))

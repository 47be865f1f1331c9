"""The head of the page: how far each run has come, and its main figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpo.evaluation.diagnoses import Diagnosis, diagnose_whole_run, doubts
from grpo.evaluation.history import History
from grpo.report.runs import KINDS, LoggedRun
from grpo.report.views import duration, shown
from grpo.runtime.config import flatten
from grpo.runtime.numbers import counted, told_apart

_STEPS_AVERAGED = 5  # at each end of a run
_TO_TEACHER = "KL to the teacher"
# For each kind of run, the titles of its main metrics.
_HELD_OUT = {
    "grpo": {"reward": "Held-out reward", "teacher/kl": f"Held-out {_TO_TEACHER}"},
    "sft": {"loss": "Held-out loss"},
    "reward": {"accuracy": "Held-out accuracy", "loss": "Held-out loss"},
}
_TRAINING = {
    "grpo": {"reward": "Training reward", "teacher/kl": _TO_TEACHER, "completions/mean_length": "Response length"},
    "sft": {"loss": "Training loss"},
    "reward": {"accuracy": "Training accuracy", "loss": "Training loss"},
}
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
    figures = [*_held_out_figures(run), *_best(run), *_training_figures(run), *_training_time(run)]
    if run.kind != "grpo":
        return Overview(run, description, figures)
    history = History(run.config, run.metrics)
    return Overview(
        run,
        description,
        figures=figures,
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


def _held_out_figures(run: LoggedRun) -> Iterator[Figure]:
    responses_per_prompt = flatten(run.config).get("rollout.num_generations_eval") or 1
    for name, prefix in run.held_out_prefixes.items():
        _, responses = run.series(f"{prefix}completions/count")
        prompts = round(responses[-1] / responses_per_prompt) if responses else 0
        on_set = f" on {name}" if name else ""
        for metric, title in _HELD_OUT[run.kind].items():
            is_by_token = metric == "teacher/kl" or run.kind == "sft"
            basis = "mean of tokens" if is_by_token else _mean_of(prompts, "prompt")
            yield from _first_and_latest(run, prefix + metric, title + on_set, basis)


def _best(run: LoggedRun) -> Iterator[Figure]:
    """The step whose checkpoint the run keeps, if it keeps its best."""
    best = run.facts.get("best")
    if not best:
        return
    basis = f"{best['metric']} of {shown(best['value'])}"
    if run.config.get("load_best_model_at_end") and (run.path / "final").exists():
        basis += "; it is in final/"
    yield Figure("Best step", f"{best['step']:,}", basis)


def _training_figures(run: LoggedRun) -> Iterator[Figure]:
    for name, title in _TRAINING[run.kind].items():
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
    _, step_times = run.series("step_time")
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

"""The section of curves: a chart for each metric, with a line for each run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from grpo.report.runs import KINDS, Json, LoggedRun
from grpo.report.views import Chart, Panel, axis, in_buckets, label, rounded

_OF_SUPERVISED_STEPS = ("grad_norm", "learning_rate", "step_time", "tokens_per_second")
# One under `eval/` stands for that of each held-out set.
_MAIN_METRICS = {
    "grpo": (
        "reward",
        "eval/reward",
        "teacher/kl",
        "eval/teacher/kl",
        "frac_reward_zero_std",
        "entropy",
        "completions/mean_length",
        "completions/clipped_ratio",
        "kl",
        "grad_norm",
        "loss",
        "sampling/logprob_gap",
        "step_time",
        "tokens_per_second",
    ),
    "sft": ("loss", "eval/loss", "entropy", *_OF_SUPERVISED_STEPS),
    "reward": ("accuracy", "eval/accuracy", "loss", "eval/loss", "margin", *_OF_SUPERVISED_STEPS),
    "sac": (
        "eval/return",
        "Train/mean_reward",
        "Train/mean_episode_length",
        "Loss/critic",
        "Loss/actor",
        "Policy/alpha",
        "Policy/entropy",
        "Perf/total_fps",
    ),
}
_NO_FAMILY = "the rest"
_POINTS_IN_A_LINE = 400
_POINTS_IN_THE_PAGE = 80_000


def curves(runs: Sequence[LoggedRun]) -> Iterator[Panel]:
    """An open panel of the main metrics, then a closed one for each family of the others.

    Each kind of run has its own loss, and SAC its own steps, so two kinds share no chart.
    """
    lines = sum(len(run.metric_names) for run in runs)
    points = max(2, min(_POINTS_IN_A_LINE, _POINTS_IN_THE_PAGE // max(lines, 1)))
    for kind in _MAIN_METRICS:
        own = [run for run in runs if run.kind == kind]
        names = {name for run in own for name in run.metric_names} - {"step"}
        main_metrics = _main_metrics(kind, own)
        main_charts = [_chart(name, own, points) for name in main_metrics if name in names]
        if main_charts:
            yield Panel(KINDS[kind], main_charts)
        for family, members in _families(names.difference(main_metrics)).items():
            yield Panel(f"{KINDS[kind]}: {family}", [_chart(name, own, points) for name in members], is_open=False)


def _main_metrics(kind: str, runs: Sequence[LoggedRun]) -> list[str]:
    """The metrics of the open panel, with those of each held-out set that one of the runs has."""
    prefixes = dict.fromkeys(prefix for run in runs for prefix in run.held_out_prefixes.values())
    names = []
    for name in _MAIN_METRICS[kind]:
        if name.startswith("eval/"):
            names += [prefix + name.removeprefix("eval/") for prefix in prefixes]
        else:
            names.append(name)
    return list(dict.fromkeys(names))


def _families(names: set[str]) -> dict[str, list[str]]:
    """Metrics by what precedes their first `/`, in alphabetical order. Those with no `/` come last."""
    families = defaultdict(list)
    for name in sorted(names):
        prefix, slash, _ = name.partition("/")
        families[f"{prefix}/*" if slash else _NO_FAMILY].append(name)
    order = sorted(families, key=lambda family: (family == _NO_FAMILY, family.lower()))
    return {family: families[family] for family in order}


def _chart(name: str, runs: Sequence[LoggedRun], points: int) -> Chart:
    traces = [trace for run in runs if name in run.metric_names for trace in _traces(run, name, points)]
    return Chart(name, traces, {"xaxis": axis("environment steps" if runs[0].kind == "sac" else "step")})


def _traces(run: LoggedRun, name: str, points: int) -> Iterator[Json]:
    """A run's line. Where a point is the mean of several steps, a band shows their range, or a spike would be lost."""
    steps, values = run.series(name)
    x = rounded(in_buckets(steps, points).means, digits=8)
    buckets = in_buckets(values, points)
    least = rounded(buckets.least)
    greatest = rounded(buckets.greatest)
    if len(steps) > points and least != greatest:
        edge = {"x": x, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "meta": run.name}
        yield edge | {"y": least}
        yield edge | {"y": greatest, "fill": "tonexty", "fillcolor": f"{run.colour}1f"}
    yield {
        "name": label(run.name),
        "meta": run.name,
        "x": x,
        "y": rounded(buckets.means),
        "mode": "lines+markers" if len(steps) <= 30 else "lines",
        "line": {"color": run.colour, "width": 1.6},
        "marker": {"size": 5},
    }

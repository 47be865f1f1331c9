"""A chart for each metric, with a line for each run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from grpo.report.runs import KINDS, Row, Run
from grpo.report.views import Chart, Panel, axis, in_buckets, label, rounded

_MAIN = {
    "grpo": (
        *("reward", "eval/reward", "frac_reward_zero_std", "entropy", "completions/mean_length"),
        *("completions/clipped_ratio", "kl", "grad_norm", "loss", "sampling/logprob_gap", "step_time"),
        "tokens_per_second",
    ),
    "sac": (
        *("eval/return", "Train/mean_reward", "Train/mean_episode_length", "Loss/critic", "Loss/actor"),
        *("Policy/alpha", "Policy/entropy", "Perf/total_fps"),
    ),
}
_POINTS_IN_A_LINE, _POINTS_IN_THE_PAGE = 400, 80_000


def curves(runs: Sequence[Run]) -> Iterator[Panel]:
    """GRPO and SAC count steps differently, so they share no chart."""
    lines = sum(len(run.metric_names) for run in runs)
    points = max(2, min(_POINTS_IN_A_LINE, _POINTS_IN_THE_PAGE // max(lines, 1)))
    for kind, main in _MAIN.items():
        own = [run for run in runs if run.kind == kind]
        names = {name for run in own for name in run.metric_names} - {"step"}
        families = defaultdict(list, {"": [name for name in main if name in names]})
        for name in sorted(names.difference(main)):
            families[f"{name.partition('/')[0]}/*" if "/" in name else "the rest"].append(name)
        for family, members in sorted(families.items(), key=lambda pair: (pair[0] == "the rest", pair[0].lower())):
            if members:
                title = f"{KINDS[kind]}: {family}" if family else KINDS[kind]
                yield Panel(title, [_chart(name, own, points) for name in members], is_open=not family)


def _chart(name: str, runs: Sequence[Run], points: int) -> Chart:
    traces = [trace for run in runs if name in run.metric_names for trace in _traces(run, name, points)]
    return Chart(name, traces, {"xaxis": axis("environment steps" if runs[0].kind == "sac" else "step")})


def _traces(run: Run, name: str, points: int) -> Iterator[Row]:
    steps, values = run.series(name)
    x = rounded(in_buckets(steps, points)[0], 8)
    means, least, greatest = map(rounded, in_buckets(values, points))
    if len(steps) > points and least != greatest:  # or a mean would hide a spike
        edge = {"x": x, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "meta": run.name}
        yield edge | {"y": least}
        yield edge | {"y": greatest, "fill": "tonexty", "fillcolor": f"{run.colour}1f"}
    yield {
        "name": label(run.name),
        "meta": run.name,
        "x": x,
        "y": means,
        "mode": "lines+markers" if len(steps) <= 30 else "lines",
        "line": {"color": run.colour, "width": 1.6},
        "marker": {"size": 5},
    }

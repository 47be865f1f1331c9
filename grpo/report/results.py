"""The section of results: what evaluations measured. One that has not finished shows the scores that it has so far."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from grpo.report.runs import COLOURS, KINDS, Json, LoggedRun, finite
from grpo.report.views import GREY, Chart, Panel, TextTable, axis, label, rounded, shown
from grpo.runtime.config import flatten

_OTHER_COLUMNS = ("baseline", "difference", "others")
_BINS = 30
_CAPTIONS = {
    "eval": "Rewards and pass@k are means over the prompts. Brackets hold 95% intervals.",
    "eval-reward": "Brackets hold 95% intervals.",
}


def results(runs: Sequence[LoggedRun]) -> Iterator[Panel]:
    """A panel for the evaluations of policies, and one for those of rewards."""
    for kind in ("eval", "eval-reward"):
        own = [run for run in runs if run.kind == kind]
        if not own:
            continue
        columns = {name: flatten(figures) for run in own for name, figures in _columns(run).items()}
        scores = {name: values for run in own for name, values in _scores(run).items() if values}
        colours = _colours([*scores, *columns], own)
        charts = [*_bars(columns, colours), *_histogram(scores, colours)]
        tables = list(_table_of_figures(kind, columns))
        for run in own:
            tables.extend(_tables_of_details(run))
        yield Panel(KINDS[kind], charts, tables)


def _columns(run: LoggedRun) -> dict[str, Json]:
    """An evaluation's columns of figures, by title: its own, then those of what it was compared with."""
    columns = {}
    if run.results:
        columns[run.name] = {key: value for key, value in run.results.items() if key not in _OTHER_COLUMNS}
    for key in ("baseline", "difference"):
        if key in run.results:
            columns[f"{run.name}: {key}"] = run.results[key]
    for name, figures in run.results.get("others", {}).items():
        columns[f"{run.name}: {name}"] = figures
    return columns


def _scores(run: LoggedRun) -> dict[str, "array[float]"]:
    """The score of every response, by the title of its column."""
    if run.kind == "eval-reward":
        return {run.name: _finite_array(score for row in run.rows("scores.jsonl") for score in row.get("scores", []))}
    logs = {run.name: "responses.jsonl", f"{run.name}: baseline": "baseline_responses.jsonl"}
    return {name: _finite_array(row.get("reward") for row in run.rows(log)) for name, log in logs.items()}


def _finite_array(values: Iterable[Any]) -> "array[float]":
    return array("d", (value for value in values if finite(value) is not None))


def _colours(names: Iterable[str], runs: Sequence[LoggedRun]) -> dict[str, str]:
    """The colour of each column that is drawn: its run's, or else one that no run has. A difference is not drawn."""
    of_runs = {run.name: run.colour for run in runs}
    spare = cycle(colour for colour in (GREY, *COLOURS) if colour not in of_runs.values())
    drawn = [name for name in dict.fromkeys(names) if not name.endswith(": difference")]
    return {name: of_runs.get(name) or next(spare) for name in drawn}


def _table_of_figures(kind: str, columns: dict[str, Json]) -> Iterator[TextTable]:
    keys = [key for figures in columns.values() for key, value in figures.items() if _is_in_table(key, value)]
    rows = [[key, *(_with_interval(figures, key) for figures in columns.values())] for key in dict.fromkeys(keys)]
    if rows:
        yield TextTable(_CAPTIONS[kind], ["Measure", *columns], rows)


def _is_in_table(key: str, value: Any) -> bool:
    """Whether a figure gets a row: it is one value, and if it is a subset's, its accuracy or its size."""
    if key.startswith("subsets.") and not key.endswith((".accuracy", ".examples")):
        return False
    return isinstance(value, str | int | float)


def _with_interval(figures: Json, key: str) -> str:
    text = shown(figures.get(key))
    interval = figures.get(f"{key}_interval")
    return f"{text} [{shown(interval[0])}, {shown(interval[1])}]" if interval else text


def _tables_of_details(run: LoggedRun) -> Iterator[TextTable]:
    """The lists in a reward evaluation's results."""
    pairs = run.results.get("comparisons")
    if pairs:
        rows = [[f"{pair['first']} less {pair['second']}", _with_interval(pair, "difference")] for pair in pairs]
        yield TextTable(f"{run.name}: paired comparisons", ["Rewards", "Difference in accuracy"], rows)
    best_of_n = (run.results.get("groups") or {}).get("best_of_n")
    if best_of_n:
        rows = [[shown(best["n"]), _with_interval(best, "truth"), shown(best["ideal"])] for best in best_of_n]
        yield TextTable(f"{run.name}: best of n", ["n", "True score of the reward's pick", "Ideal"], rows)
    mistakes = run.results.get("worst_mistakes")
    if mistakes:
        keys = ("id", "margin", "prompt", "better", "worse")
        rows = [[shown(mistake[key]) for key in keys] for mistake in mistakes]
        yield TextTable(f"{run.name}: worst mistakes", ["Example", "Margin", "Prompt", "Better", "Worse"], rows)


def _bars(columns: dict[str, Json], colours: dict[str, str]) -> Iterator[Chart]:
    traces = [_bar_trace(name, figures, colours[name]) for name, figures in columns.items() if name in colours]
    if traces:
        yield Chart("Results, with 95% intervals", traces, {"showlegend": True, "xaxis": axis("", type="category")})


def _bar_trace(name: str, figures: Json, colour: str) -> Json:
    keys = [key for key, value in figures.items() if _is_drawn(key) and finite(value) is not None]
    values = np.array([figures[key] for key in keys], dtype=float)
    intervals = [figures.get(f"{key}_interval") or [None, None] for key in keys]
    lows, highs = np.array(intervals, dtype=float).reshape(-1, 2).T
    return {
        "type": "bar",
        "name": label(name),
        "x": [label(key.removeprefix("subsets.").removesuffix(".accuracy")) for key in keys],
        "y": rounded(values),
        "error_y": {"array": rounded(abs(highs - values)), "arrayminus": rounded(abs(lows - values)), "thickness": 1},
        "marker": {"color": colour},
    }


def _is_drawn(key: str) -> bool:
    return key in ("reward", "accuracy") or key.startswith("pass@") or key.endswith(".accuracy")


def _histogram(scores: dict[str, "array[float]"], colours: dict[str, str]) -> Iterator[Chart]:
    if not scores:
        return
    edges = np.histogram_bin_edges(np.concatenate(list(scores.values())), _BINS)
    centres = (edges[:-1] + edges[1:]) / 2
    traces = [
        {
            "type": "bar",
            "name": label(f"{name} ({len(values):,} scores, mean {shown(np.mean(values))})"),
            "x": rounded(centres),
            "y": rounded(np.histogram(values, edges)[0] / len(values)),
            "marker": {"color": colours[name]},
        }
        for name, values in scores.items()
    ]
    yield Chart("Scores", traces, {"showlegend": True, "xaxis": axis("reward"), "yaxis": axis("share of responses")})

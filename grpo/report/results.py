"""What evaluations measured. One that has not finished shows the scores that it has so far."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np

from grpo.report.runs import COLOURS, KINDS, Row, Run, number
from grpo.report.views import GREY, Chart, Panel, Table, axis, label, rounded, shown
from grpo.runtime.config import flatten

_OTHER_COLUMNS = ("baseline", "difference", "others")
_BINS = 30
_CAPTIONS = {
    "eval": "Rewards and pass@k are means over the prompts. Brackets hold 95% intervals.",
    "eval-reward": "Brackets hold 95% intervals.",
}


def results(runs: Sequence[Run]) -> Iterator[Panel]:
    for kind in ("eval", "eval-reward"):
        if not (own := [run for run in runs if run.kind == kind]):
            continue
        columns = {name: flatten(figures) for run in own for name, figures in _columns(run)}
        scores = {name: values for run in own for name, values in _scores(run) if values}
        names = [name for name in {**scores, **columns} if not name.endswith(": difference")]
        taken = {run.name: run.colour for run in own}
        spare = cycle(colour for colour in (GREY, *COLOURS) if colour not in taken.values())
        colours = {name: taken.get(name) or next(spare) for name in names}
        charts = [*_bars(columns, colours), *_histogram(scores, colours)]
        yield Panel(KINDS[kind], charts, [*_figures(kind, columns), *(table for run in own for table in _lists(run))])


def _columns(run: Run) -> Iterator[tuple[str, Row]]:
    if found := run.results:
        yield run.name, {key: value for key, value in found.items() if key not in _OTHER_COLUMNS}
    others = {key: found[key] for key in ("baseline", "difference") if key in found} | found.get("others", {})
    yield from ((f"{run.name}: {name}", figures) for name, figures in others.items())


def _figures(kind: str, columns: dict[str, Row]) -> Iterator[Table]:
    """Of a subset, only its accuracy and size."""
    keys = {key: None for one in columns.values() for key, value in one.items() if isinstance(value, str | int | float)}
    kept = (key for key in keys if not key.startswith("subsets.") or key.endswith((".accuracy", ".examples")))
    if rows := [[key, *(_cell(one, key) for one in columns.values())] for key in kept]:
        yield Table(_CAPTIONS[kind], ["Measure", *columns], rows)


def _cell(figures: Row, key: str) -> str:
    interval = figures.get(f"{key}_interval")
    return shown(figures.get(key)) + (f" [{shown(interval[0])}, {shown(interval[1])}]" if interval else "")


def _lists(run: Run) -> Iterator[Table]:
    if pairs := run.results.get("comparisons"):
        rows = [[f"{one['first']} less {one['second']}", _cell(one, "difference")] for one in pairs]
        yield Table(f"{run.name}: paired comparisons", ["Rewards", "Difference in accuracy"], rows)
    if best := (run.results.get("groups") or {}).get("best_of_n"):
        rows = [[shown(one["n"]), _cell(one, "truth"), shown(one["ideal"])] for one in best]
        yield Table(f"{run.name}: best of n", ["n", "True score of the reward's pick", "Ideal"], rows)
    if mistakes := run.results.get("worst_mistakes"):
        keys = "id", "margin", "prompt", "better", "worse"
        rows = [[shown(one[key]) for key in keys] for one in mistakes]
        yield Table(f"{run.name}: worst mistakes", ["Example", "Margin", "Prompt", "Better", "Worse"], rows)


def _bars(columns: dict[str, Row], colours: dict[str, str]) -> Iterator[Chart]:
    traces = []
    for name in (name for name in columns if name in colours):
        figures = columns[name]
        keys = [key for key, value in figures.items() if _is_drawn(key) and number(value) is not None]
        values = np.array([figures[key] for key in keys], float)
        bounds = np.array([figures.get(f"{key}_interval") or [None, None] for key in keys], float).reshape(-1, 2)
        below, above = map(rounded, np.abs(bounds.T - values))
        traces.append(
            {
                "type": "bar",
                "name": label(name),
                "x": [label(key.removeprefix("subsets.").removesuffix(".accuracy")) for key in keys],
                "y": rounded(values),
                "error_y": {"array": above, "arrayminus": below, "thickness": 1},
                "marker": {"color": colours[name]},
            }
        )
    if traces:
        yield Chart("Results, with 95% intervals", traces, {"showlegend": True, "xaxis": axis("", type="category")})


def _is_drawn(key: str) -> bool:
    return key in ("reward", "accuracy") or key.startswith("pass@") or key.endswith(".accuracy")


def _scores(run: Run) -> Iterator[tuple[str, "array[float]"]]:
    if run.kind == "eval-reward":
        scores = (score for row in run.rows("scores.jsonl") for score in row.get("scores", []))
        yield run.name, array("d", (score for score in scores if number(score) is not None))
        return
    for name, log in ((run.name, "responses.jsonl"), (f"{run.name}: baseline", "baseline_responses.jsonl")):
        yield name, array("d", (row["reward"] for row in run.rows(log) if number(row.get("reward")) is not None))


def _histogram(scores: dict[str, "array[float]"], colours: dict[str, str]) -> Iterator[Chart]:
    if not scores:
        return
    edges = np.histogram_bin_edges(np.concatenate(list(scores.values())), _BINS)
    traces = [
        {
            "type": "bar",
            "name": label(f"{name} ({len(values):,} scores, mean {shown(np.mean(values))})"),
            "x": rounded((edges[:-1] + edges[1:]) / 2),
            "y": rounded(np.histogram(values, edges)[0] / len(values)),
            "marker": {"color": colours[name]},
        }
        for name, values in scores.items()
    ]
    yield Chart("Scores", traces, {"showlegend": True, "xaxis": axis("reward"), "yaxis": axis("share of responses")})

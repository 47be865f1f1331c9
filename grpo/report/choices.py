"""What a curriculum chose as the run went on, and how the policy did there."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from grpo.report.runs import Run, number
from grpo.report.views import Chart, Panel, axis, rounded

_LOG = "curriculum.jsonl"
_BYTES_PARSED = 20_000_000  # past that, lines at even intervals
_STEP_BINS, _VALUE_BINS, _CHOICES_IN_A_COLUMN = 40, 16, 16


def choices(run: Run) -> Iterator[Panel]:
    if not (run.path / _LOG).exists():
        return
    columns = defaultdict[str, "array[float]"](lambda: array("d"))
    for row in run.rows(_LOG, every=1 + (run.path / _LOG).stat().st_size // _BYTES_PARSED):
        performance = number(row.get("performance"))
        # With no parameters it chooses rows, by how they went before.
        for name, value in (row.get("parameters") or {"performance": performance}).items():
            if number(value) is not None and number(row.get("step")) is not None:
                columns[name].extend([row["step"], value, np.nan if performance is None else performance])
    if charts := [chart for name, flat in columns.items() for chart in _charts(name, *np.reshape(flat, (-1, 3)).T)]:
        yield Panel(run.name, charts)


def _charts(name: str, steps: np.ndarray, values: np.ndarray, performances: np.ndarray) -> Iterator[Chart]:
    bins = _edges(steps, min(_STEP_BINS, 1 + len(steps) // _CHOICES_IN_A_COLUMN)), _edges(values, _VALUE_BINS)
    counts, scored, sums = (
        np.histogram2d(steps, values, bins, weights=weights)[0].T
        for weights in (None, np.isfinite(performances), np.nan_to_num(performances))
    )
    grids = {"share of the choices": (_ratio(counts, counts.sum(0)), [[0, "#eff6ff"], [1, "#1d4ed8"]])}
    if name != "performance":
        grids["mean performance"] = _ratio(sums, scored), [[0, "#fef3c7"], [1, "#047857"]]
    for title, (grid, scale) in grids.items():
        trace = {
            "type": "heatmap",
            "x": rounded(bins[0], 10),
            "y": rounded(bins[1]),
            "z": [rounded(row, 4) for row in grid],
            "colorscale": scale,
            "colorbar": {"thickness": 10, "outlinewidth": 0},
            "hoverongaps": False,
            "hovertemplate": "step %{x}, value %{y}: %{z}<extra></extra>",
        }
        yield Chart(f"{name}: {title}", [trace], {"yaxis": axis(name, showgrid=False), "hovermode": "closest"})


def _ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return parts / np.where(wholes, wholes, np.nan)


def _edges(values: np.ndarray, most: int) -> np.ndarray:
    """Whole numbers get bins of a whole width, or some would hold more of them than others."""
    if (values != values.round()).any():
        return np.histogram_bin_edges(values, most)
    count = values.max() - values.min() + 1
    width = np.ceil(count / most)
    return values.min() - 0.5 + width * np.arange(np.ceil(count / width) + 1)

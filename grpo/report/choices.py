"""The section on the curriculum: heat maps of what it chose as the run went on, and of how the policy did there."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from grpo.report.runs import LoggedRun, finite
from grpo.report.views import Chart, Panel, axis, rounded

_LOG = "curriculum.jsonl"
_BYTES_PARSED = 20_000_000  # past that, lines at even intervals
_STEP_BINS = 40
_VALUE_BINS = 16
_CHOICES_IN_A_COLUMN = 16
_BLUES = [[0, "#eff6ff"], [1, "#1d4ed8"]]
_YELLOW_TO_GREEN = [[0, "#fef3c7"], [1, "#047857"]]


def choices(run: LoggedRun) -> Iterator[Panel]:
    """A panel with the charts of each parameter, if the run had a curriculum."""
    if not (run.path / _LOG).exists():
        return
    charts: list[Chart] = []
    for name, flat in _read_choices(run).items():
        steps, values, performances = np.reshape(flat, (-1, 3)).T
        charts.extend(_charts(name, steps, values, performances))
    if charts:
        yield Panel(run.name, charts)


def _read_choices(run: LoggedRun) -> dict[str, "array[float]"]:
    """For each parameter, one flat array with the step, the value and the performance of each choice in turn."""
    by_parameter: dict[str, array[float]] = defaultdict(lambda: array("d"))
    every = 1 + (run.path / _LOG).stat().st_size // _BYTES_PARSED
    for row in run.rows(_LOG, every=every):
        step = finite(row.get("step"))
        performance = finite(row.get("performance"))
        # With no parameters it chooses rows, by how they went before.
        parameters = row.get("parameters") or {"performance": performance}
        for name, value in parameters.items():
            if step is not None and finite(value) is not None:
                by_parameter[name].extend([step, value, np.nan if performance is None else performance])
    return by_parameter


def _charts(name: str, steps: np.ndarray, values: np.ndarray, performances: np.ndarray) -> Iterator[Chart]:
    step_edges = _bin_edges(steps, min(_STEP_BINS, 1 + len(steps) // _CHOICES_IN_A_COLUMN))
    value_edges = _bin_edges(values, _VALUE_BINS)

    def binned(weights: np.ndarray | None = None) -> np.ndarray:
        """The number of choices in each cell, or the sum of their weights: [values, steps]."""
        return np.histogram2d(steps, values, (step_edges, value_edges), weights=weights)[0].T

    def heat_map(title: str, grid: np.ndarray, colours: object) -> Chart:
        trace = {
            "type": "heatmap",
            "x": rounded(step_edges, digits=10),
            "y": rounded(value_edges),
            "z": [rounded(row, digits=4) for row in grid],
            "colorscale": colours,
            "colorbar": {"thickness": 10, "outlinewidth": 0},
            "hoverongaps": False,
            "hovertemplate": "step %{x}, value %{y}: %{z}<extra></extra>",
        }
        return Chart(f"{name}: {title}", [trace], {"yaxis": axis(name, showgrid=False), "hovermode": "closest"})

    counts = binned()
    yield heat_map("share of the choices", _ratio(counts, counts.sum(axis=0)), _BLUES)
    if name != "performance":
        means = _ratio(binned(np.nan_to_num(performances)), binned(np.isfinite(performances)))
        yield heat_map("mean performance", means, _YELLOW_TO_GREEN)


def _ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Their quotient, with NaN where a whole is 0."""
    return parts / np.where(wholes, wholes, np.nan)


def _bin_edges(values: np.ndarray, most: int) -> np.ndarray:
    """The edges of at most `most` bins. Whole numbers get a whole width, or some bins would hold more of them."""
    if (values != values.round()).any():
        return np.histogram_bin_edges(values, most)
    span = values.max() - values.min() + 1
    width = np.ceil(span / most)
    bins = np.ceil(span / width)
    return values.min() - 0.5 + width * np.arange(bins + 1)

"""What the page is made of: charts in plotly.js's schema, and tables."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from plotly.colors import qualitative

from grpo.report.runs import Row, number

GREY = "#94a3b8"

# Softer than the runs' colours, with which they must not be confused.
_LAYERS = (*qualitative.T10[:-1], *qualitative.Pastel[:-1])  # each ends in a grey
_POINTS_IN_A_STACK = 200


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Row]
    layout: Row = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """The first column names the rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Panel:
    title: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    is_open: bool = True


def label(text: str) -> str:
    """Plotly reads tags in any text that it draws."""
    return html.escape(text, quote=False)


def axis(title: str, **options: Any) -> Row:
    return {"title": {"text": label(title)}, **options}


def shown(value: Any) -> str:
    if number(value) is None or isinstance(value, bool):
        return "" if value is None else str(value)
    return f"{value:,.2f}".removesuffix(".00") if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def rounded(values: Iterable[float], digits: int = 6) -> list[float | None]:
    """Every digit takes room in the page. The leading digits that all the values share do not count."""
    array = np.fromiter(values, np.float64)
    finite = array[np.isfinite(array)]
    if len(finite) and np.ptp(finite):
        digits += max(0, int(np.log10(np.abs(finite).max() / np.ptp(finite))))
    return [number(float(f"{value:.{digits}g}")) for value in array]


def in_buckets(values: ArrayLike, points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the least and the greatest of each of at most `points` stretches of neighbours."""
    array = np.asarray(values, np.float64)
    count = min(points, len(array))
    starts = np.arange(count) * len(array) // count
    means = np.add.reduceat(array, starts) / np.diff([*starts, len(array)])
    return means, np.minimum.reduceat(array, starts), np.maximum.reduceat(array, starts)


def stack(title: str, steps: Sequence[float], layers: dict[str, np.ndarray], unit: str) -> Chart:
    x = rounded(in_buckets(steps, _POINTS_IN_A_STACK)[0], 10)
    traces = [
        {
            "type": "bar",
            "name": label(name),
            "x": x,
            "y": rounded(in_buckets(values, _POINTS_IN_A_STACK)[0]),
            "marker": {"color": GREY if name == "other" else _LAYERS[index % len(_LAYERS)]},
        }
        for index, (name, values) in enumerate(layers.items())
    ]
    gap = 0.15 if len(x) < 60 else 0
    return Chart(title, traces, {"barmode": "stack", "bargap": gap, "showlegend": True, "yaxis": axis(unit)})

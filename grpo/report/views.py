"""What the page's sections are made of: panels of charts and tables, and the numbers in them."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from plotly.colors import qualitative

from grpo.report.runs import Json, finite

GREY = "#94a3b8"

# Softer than the runs' colours, with which they must not be confused.
_LAYERS = (*qualitative.T10[:-1], *qualitative.Pastel[:-1])  # each ends in a grey
_POINTS_IN_A_STACK = 200


@dataclass(frozen=True)
class Chart:
    """A chart, whose `traces` and `layout` are in plotly.js's schema."""

    title: str
    traces: list[Json]
    layout: Json = field(default_factory=dict)


@dataclass(frozen=True)
class TextTable:
    """A table of strings. The first column names the rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Panel:
    """Charts and tables under one title, which folds them away."""

    title: str
    charts: Sequence[Chart] = ()
    tables: Sequence[TextTable] = ()
    is_open: bool = True


class Buckets(NamedTuple):
    """A long series, summed up over stretches of neighbouring values."""

    means: np.ndarray
    least: np.ndarray
    greatest: np.ndarray


def label(text: str) -> str:
    """Text that is safe to put in a chart, since plotly reads tags in any text that it draws."""
    return html.escape(text, quote=False)


def axis(title: str, **options: Any) -> Json:
    return {"title": {"text": label(title)}, **options}


def shown(value: Any) -> str:
    """A value as a table shows it."""
    if value is None:
        return ""
    if finite(value) is None or isinstance(value, bool):
        return str(value)
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.2f}".removesuffix(".00")
    return f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds >= 60:
        return str(timedelta(seconds=round(seconds)))
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def rounded(values: Iterable[float], digits: int = 6) -> list[float | None]:
    """Values cut to so many significant digits, to keep the page small. Leading digits that all share do not count."""
    array = np.fromiter(values, np.float64)
    numbers = array[np.isfinite(array)]
    spread = np.ptp(numbers) if len(numbers) else 0
    if spread:
        shared_digits = int(np.log10(np.abs(numbers).max() / spread))
        digits += max(0, shared_digits)
    return [finite(float(f"{value:.{digits}g}")) for value in array]


def in_buckets(values: ArrayLike, points: int) -> Buckets:
    """A series in at most `points` buckets of nearly equal size."""
    array = np.asarray(values, np.float64)
    count = min(points, len(array))
    starts = np.arange(count) * len(array) // count
    sizes = np.diff([*starts, len(array)])
    return Buckets(
        means=np.add.reduceat(array, starts) / sizes,
        least=np.minimum.reduceat(array, starts),
        greatest=np.maximum.reduceat(array, starts),
    )


def stacked_bars(title: str, steps: Sequence[float], layers: dict[str, np.ndarray], unit: str) -> Chart:
    """A chart with a bar for each step, or for each bucket of steps, made of the `layers`."""
    x = rounded(in_buckets(steps, _POINTS_IN_A_STACK).means, digits=10)
    traces = [
        {
            "type": "bar",
            "name": label(name),
            "x": x,
            "y": rounded(in_buckets(values, _POINTS_IN_A_STACK).means),
            "marker": {"color": GREY if name == "other" else _LAYERS[index % len(_LAYERS)]},
        }
        for index, (name, values) in enumerate(layers.items())
    ]
    gap = 0.15 if len(x) < 60 else 0
    return Chart(title, traces, {"barmode": "stack", "bargap": gap, "showlegend": True, "yaxis": axis(unit)})

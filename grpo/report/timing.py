"""The section on where the time went. The metric `time/A/B` is a part of `time/A`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from grpo.report.runs import Json, LoggedRun
from grpo.report.views import Panel, TextTable, duration, stacked_bars

# These follow one another and make up a step. Any other time, such as the engine's idling, passes during them.
_SEQUENTIAL = ("rollout", "collection", "data", "learn")
_BETWEEN_STEPS = "evaluation"

Phases = Mapping[str, np.ndarray]  # each phase's seconds, in each row of metrics


@dataclass(frozen=True)
class _Times:
    """A run's times. Each array has an entry for each row of metrics."""

    unit: str  # a step, or SAC's iteration
    steps: list[float]
    counts: np.ndarray  # how many units a row covers
    whole: np.ndarray  # their seconds
    phases: Phases


def timing(run: LoggedRun) -> Iterator[Panel]:
    """A panel with a chart and a table of the run's phases, if it has logged any time."""
    times = _times_of_sac(run) if run.kind == "sac" else _times_of_steps(run)
    if not times.whole.sum():
        return
    sequential, overlapping = _separate_overlaps(times.phases)
    parts = dict(_parts(times.whole, sequential))

    rows = [_table_row(f"whole {times.unit}", times.whole, times)]
    rows += [_table_row(name, seconds, times) for name, seconds in parts.items()]
    rows += [_table_row(f"{name} (overlaps the above)", overlapping[name], times) for name in sorted(overlapping)]
    _, evaluations = run.series(f"time/{_BETWEEN_STEPS}")
    if sum(evaluations):
        rows.append([f"{_BETWEEN_STEPS} (between steps)", duration(sum(evaluations)), "", ""])
    table = TextTable("", ["Phase", "Total", f"Mean {times.unit}", "Share"], rows)

    leaves = [name for name in parts if not any(other.startswith(f"{name}/") for other in parts)]
    layers = {name: parts[name] / times.counts for name in leaves}
    chart = stacked_bars(f"Seconds in each {times.unit}", times.steps, layers, unit="seconds")
    yield Panel(run.name, [chart], [table])


def _table_row(name: str, seconds: np.ndarray, times: _Times) -> list[str]:
    total = seconds.sum()
    return [name, duration(total), duration(total / times.counts.sum()), f"{total / times.whole.sum():.1%}"]


def _separate_overlaps(phases: Phases) -> tuple[Phases, Phases]:
    """The phases that follow one another, and those that pass during them.

    Rewards run beside everything else. They hold a step up only for as much of the wait for its batch as the
    engine leaves over, and never during the update.
    """
    sequential = {}
    overlapping = {}
    for name, seconds in phases.items():
        if name.partition("/")[0] in _SEQUENTIAL and not name.endswith("/rewards"):
            sequential[name] = seconds
        else:
            overlapping[name] = seconds
    if "rollout/rewards" in phases and "rollout" in phases:
        rewards = overlapping.pop("rollout/rewards")
        engine = sum(seconds for name, seconds in sequential.items() if name.rpartition("/")[0] == "rollout")
        waited = np.clip(phases["rollout"] - engine, 0, rewards)
        sequential["rollout/rewards"] = waited
        if (rewards > waited).any():
            overlapping["rollout/rewards"] = rewards - waited
    return sequential, overlapping


def _parts(whole: np.ndarray, phases: Phases, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The phases under `prefix`, each followed by its own parts. What they leave of the `whole` is `other`."""
    names = [name for name in phases if name.startswith(prefix) and "/" not in name.removeprefix(prefix)]
    for name in names:
        yield name, phases[name]
        yield from _parts(phases[name], phases, prefix=f"{name}/")
    is_leaf = prefix and not names
    if not is_leaf and f"{prefix}other" not in names:
        yield f"{prefix}other", np.maximum(whole - sum(phases[name] for name in names), 0)


def _times_of_steps(run: LoggedRun) -> _Times:
    rows = [row for row in run.metrics if row.get("step_time") is not None]
    names = [name for name in run.metric_names if name.startswith("time/") and name != f"time/{_BETWEEN_STEPS}"]
    return _Times(
        unit="step",
        steps=[row["step"] for row in rows],
        counts=np.ones(len(rows)),
        whole=_column(rows, "step_time"),
        phases={name.removeprefix("time/"): _column(rows, name) for name in names},
    )


def _times_of_sac(run: LoggedRun) -> _Times:
    """SAC's times, from rows that have running totals, and the mean times of the iterations since the row before."""
    needed = ("iteration", "train_time", "Perf/collection_time", "Perf/learning_time")
    rows = [row for row in run.metrics if all(row.get(name) for name in needed)]
    counts = np.diff(_column(rows, "iteration"), prepend=0)
    return _Times(
        unit="iteration",
        steps=[row["step"] for row in rows],
        counts=counts,
        whole=np.diff(_column(rows, "train_time"), prepend=0),
        phases={
            "collection": _column(rows, "Perf/collection_time") * counts,
            "learn": _column(rows, "Perf/learning_time") * counts,
        },
    )


def _column(rows: list[Json], name: str) -> np.ndarray:
    return np.array([row.get(name) or 0 for row in rows], dtype=float)

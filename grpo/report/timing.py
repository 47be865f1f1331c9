"""Where the time went. The metric `time/A/B` is a part of `time/A`."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

import numpy as np

from grpo.report.runs import Run
from grpo.report.views import Panel, Table, stack

# These follow one another and make up a step. Any other time, such as the sampler's idling, passes during them.
_IN_TURN = ("rollout", "collection", "learn")
_BETWEEN_STEPS = "evaluation"

Seconds = Mapping[str, np.ndarray]  # for each row of metrics


def timing(run: Run) -> Iterator[Panel]:
    steps, counts, whole, phases = (_of_sac if run.kind == "sac" else _of_grpo)(run)
    if not whole.sum():
        return
    in_turn, meanwhile = _without_overlaps(phases)
    parts = dict(_parts("", whole, in_turn))
    meanwhile = {f"{name} (overlaps the above)": meanwhile[name] for name in sorted(meanwhile)}
    unit = "iteration" if run.kind == "sac" else "step"
    rows = [
        [name, duration(total := seconds.sum()), duration(total / counts.sum()), f"{total / whole.sum():.1%}"]
        for name, seconds in ({f"whole {unit}": whole} | parts | meanwhile).items()
    ]
    leaves = {name: parts[name] / counts for name in parts if not any(one.startswith(f"{name}/") for one in parts)}
    if evaluation := sum(run.series(f"time/{_BETWEEN_STEPS}")[1]):
        rows.append([f"{_BETWEEN_STEPS} (between steps)", duration(evaluation), "", ""])
    table = Table("", ["Phase", "Total", f"Mean {unit}", "Share"], rows)
    yield Panel(run.name, [stack(f"Seconds in each {unit}", steps, leaves, "seconds")], [table])


def duration(seconds: float) -> str:
    if seconds >= 60:
        return str(timedelta(seconds=round(seconds)))
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _without_overlaps(phases: Seconds) -> tuple[Seconds, Seconds]:
    """The times that follow one another, and those that pass during them.

    Rewards run beside everything else. They hold a step up only for as much of the wait for its batch as the
    engine leaves over, and never during the update.
    """
    in_turn = {}
    meanwhile = {}
    for name, seconds in phases.items():
        if name.partition("/")[0] in _IN_TURN and not name.endswith("/rewards"):
            in_turn[name] = seconds
        else:
            meanwhile[name] = seconds
    if "rollout/rewards" in phases and "rollout" in phases:
        rewards = meanwhile.pop("rollout/rewards")
        engine = sum(seconds for name, seconds in in_turn.items() if name.rpartition("/")[0] == "rollout")
        waited = np.clip(phases["rollout"] - engine, 0, rewards)
        in_turn["rollout/rewards"] = waited
        if (rewards > waited).any():
            meanwhile["rollout/rewards"] = rewards - waited
    return in_turn, meanwhile


def _parts(prefix: str, whole: np.ndarray, phases: Seconds) -> Iterator[tuple[str, np.ndarray]]:
    """Depth first, and with what its parts leave of each whole."""
    names = [name for name in phases if name.startswith(prefix) and "/" not in name.removeprefix(prefix)]
    for name in names:
        yield name, phases[name]
        yield from _parts(f"{name}/", phases[name], phases)
    if (names or not prefix) and f"{prefix}other" not in names:
        yield f"{prefix}other", np.maximum(whole - sum(phases[name] for name in names), 0)


def _of_grpo(run: Run) -> tuple[list[float], np.ndarray, np.ndarray, Seconds]:
    rows = [row for row in run.metrics if row.get("step_time") is not None]
    names = (name for name in run.metric_names if name.startswith("time/") and name != f"time/{_BETWEEN_STEPS}")
    phases = {name.removeprefix("time/"): np.array([row.get(name) or 0 for row in rows], float) for name in names}
    return [row["step"] for row in rows], np.ones(len(rows)), np.array([row["step_time"] for row in rows]), phases


def _of_sac(run: Run) -> tuple[list[float], np.ndarray, np.ndarray, Seconds]:
    """A row has running totals, and the mean times of the iterations since the last."""
    names = "iteration", "train_time", "Perf/collection_time", "Perf/learning_time"
    rows = [row for row in run.metrics if all(row.get(name) for name in names)]
    iterations, elapsed, collection, learning = (np.array([row[name] for row in rows], float) for name in names)
    counts = np.diff(iterations, prepend=0)
    phases = {"collection": collection * counts, "learn": learning * counts}
    return [row["step"] for row in rows], counts, np.diff(elapsed, prepend=0), phases

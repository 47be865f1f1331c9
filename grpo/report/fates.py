"""What became of the groups that a run started."""

from collections.abc import Iterator

import numpy as np

from grpo.report.runs import Run
from grpo.report.views import Panel, Table, shown, stack


def fates(run: Run) -> Iterator[Panel]:
    if not (rows := [row for row in run.metrics if row.get("groups/started")]):
        return
    names = (name for name in run.metric_names if name.startswith("groups/"))
    totals = {name.removeprefix("groups/"): np.array([row.get(name) or 0 for row in rows]) for name in names}
    counts = {name: running[-1].item() for name, running in totals.items()}
    table = [[name, shown(count), f"{count / counts['started']:.1%}"] for name, count in counts.items()]
    # `held` is a level, and the rest are running totals.
    ended = {
        name: np.diff(totals[name], prepend=0) for name in totals if counts[name] and name not in ("started", "held")
    }
    if "trained" in ended:
        flat = ended["trained"] * [row.get("frac_reward_zero_std") or 0 for row in rows]
        ended = {"trained, rewards differ": ended.pop("trained") - flat, "trained, flat": flat, **ended}
        table.append(["trained, but flat", shown(round(flat.sum())), f"{flat.sum() / counts['started']:.1%}"])
    chart = stack("Groups that ended in each step", [row["step"] for row in rows], ended, "groups")
    yield Panel(run.name, [chart], [Table("", ["Fate", "Groups", "Of those started"], table)])

"""The section on the fate of groups: how many of those that a run started were trained on, dropped or still held."""

from collections.abc import Iterator

import numpy as np

from grpo.report.runs import LoggedRun
from grpo.report.views import Panel, TextTable, shown, stacked_bars


def fates(run: LoggedRun) -> Iterator[Panel]:
    """A panel of the `groups/*` metrics, if the run has any. `held` is a level, and the rest are running totals."""
    rows = [row for row in run.metrics if row.get("groups/started")]
    if not rows:
        return
    totals = {
        name.removeprefix("groups/"): np.array([row.get(name) or 0 for row in rows])
        for name in run.metric_names
        if name.startswith("groups/")
    }
    counts = {fate: running[-1].item() for fate, running in totals.items()}
    started = counts["started"]
    lines = [[fate, shown(count), f"{count / started:.1%}"] for fate, count in counts.items()]

    endings = [fate for fate, count in counts.items() if count and fate not in ("started", "held")]
    per_step = {fate: np.diff(totals[fate], prepend=0) for fate in endings}
    if "trained" in per_step and "frac_reward_zero_std" in run.metric_names:  # a run with no rewards has none
        trained = per_step.pop("trained")
        flat = trained * np.array([row.get("frac_reward_zero_std") or 0 for row in rows])
        per_step = {"trained, rewards differ": trained - flat, "trained, flat": flat, **per_step}
        lines.append(["trained, but flat", shown(round(flat.sum())), f"{flat.sum() / started:.1%}"])

    chart = stacked_bars("Groups that ended in each step", [row["step"] for row in rows], per_step, unit="groups")
    yield Panel(run.name, [chart], [TextTable("", ["Fate", "Groups", "Of those started"], lines)])

"""The section of settings: those in which the runs differ, and all of them, side by side."""

import json
from collections.abc import Iterator, Sequence

from grpo.report.runs import KINDS, LoggedRun
from grpo.report.views import Panel, TextTable
from grpo.runtime.config import flatten

_ALWAYS_DIFFER = ("output_dir", "run.json: run_id")
_LONGEST_VALUE = 2000


def settings(runs: Sequence[LoggedRun]) -> Iterator[Panel]:
    """For each kind of run, a panel of the differences if there are several, and a closed one of all the settings."""
    for kind, title in KINDS.items():
        own = [run for run in runs if run.kind == kind]
        if not own:
            continue
        header = ["Setting", *(run.name for run in own)]
        columns = [_settings_as_text(run) for run in own]
        all_rows = []
        differing = []
        for key in dict.fromkeys(key for column in columns for key in column):
            values = [column.get(key, "") for column in columns]
            row = [key, *(value[:_LONGEST_VALUE] for value in values)]
            all_rows.append(row)
            if len(set(values)) > 1 and key not in _ALWAYS_DIFFER:
                differing.append(row)
        if len(own) > 1:
            yield Panel(f"{title}: differences", tables=[TextTable("" if differing else "None.", header, differing)])
        yield Panel(f"{title}: all settings", tables=[TextTable("", header, all_rows)], is_open=False)


def _settings_as_text(run: LoggedRun) -> dict[str, str]:
    """A run's settings by their dotted names, then the facts of what ran, since `auto` may have meant two things."""
    record = "evaluation.json" if run.is_evaluation else "run.json"
    facts = {key: value for key, value in run.facts.items() if key != "identity"}
    values = flatten(run.config) | flatten(facts, f"{record}: ")
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for key, value in values.items()
    }

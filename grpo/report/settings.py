"""The runs' settings side by side: those that differ, and all of them."""

import json
from collections.abc import Iterator, Sequence

from grpo.report.runs import KINDS, Run
from grpo.report.views import Panel, Table
from grpo.runtime.config import flatten

_ALWAYS_DIFFER = ("output_dir", "run.json: run_id")
_LONGEST = 2000


def settings(runs: Sequence[Run]) -> Iterator[Panel]:
    for kind, title in KINDS.items():
        if not (own := [run for run in runs if run.kind == kind]):
            continue
        columns, header = list(map(_column, own)), ["Setting", *(run.name for run in own)]
        keys = {key: None for column in columns for key in column}
        rows = {key: [column.get(key, "") for column in columns] for key in keys}
        cells = {key: [key, *(one[:_LONGEST] for one in row)] for key, row in rows.items()}
        if len(own) > 1:
            differing = [cells[key] for key, row in rows.items() if len(set(row)) > 1 and key not in _ALWAYS_DIFFER]
            table = Table("" if differing else "None.", header, differing)
            yield Panel(f"{title}: differences", tables=[table])
        yield Panel(f"{title}: all settings", tables=[Table("", header, list(cells.values()))], is_open=False)


def _column(run: Run) -> dict[str, str]:
    """With what really ran, since `auto` may have meant two things."""
    record = "evaluation.json" if run.kind.startswith("eval") else "run.json"
    facts = {key: value for key, value in run.facts.items() if key != "identity"}
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for key, value in (flatten(run.config) | flatten(facts, f"{record}: ")).items()
    }

"""Reads the folder of a run or an evaluation, which another process may still be writing."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from grpo.evaluation import folder as evaluation_folder
from grpo.evaluation.history import held_out_prefixes
from grpo.runtime import run_folder
from grpo.runtime.config import read_yaml
from grpo.runtime.errors import UserError
from grpo.runtime.files import check_format, open_text
from grpo.runtime.secrets import masked

Json = dict[str, Any]  # a JSON object: a line of a log, a record, or a part of a chart

KINDS = {
    "grpo": "GRPO",
    "sft": "SFT",
    "reward": "Reward model",
    "sac": "SAC",
    "eval": "Policy evaluation",
    "eval-reward": "Reward evaluation",
}
COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#7c3aed", "#65a30d", "#78350f")

_KIND_KEYS = {"run.json": "algorithm", "evaluation.json": "command"}  # the key under which each record has the kind


@dataclass(eq=False)
class LoggedRun:
    """What the folder of a run or an evaluation holds, and the name and colour by which the page shows it."""

    path: Path
    name: str
    colour: str
    kind: str  # one of `KINDS`
    facts: Json  # run.json or evaluation.json
    config: Json
    results: Json  # of an evaluation that has finished
    damaged: dict[str, int] = field(default_factory=dict)  # for each log with a damaged line, the first

    @property
    def is_evaluation(self) -> bool:
        return self.kind.startswith("eval")

    def rows(self, log: str, every: int = 1) -> Iterator[Json]:
        """The lines of a log, or one in `every`.

        A last line that is still being written is passed over. A damaged one is noted, since the rest is worth seeing.
        """
        try:
            with (self.path / log).open("rb") as file:
                for number, line in islice(enumerate(file, 1), 0, None, every):
                    row = _parsed(line)
                    if row is not None:
                        yield row
                    elif line.strip() and line.endswith(b"\n"):
                        self.damaged.setdefault(log, number)
        except FileNotFoundError:  # not written yet, or dropped by a resume
            return
        except OSError as error:
            raise UserError(f"Cannot read {self.path / log}: {error.strerror}.") from None

    @cached_property
    def metrics(self) -> list[Json]:
        """The rows of metrics.jsonl, in order of step. A value that is not a finite number is None."""
        rows = ({name: finite(value) for name, value in row.items()} for row in self.rows("metrics.jsonl"))
        by_step: dict[Any, Json] = {row["step"]: row for row in rows if row.get("step") is not None}
        return [by_step[step] for step in sorted(by_step)]

    @cached_property
    def metric_names(self) -> list[str]:
        """The metrics that have a value at some step, in order of their first."""
        names = (name for row in self.metrics for name, value in row.items() if value is not None)
        return list(dict.fromkeys(names))

    @cached_property
    def held_out_prefixes(self) -> dict[str, str]:
        """What each held-out set's metrics start with, by its name."""
        return held_out_prefixes(self.metric_names, "completions/count" if self.kind == "grpo" else "loss")

    def series(self, name: str) -> tuple[list[float], list[float]]:
        """The steps that have the metric, and its values."""
        rows = [row for row in self.metrics if row.get(name) is not None]
        return [row["step"] for row in rows], [row[name] for row in rows]


def open_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """The runs in these folders. One that is given twice is opened once."""
    by_real_path = {path.expanduser().resolve(): path.expanduser() for path in paths}
    folders = list(by_real_path.values())
    named = zip(folders, _distinct_names(folders), cycle(COLOURS), strict=False)
    return [_open(folder, name, colour) for folder, name, colour in named]


def finite(value: Any) -> float | None:
    """The value if it is a finite number, or else None."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _distinct_names(folders: Sequence[Path]) -> list[str]:
    """A name for each folder: as much of the end of its path as tells them all apart."""
    parts = [Path(os.path.normpath(folder.absolute())).parts for folder in folders]
    for depth in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*own[-depth:])) for own in parts]
        if len(set(names)) == len(names):
            break
    return names


def _open(path: Path, name: str, colour: str) -> LoggedRun:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give the output_dir of a run or an evaluation.")
    record = next((record for record in _KIND_KEYS if (path / record).exists()), None)
    if not record:
        inside = sorted(str(found.parent) for record in _KIND_KEYS for found in path.glob(f"*/{record}"))
        hint = f" These inside it are: {', '.join(inside[:8])}" if inside else ""
        raise UserError(f"{path} is not a run: it has no run.json or evaluation.json.{hint}")
    facts = _read_record(path / record)
    kind = facts.get(_KIND_KEYS[record])
    if kind is None:
        raise UserError(f"{path / record} is damaged, or another program's.")
    if str(kind) not in KINDS:
        raise UserError(f"{path} holds a run of {str(kind)!r}, which this grpo does not know. Upgrade grpo.")
    config = read_yaml(path / "config.yaml") if (path / "config.yaml").exists() else {}
    # Release 1004eb5 saved API keys among the settings.
    run = LoggedRun(path, name, colour, kind, facts=masked(facts), config=masked(config), results={})
    if run.is_evaluation and (path / "results.json").exists():
        run.results = _read_record(path / "results.json")
    return run


def _read_record(path: Path) -> Json:
    """One of our JSON files, without its format version, which is checked."""
    with open_text(path) as file:
        record = _parsed(file.read())
    if not record or not isinstance(record.get("format_version"), int):
        raise UserError(f"{path} is damaged, or another program's.")
    supported = run_folder.FORMAT_VERSION if path.name == "run.json" else evaluation_folder.FORMAT_VERSION
    check_format(path, record.pop("format_version"), supported)
    return record


def _parsed(text: str | bytes) -> Json | None:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None

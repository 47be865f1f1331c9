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
from grpo.runtime import run_folder
from grpo.runtime.config import read_yaml
from grpo.runtime.errors import UserError
from grpo.runtime.files import check_format, open_text
from grpo.runtime.secrets import masked

Row = dict[str, Any]

KINDS = {"grpo": "GRPO", "sac": "SAC", "eval": "Policy evaluation", "eval-reward": "Reward evaluation"}
COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#7c3aed", "#65a30d", "#78350f")

_KIND_KEYS = {"run.json": "algorithm", "evaluation.json": "command"}


@dataclass(eq=False)
class Run:
    path: Path
    name: str
    colour: str
    kind: str
    facts: Row
    config: Row
    results: Row
    damaged: dict[str, int] = field(default_factory=dict)  # for each log with a damaged line, the first

    def rows(self, log: str, every: int = 1) -> Iterator[Row]:
        """Passes over a last line that is still being written. A damaged one is noted: the rest is worth seeing."""
        try:
            with (self.path / log).open("rb") as file:
                for number, line in islice(enumerate(file, 1), 0, None, every):
                    if (row := _parsed(line)) is not None:
                        yield row
                    elif line.strip() and line.endswith(b"\n"):
                        self.damaged.setdefault(log, number)
        except FileNotFoundError:  # not written yet, or dropped by a resume
            return
        except OSError as error:
            raise UserError(f"Cannot read {self.path / log}: {error.strerror}.") from None

    @cached_property
    def metrics(self) -> list[Row]:
        """In order of step. What is not a finite number is None."""
        rows = ({name: number(value) for name, value in row.items()} for row in self.rows("metrics.jsonl"))
        by_step: dict[Any, Row] = {row["step"]: row for row in rows if row.get("step") is not None}
        return [by_step[step] for step in sorted(by_step)]

    @cached_property
    def metric_names(self) -> list[str]:
        return list({name: None for row in self.metrics for name, value in row.items() if value is not None})

    def series(self, name: str) -> tuple[list[float], list[float]]:
        """The steps that have the metric, and its values."""
        rows = [row for row in self.metrics if row.get(name) is not None]
        return [row["step"] for row in rows], [row[name] for row in rows]


def open_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is named by as much of the end of its path as tells them apart."""
    given = {path.expanduser().resolve(): path.expanduser() for path in paths}
    parts = [Path(os.path.normpath(path.absolute())).parts for path in given.values()]
    depths = range(1, max(map(len, parts)) + 1)
    depth = next((depth for depth in depths if len({one[-depth:] for one in parts}) == len(parts)), depths[-1])
    return [
        _open(path, str(Path(*one[-depth:])), colour)
        for path, one, colour in zip(given.values(), parts, cycle(COLOURS), strict=False)
    ]


def number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _open(path: Path, name: str, colour: str) -> Run:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give the output_dir of a run or an evaluation.")
    record = next((record for record in _KIND_KEYS if (path / record).exists()), None)
    if not record:
        inside = sorted(str(found.parent) for record in _KIND_KEYS for found in path.glob(f"*/{record}"))
        hint = f" These inside it are: {', '.join(inside[:8])}" if inside else ""
        raise UserError(f"{path} is not a run: it has no run.json or evaluation.json.{hint}")
    facts = _read_record(path / record)
    if (kind := str(facts.get(_KIND_KEYS[record], "grpo"))) not in KINDS:
        raise UserError(f"{path} holds a run of {kind!r}, which this grpo does not know. Upgrade grpo.")
    config = read_yaml(path / "config.yaml") if (path / "config.yaml").exists() else {}
    results = (
        _read_record(path / "results.json") if kind.startswith("eval") and (path / "results.json").exists() else {}
    )
    # The first releases saved keys.
    return Run(path, name, colour, kind, masked(facts), masked(config), results)


def _read_record(path: Path) -> Row:
    with open_text(path) as file:
        record = _parsed(file.read())
    if not record or not isinstance(found := record.pop("format_version", None), int):
        raise UserError(f"{path} is damaged, or another program's.")
    check_format(path, found, (run_folder if path.name == "run.json" else evaluation_folder).FORMAT_VERSION)
    return record


def _parsed(text: str | bytes) -> Row | None:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None

"""Opens the training and held-out rows, wherever they are, and checks their prompts."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from grpo.data.config import DataConfig
from grpo.data.files import Row, column_key, missing_column, read_json, read_table
from grpo.data.sums import sums
from grpo.runtime.errors import UserError, brief

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Table:
    """`rows` maps a row's number in its source, which is its prompt id, to the row. Each has every column."""

    name: str
    columns: list[str]
    rows: dict[int, Row]

    def subset(self, numbers: Iterable[int]) -> "Table":
        return replace(self, rows={number: self.rows[number] for number in sorted(numbers)})


def open_tables(
    config: DataConfig, wanted: Collection[str] = (), train: Any = None, held_out: Any = None
) -> tuple[Table, Table | None]:
    """`train` and `held_out` are rows given from Python; `wanted` are the columns that rewards ask for by name."""

    def table(rows: Any, argument: str, path: str | None, split: str) -> Table:
        if rows is not None:
            return _checked(argument, _numbered(rows, argument), config.prompt_column, wanted)
        if path is None:
            raise UserError("There is no data to train on. Set data.path to a file or a Hub id.")
        return _checked(path, _read(path, split, config), config.prompt_column, wanted)

    training = table(train, "train_dataset", config.path, config.split)
    if config.eval_size == 0:
        return training, None
    if held_out is not None or config.eval_path or config.eval_split:
        if held_out is None and not config.eval_path and not _has_splits(config.path):
            raise UserError("data.eval_split needs a Hub data set. Use data.eval_path or data.eval_size instead.")
        separate = table(held_out, "eval_dataset", config.eval_path or config.path, config.eval_split or "test")
        return training, separate.subset(_sample(separate, config.eval_size or len(separate.rows)))
    if config.eval_size is None:
        return training, None
    if config.eval_size >= len(training.rows):
        raise UserError(
            f"data.eval_size = {config.eval_size} leaves none of the {len(training.rows)} rows to train on."
        )
    held = _sample(training, config.eval_size)
    return training.subset(training.rows.keys() - held), training.subset(held)


def _sample(table: Table, size: int) -> set[int]:
    """Not drawn from the run's seed, so that runs with different seeds are measured on the same problems."""
    return set(np.random.default_rng(0).permutation(len(table.rows))[:size].tolist())


def _has_splits(path: str | None) -> bool:
    return path is not None and path != "builtin:sums" and Path(path).suffix.lower() not in _SUFFIXES


def _read(source: str, split: str, config: DataConfig) -> Iterable[tuple[str, Row]]:
    path = Path(source).expanduser()
    if source == "builtin:sums":
        return _numbered(sums(), source)
    if path.is_file() and _has_splits(source):
        raise UserError(f"{source}: a data file's name must end in one of {', '.join(_SUFFIXES)}.")
    if not _has_splits(source) and not path.is_file():
        raise UserError(f"There is no file {source} (looked from {Path.cwd()}).")
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path)
        case ".csv" | ".tsv":
            return read_table(path, config.prompt_column)
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else each load is reported to a counting service
    try:
        if path.is_file():
            return _numbered(datasets.Dataset.from_parquet(str(path)), source)
        return _numbered(datasets.load_dataset(str(path), config.subset, split=split), source)
    except Exception as error:  # the Hub, Arrow and each builder have errors of their own
        raise UserError(f"Cannot load the data set {source}. {brief(error.__cause__ or error)}") from None


def _numbered(rows: Any, name: str) -> Iterable[tuple[str, Row]]:
    if isinstance(rows, str) or not isinstance(rows, Sequence | datasets.Dataset):
        raise UserError(f"{name} must be a datasets.Dataset or a list of dicts, not {type(rows).__name__}.")
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _checked(name: str, placed: Iterable[tuple[str, Row]], prompt_column: str, wanted: Collection[str]) -> Table:
    spellings = {column_key(column): column for column in (*wanted, prompt_column)}
    rows = []
    for place, row in placed:
        if not isinstance(row, dict):
            raise UserError(f"{name}, {place}: expected a dict of columns, found {row!r:.60}.")
        if any(value not in (None, "") for value in row.values()):
            rows.append((place, _respelt(row, spellings)))
    if not rows:
        raise UserError(f"{name} has no rows.")
    columns = list(dict.fromkeys(column for _, row in rows for column in row))
    if prompt_column not in columns:
        raise missing_column(name, prompt_column, columns)
    for place, row in rows:
        if problem := _prompt_problem(row.get(prompt_column)):
            raise UserError(f"{name}, {place}: {prompt_column!r} {problem}.")
    blank = dict.fromkeys(columns)
    return Table(name, columns, {number: blank | row for number, (_, row) in enumerate(rows)})


def _respelt(row: Row, spellings: dict[str, str]) -> Row:
    """A column `Answer` serves a reward that asks for `answer`, unless there is one of that very name."""
    respelt = {}
    for column, value in row.items():
        name = spellings.get(column_key(str(column)), column)
        respelt[column if name in row else name] = value
    return respelt


def _prompt_problem(prompt: Any) -> str | None:
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        return "is empty"
    if isinstance(prompt, str):
        return None
    if not isinstance(prompt, list) or not all(
        isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in prompt
    ):
        return f"must be a string or a list of messages with `role` and `content`, not {prompt!r:.80}"
    if column_key(str(prompt[-1]["role"])) == "assistant":
        return "ends with the assistant's turn, which is the one that the model has to write"
    return None

"""Gives the rows of a file, a Hub data set or a built-in one, one at a time."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets

from grpo.data.builtin import BUILT_IN
from grpo.data.csv_files import read_table
from grpo.data.json_files import read_json
from grpo.data.rows import Row, column_key
from grpo.runtime.errors import UserError, brief

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SPLITS_TO_MEASURE_ON = ("test", "filtered", "validation")  # RewardBench's is `filtered`

Placed = Iterable[tuple[str, Row]]  # each row with its place, for messages


def has_splits(path: str | None) -> bool:
    return path is not None and path not in BUILT_IN and Path(path).suffix.lower() not in SUFFIXES


def was_saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def read_rows(
    source: str, subset: str | None, split: str, header_names: Collection[str], streaming: bool = False
) -> Placed:
    """A table's header is the line that has one of `header_names`."""
    path = Path(source).expanduser()
    if source in BUILT_IN:
        return numbered(BUILT_IN[source](), source)
    if source.startswith("builtin:"):
        raise UserError(f"There is no {source}. There are: {', '.join(BUILT_IN)}.")
    if path.is_file() and has_splits(source):
        raise UserError(f"{source}: a data file's name must end in one of {', '.join(SUFFIXES)}.")
    if not has_splits(source) and not path.is_file():
        raise UserError(f"There is no file {source} (looked from {Path.cwd()}).")
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path)
        case ".csv" | ".tsv":
            return read_table(path, header_names)
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else each load is reported to a counting service
    try:
        if path.is_file():
            return numbered(datasets.Dataset.from_parquet(str(path)), source)
        if was_saved_to_disk(path):
            loaded = datasets.load_from_disk(str(path))
        else:
            loaded = datasets.load_dataset(
                str(path), subset, split=None if split == "auto" else split, streaming=streaming
            )
    except Exception as error:  # the Hub, Arrow and each builder have errors of their own
        absent = "" if path.exists() else f", which is no file or folder (looked from {Path.cwd()})"
        raise UserError(f"Cannot load the data set {source}{absent}. {brief(error.__cause__ or error)}") from None
    if isinstance(loaded, datasets.DatasetDict | datasets.IterableDatasetDict):
        wanted = [split] if split != "auto" else list(loaded) if len(loaded) == 1 else _SPLITS_TO_MEASURE_ON
        if not (offered := [name for name in wanted if name in loaded]):
            raise UserError(f"Choose one of the splits of {source} in data.split: {', '.join(loaded)}.")
        loaded = loaded[offered[0]]
    return numbered(loaded, source)


def numbered(rows: Any, name: str) -> Placed:
    if isinstance(rows, str) or not isinstance(rows, Sequence | datasets.Dataset | datasets.IterableDataset):
        raise UserError(f"{name} must be a Dataset, an IterableDataset or a list of dicts, not {type(rows).__name__}.")
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def tidied(name: str, placed: Placed, wanted: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Skips empty rows. A column `Answer` serves for a `wanted` `answer`, unless there is one of that very name."""
    spellings = {column_key(column): column for column in wanted}
    for place, row in placed:
        if not isinstance(row, dict):
            raise UserError(f"{name}, {place}: expected a dict of columns, found {row!r:.60}.")
        if any(value not in (None, "") for value in row.values()):
            names = {column: spellings.get(column_key(str(column)), column) for column in row}
            yield place, {column if names[column] in row else names[column]: value for column, value in row.items()}

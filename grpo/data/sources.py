"""Gives the rows of a file, a folder, a glob, a Hub data set or a built-in one, one at a time."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from grpo.data.arrow_files import read_arrow
from grpo.data.arrow_images import dataset_rows
from grpo.data.builtin import BUILT_IN
from grpo.data.cards import declared_splits, declared_subsets
from grpo.data.csv_files import read_csv
from grpo.data.folders import (
    SUFFIXES,
    TEXT_SUFFIXES,
    FilesBySplit,
    files_in,
    files_matching,
    is_glob,
    is_readable,
    splits_by_name,
    was_saved_to_disk,
)
from grpo.data.json_files import read_json
from grpo.data.rows import FilePlace, PlacedRow, Row, column_key, folder_of
from grpo.data.text_files import format_of
from grpo.runtime.errors import UserError, brief

_SPLITS_TO_MEASURE_ON = ("test", "filtered", "validation")  # RewardBench's is `filtered`
_FORMATS = f"A data file's name must end in one of {', '.join(SUFFIXES)}, and a text file's may add .gz."

_ReadFile = Callable[[Path], Iterable[PlacedRow]]


@dataclass(frozen=True)
class RowStream:
    """Rows that are read as they are needed, and may never end. Each pass calls `read` anew."""

    name: str
    read: Callable[[], Iterable[PlacedRow]]
    start: int = 0  # the number of the first row to give

    def __iter__(self) -> Iterator[tuple[int, PlacedRow]]:
        """Each row that is not empty, after its number."""
        try:
            rows = tidied(self.name, self.read(), wanted=())
            yield from islice(enumerate(rows), self.start, None)
        except UserError:
            raise
        except Exception as error:  # the user's generator, or the network
            raise UserError(f"Cannot read on in {self.name}. {brief(error.__cause__ or error)}") from error

    def first(self, count: int) -> list[PlacedRow]:
        return [placed for _, placed in islice(self, count)]


def has_splits(path: str | None) -> bool:
    """Whether `path` is a folder or a Hub id, of which a split is read, and not a file, a glob or a built-in."""
    if path is None or path in BUILT_IN:
        return False
    local = Path(path).expanduser()
    return local.is_dir() or not (is_readable(local) or is_glob(local))


def read_rows(
    source: str,
    subset: str | None,
    split: str,
    header_names: Collection[str],
    streaming: bool = False,
    undecoded: Collection[str] = (),
) -> Iterable[PlacedRow]:
    """The rows of whatever `data.path` may name. A CSV file's header is the line that has most of `header_names`.

    Images that Arrow stores in the `undecoded` columns are left as files.
    """
    read_file = partial(_read_file, header_names=header_names, undecoded=undecoded)
    path = Path(source).expanduser()
    if source in BUILT_IN:
        return numbered(BUILT_IN[source](), source)
    if source.startswith("builtin:"):
        raise UserError(f"There is no {source}. There are: {', '.join(BUILT_IN)}.")
    if is_glob(path):
        files = files_matching(path)
        if not files:
            raise UserError(f"No data file matches {source} (looked from {Path.cwd()}). {_FORMATS}")
        folder = Path(os.path.commonpath([file.parent for file in files]))
        return _read_files(files, folder, read_file)
    if path.is_file():
        return read_file(path)
    if not has_splits(source):
        raise UserError(f"There is no file {source} (looked from {Path.cwd()}).")
    splits = splits_of_folder(path, subset)
    if splits:
        return _read_split(path, splits, split, read_file)
    rows = numbered(_load_with_datasets(source, subset, split, streaming), source, undecoded)
    return _in_folder(rows, path) if path.is_dir() else rows


def splits_of_folder(folder: Path, subset: str | None) -> FilesBySplit | None:
    """The files of each split of a folder.

    None for what is left to `datasets`: a Hub id, what it saved itself, and formats that only it reads.
    """
    if not folder.is_dir() or was_saved_to_disk(folder):
        return None
    files = files_in(folder)
    if all(file.stem == "metadata" for file in files if is_readable(file)):  # which lists a folder's images
        return None
    subsets = declared_subsets(folder)
    if not subsets and subset not in (None, "default"):
        raise UserError(
            f"data.subset: {folder} has no README.md that declares {subset!r}. Give its folder as the path."
        )
    splits = declared_splits(folder, subsets, subset) if subsets else splits_by_name(folder, files)
    if not splits or not any(is_readable(file) for own in splits.values() for file in own):
        return None
    return splits


def _read_file(path: Path, header_names: Collection[str], undecoded: Collection[str]) -> Iterable[PlacedRow]:
    _check_format(path)
    if format_of(path) in (".csv", ".tsv"):
        return _in_folder(read_csv(path, header_names), path.parent)
    if format_of(path) in TEXT_SUFFIXES:
        return _in_folder(read_json(path), path.parent)
    return _in_folder(read_arrow(path, undecoded), path.parent)


def _in_folder(rows: Iterable[PlacedRow], folder: Path) -> Iterable[PlacedRow]:
    folder = folder.absolute()
    return ((FilePlace.in_folder(place, folder), row) for place, row in rows)


def _check_format(path: Path) -> None:
    if not is_readable(path):
        raise UserError(f"Cannot read {path}. {_FORMATS}")


def _read_files(files: Sequence[Path], folder: Path, read_file: _ReadFile) -> Iterable[PlacedRow]:
    """The rows of one file after another. A row's place starts with its file's path from `folder`."""
    for file in files:  # before the first row, since a stream may reach the last file hours later
        _check_format(file)
    for file in files:
        name = os.path.relpath(file, folder)
        for place, row in read_file(file):
            yield FilePlace.in_folder(f"{name}, {place}", folder_of(place)), row


def _read_split(folder: Path, splits: FilesBySplit, split: str, read_file: _ReadFile) -> Iterable[PlacedRow]:
    """The rows of a folder's `split`, which may slice and join splits as in `datasets`: `train[:10%]+validation`."""

    def rows(name: str) -> Iterable[PlacedRow]:
        return _read_files(splits[_chosen_split(str(folder), splits, name)], folder, read_file)

    if "[" not in split and "+" not in split:
        yield from rows(split)
        return
    names = [part.partition("[")[0].strip() for part in split.split("+")]
    sizes = {name: sum(1 for _ in rows(name)) for name in names}
    try:
        slices = datasets.ReadInstruction.from_spec(split).to_absolute(sizes)
    except ValueError as error:
        raise UserError(f"Cannot take the split {split} of {folder}. {brief(error)}") from None
    for part in slices:
        yield from islice(rows(part.splitname), part.from_, part.to)


def _chosen_split(source: str, offered: Collection[str], split: str) -> str:
    """The split to read, of those `offered`. For `auto` it is the only one, or else the first that is for measuring."""
    wanted: Collection[str] = [split]
    if split == "auto":
        wanted = offered if len(offered) == 1 else _SPLITS_TO_MEASURE_ON
    for name in wanted:
        if name in offered:
            return name
    absent = "" if split == "auto" else f"There is no split {split!r}. "
    raise UserError(f"{absent}Choose one of the splits of {source} in data.split: {', '.join(offered)}.")


def _load_with_datasets(source: str, subset: str | None, split: str, streaming: bool) -> Any:
    path = Path(source).expanduser()
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else each load is reported to a counting service
    try:
        if was_saved_to_disk(path):
            loaded = datasets.load_from_disk(str(path))
        else:
            named_split = None if split == "auto" else split
            loaded = datasets.load_dataset(str(path), subset, split=named_split, streaming=streaming)
    except Exception as error:  # the Hub, Arrow and each builder have errors of their own
        absent = "" if path.exists() else f", which is no file or folder (looked from {Path.cwd()})"
        raise UserError(f"Cannot load the data set {source}{absent}. {brief(error.__cause__ or error)}") from None
    if isinstance(loaded, datasets.DatasetDict | datasets.IterableDatasetDict):
        return loaded[_chosen_split(source, list(loaded), split)]
    return loaded


def numbered(rows: Any, name: str, undecoded: Collection[str] = ()) -> Iterable[PlacedRow]:
    """Rows from Python, each with its number as its place. `undecoded` is as for `read_rows`."""
    if isinstance(rows, str) or not isinstance(rows, Sequence | datasets.Dataset | datasets.IterableDataset):
        raise UserError(f"{name} must be a Dataset, an IterableDataset or a list of dicts, not {type(rows).__name__}.")
    if not isinstance(rows, Sequence):
        rows = dataset_rows(rows, undecoded)
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def tidied(name: str, placed: Iterable[PlacedRow], wanted: Collection[str]) -> Iterator[PlacedRow]:
    """The rows that are not empty, with the `wanted` columns spelled as they are asked for."""
    spellings = {column_key(column): column for column in wanted}
    for place, row in placed:
        if not isinstance(row, dict):
            raise UserError(f"{name}, {place}: expected a dict of columns, found {row!r:.60}.")
        if not all(map(_is_unset, row.values())):
            yield place, _respelled(row, spellings)


def _is_unset(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell)


def _respelled(row: Row, spellings: dict[str, str]) -> Row:
    """The row with a column `Answer` renamed to a wanted `answer`, unless it has one of that very name."""
    respelled = {}
    for column, cell in row.items():
        spelling = spellings.get(column_key(str(column)), column)
        respelled[column if spelling in row else spelling] = cell
    return respelled

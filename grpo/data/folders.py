"""Finds the data files of a folder or a glob, and the split that each belongs to.

`datasets` would keep only the files of the commonest format, and drop those whose names it cannot place.
"""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from grpo.data.text_files import format_of
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow")

# Files that hold data which we cannot read. They are refused, since leaving them out would lose rows unnoticed.
_OTHER_DATA = {
    ".xlsx",
    ".xls",
    ".ods",
    ".feather",
    ".pkl",
    ".zip",
    ".tar",
    ".tgz",
    ".gz",
    ".zst",
    ".bz2",
    ".xz",
    ".lz4",
}
_NOT_DATA = re.compile(
    r"(\.|~\$).*|(config|dataset_infos?|dataset_dict)\.json|dummy_data\.zip|(readme|licen[cs]e|requirements).*\.txt",
    re.IGNORECASE,
)
_MAX_NOTE_BYTES = 1_000_000

# The Hub's conventions for a repository whose card does not list its files.
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}

FilesBySplit = dict[str, list[Path]]


def is_readable(file: Path) -> bool:
    """Whether one of our readers takes a file of this name. Only text may be gzipped."""
    formats = TEXT_SUFFIXES if file.suffix.lower() == ".gz" else SUFFIXES
    return format_of(file) in formats


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def was_saved_to_disk(folder: Path) -> bool:
    """Whether `save_to_disk` of `datasets` wrote the folder."""
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def without_suffixes(file: Path) -> Path:
    """The path without its format's suffix: `a` for `a.csv.gz`."""
    if file.suffix.lower() == ".gz":
        file = file.with_suffix("")
    return file.with_suffix("")


def files_in(folder: Path) -> list[Path]:
    """The data files at any depth, in the order of their paths, those that cannot be read included."""
    return _data_among(list(_walk(folder)))


def files_matching(pattern: Path) -> list[Path]:
    """The data files that a glob matches, as `files_in` gives them. A folder that matches stands for its files."""
    files: list[Path] = []
    for match in map(Path, glob.glob(str(pattern), recursive=True)):  # noqa: PTH207 (`Path.glob` takes no absolute path)
        files.extend(_walk(match) if match.is_dir() else [match])
    return _data_among(files)


def _walk(folder: Path) -> Iterator[Path]:
    """Every file at any depth, through links too, but for those in hidden folders."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(parent, name) for name in names)


def _data_among(files: list[Path]) -> list[Path]:
    """The files that hold data, in the order of their paths.

    A spreadsheet or an archive beside a readable file of the same name is where that file came from, and is left out.
    """
    candidates = sorted({file for file in files if not _NOT_DATA.fullmatch(file.name)}, key=str)
    readable = {file for file in candidates if is_readable(file)}
    if readable:
        warn_left_out([file for file in candidates if file.suffix.lower() == ".txt"], "plain text is not read as rows")
    exported = readable | {without_suffixes(file) for file in readable}
    unreadable = {
        file for file in candidates if file.suffix.lower() in _OTHER_DATA and file.with_suffix("") not in exported
    }
    return [file for file in candidates if file in readable or file in unreadable]


def warn_left_out(files: list[Path], reason: str) -> None:
    """Warns that files are left out: once, though a folder is listed for each split and each pass."""
    if files:
        _warn_once(f"Left out {listed(files)}: {reason}.")


_warn_once = cache(warn)


def listed(files: list[Path]) -> str:
    """The first few files, for a message."""
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(map(str, files[:3])) + more


def splits_by_name(folder: Path, files: list[Path]) -> FilesBySplit:
    """Sorts a folder's files into splits by their paths. Where no path names a split, all the files are `train`."""
    splits: FilesBySplit = {}
    unplaced = []
    for file in files:
        names = splits_named(file.relative_to(folder))
        if len(names) > 1:
            raise UserError(f"The name of {file} puts it in two splits, {names[0]} and {names[1]}. Rename it.")
        if names:
            splits.setdefault(names[0], []).append(file)
        else:
            unplaced.append(file)
    if not splits:
        return {"train": unplaced}
    with_rows = [file for file in unplaced if not _is_note(file)]
    if with_rows:
        example = next(iter(splits))
        raise UserError(
            f"{splits[example][0]} is the {example} split by its name, and nothing says which split "
            f"{listed(with_rows)} would be. Put train, validation or test in each name; or name the files to read "
            f"with a glob, such as '{folder}/*{format_of(with_rows[0])}'."
        )
    warn_left_out(unplaced, "one JSON object, in no split")
    return splits


def splits_named(relative: Path) -> list[str]:
    """The splits that a file's path names.

    A folder's name decides before the file's, and `train` before the `eval` in `human_eval_train`.
    """
    shard = _SHARD.fullmatch(relative.as_posix())
    if shard:
        return [shard[1]]
    for part in relative.parts:
        words = set(re.split(r"[-._ 0-9]+", part.lower()))
        exact = [split for split in _SPLIT_WORDS if split in words]
        by_synonym = [split for split, synonyms in _SPLIT_WORDS.items() if synonyms & words]
        if exact or by_synonym:
            return exact or by_synonym
    return []


def _is_note(file: Path) -> bool:
    """Whether it is a single small JSON object, such as a repository's statistics."""
    with suppress(OSError, ValueError, RecursionError):
        if file.suffix.lower() == ".json" and file.stat().st_size <= _MAX_NOTE_BYTES:
            return isinstance(json.loads(file.read_bytes()), dict)
    return False

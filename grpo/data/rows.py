"""A row of a data set, with the limits and checks that apply to every row, whatever it was read from.

Our readers give rows exactly as written. The loaders in `datasets` give each column one inferred type, which turns
`007` into 7, `2024-01-01` into a timestamp and 1 into 1.0. A reward would then compare against an answer that nobody
wrote.
"""

import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from grpo.runtime.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 1000
CONVERSATIONS = "conversations"  # ShareGPT's column, which stands in for `prompt`

IMAGE_COLUMNS = ("image", "images")
MEDIA_COLUMNS = (*IMAGE_COLUMNS, "video", "videos", "audio", "audios")

Row = dict[str, Any]
PlacedRow = tuple[str, Row]  # a row after its place, such as "line 7", by which an error names it


class FilePlace(str):
    """The place of a row of a file, which also knows the folder that the row's relative paths start from."""

    __slots__ = ("folder",)
    folder: Path

    @classmethod
    def in_folder(cls, place: str, folder: Path) -> "FilePlace":
        made = cls(place)
        made.folder = folder
        return made


def folder_of(place: str) -> Path:
    """The folder that a row's relative paths start from: its file's, or else the working one."""
    return place.folder if isinstance(place, FilePlace) else Path.cwd()


class BadRow(ValueError):
    """A mistake in one row. The caller that knows the row's file and place turns it into a `UserError`."""


def column_key(name: str) -> str:
    """The form in which column names are compared, so that letter case and the spaces around them do not matter."""
    return name.strip().casefold()


def is_nan(cell: Any) -> bool:
    """Whether a cell is NaN, which is how pandas writes an empty one."""
    return isinstance(cell, float) and math.isnan(cell)


def is_blank(cell: Any) -> bool:
    """Whether a cell holds nothing, in any of the ways in which JSON, CSV, pandas and Arrow write that."""
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, dict):
        return all(map(is_blank, cell.values()))
    if isinstance(cell, list | tuple):
        return all(map(is_blank, cell))
    return cell is None or is_nan(cell)


def empty_prompt() -> list[dict[str, Any]]:
    """The prompt of a row that needs none, and has none."""
    return [{"role": "user", "content": ""}]


def check_no_media(row: Row, wanted: Collection[str]) -> None:
    """Refuses media that nothing would look at. `wanted` are the columns that are asked for by name."""
    for column, cell in row.items():
        key = column_key(str(column))
        if key not in MEDIA_COLUMNS or key in map(column_key, wanted):
            continue
        if not is_blank(cell) and str(cell) != "[]":  # as CSV writes an empty list
            raise BadRow(
                f"the model would not see the column {column!r}. Remove the column; "
                "or, if it is only for a reward or an environment, name it as a parameter there"
            )


def missing_column(source: object, wanted: str, columns: Iterable[str]) -> UserError:
    return UserError(
        f"{source} has no column {wanted!r}. Its columns are: {', '.join(columns):.1000}. "
        "Name the one with the prompts in data.prompt_column."
    )


def too_many_columns(place: str) -> UserError:
    return UserError(f"{place}: more than the limit of {MAX_COLUMNS:,} columns.")


def too_long(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")

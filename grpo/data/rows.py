"""What the readers of data files share.

They give rows exactly as written. The loaders in `datasets` give each column one inferred type, which turns `007` into
7, `2024-01-01` into a timestamp and 1 into 1.0. A reward would then compare against an answer that nobody wrote.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from grpo.runtime.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 1000
CONVERSATIONS = "conversations"  # ShareGPT's column, which stands in for `prompt`

Row = dict[str, Any]


def column_key(name: str) -> str:
    """Column names match whatever their letter case and the spaces around them."""
    return name.strip().casefold()


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(path, f"line {number}")
        yield line


def missing_column(source: object, wanted: str, columns: Iterable[str]) -> UserError:
    return UserError(
        f"{source} has no column {wanted!r}. Its columns are: {', '.join(columns):.1000}. "
        "Name the one with the prompts in data.prompt_column."
    )


def too_many_columns(place: str) -> UserError:
    return UserError(f"{place}: more than the limit of {MAX_COLUMNS:,} columns.")


def too_long(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")

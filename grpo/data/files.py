"""Reads JSON and CSV rows exactly as written.

The loaders in `datasets` give each column one inferred type, which turns `007` into 7, `2024-01-01` into a
timestamp and 1 into 1.0. A reward would then compare against an answer that nobody wrote.
"""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 100
MAX_COLUMNS = 1000
MAX_TITLE_LINES = 20

_NO_SPACE = re.compile(r"\S")
_SLACK = 16  # an error in a word that is cut off, such as `fals`, is placed at its start

Row = dict[str, Any]


def column_key(name: str) -> str:
    """Column names match whatever their letter case and the spaces around them."""
    return name.strip().casefold()


def read_json(path: Path) -> Iterator[tuple[str, Row]]:
    """Gives (place, row) for a list of objects or for one object after another, whichever the file holds."""
    with open_text(path) as file:
        first = next((line.strip() for line in iter(lambda: file.readline(1000), "") if line.strip()), "")
        file.seek(0)
        is_spread = first.startswith("[") or first == "{"
        for place, row in _Window(file, path).rows() if is_spread else _json_lines(file, path):
            if not isinstance(row, dict):
                raise UserError(f"{path}, {place}: expected an object with named columns, found {row!r:.60}.")
            if _is_too_deep(row):
                raise _too_deep(path, place)
            yield place, row


def read_table(path: Path, header_names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Gives (place, row), every cell a string."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        skipped, separator = _find_header(islice(_lines(file, path), MAX_TITLE_LINES), header_names, path)
        file.seek(0)
        reader = csv.reader(
            islice(_lines(file, path), skipped, None), delimiter=separator, skipinitialspace=True, strict=True
        )
        header: list[str] = []
        line = skipped + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    if not header:
                        header = _names(cells, f"{path}, line {line}")
                    elif [cell.strip() for cell in cells] != header:  # joined files repeat it
                        yield f"line {line}", _row(header, cells, separator, f"{path}, line {line}")
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f'{path}, line {line}: {error}. Put a cell that holds quotes in "quotes", and double those inside.'
            ) from None


def missing_column(source: object, wanted: str, columns: Iterable[str]) -> UserError:
    return UserError(
        f"{source} has no column {wanted!r}. Its columns are: {', '.join(columns):.1000}. "
        "Name the one with the prompts in data.prompt_column."
    )


def too_many_columns(place: str) -> UserError:
    return UserError(f"{place}: more than the limit of {MAX_COLUMNS:,} columns.")


def _find_header(lines: Iterable[str], wanted: Collection[str], path: Path) -> tuple[int, str]:
    """The header is the first line that names most wanted columns; the separator is the one that splits it best."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    readings = (
        (number, separator, [cell.strip() for cell in cells[: MAX_COLUMNS + 1] if cell.strip()])
        for number, line in enumerate(lines)
        for separator in separators
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if line.strip()
    )
    keys = set(map(column_key, wanted))
    best = max(
        readings, key=lambda one: (len(keys.intersection(map(column_key, one[2]))), -one[0], len(one[2])), default=None
    )
    if not best:
        raise UserError(f"{path} has no rows.")
    number, separator, names = best
    if len(wanted) == 1 and keys.isdisjoint(map(column_key, names)):
        raise missing_column(path, next(iter(wanted)), names)
    return number, separator


def _names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if any(names[MAX_COLUMNS:]):
        raise too_many_columns(place)
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise UserError(f"{place}: there are two columns named {name!r:.60}.")
    return names


def _row(header: list[str], cells: list[str], separator: str, place: str) -> Row:
    named = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise UserError(
            f"{place}: {len(cells)} cells under a header of {named}. "
            f'A cell that holds {separator!r} or a line break must be in "quotes".'
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(path, f"line {number}")
        yield line


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(file, path), 1):
        if text := line.strip():
            try:
                row = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise _unreadable(path, f"line {number}", error) from None
            yield f"line {number}", row


class _Window:
    """JSON that is not a row to a line. `json.load` would hold all of the file, and could not say where a row is."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decode = file, path, json.JSONDecoder().raw_decode
        self._text, self._at, self._line, self._rows, self._has_all = "", 0, 1, 0, False

    def rows(self) -> Iterator[tuple[str, Any]]:
        while self._peek():
            if not self._takes("["):
                yield self._row()
            elif not self._takes("]"):
                yield self._row()
                while self._takes(","):
                    yield self._row()
                if not self._takes("]"):
                    raise UserError(f"{self._path}, line {self._line}: not valid JSON (Expecting ',' or ']').")

    def _row(self) -> tuple[str, Any]:
        self._peek()
        self._rows += 1
        place = f"line {self._line}, row {self._rows}"
        try:
            row, end = self._decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") and not self._has_all  # by the window's end
            if is_cut or error.pos - self._at > MAX_ROW_CHARACTERS:
                raise _too_long(self._path, place) from None
            self._move_to(error.pos)
            raise _unreadable(self._path, f"line {self._line}, row {self._rows}", error) from None
        except (ValueError, RecursionError) as error:
            raise _unreadable(self._path, place, error) from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise _too_long(self._path, place)
        self._move_to(end)
        return place, row

    def _takes(self, mark: str) -> bool:
        if is_next := self._peek() == mark:
            self._at += 1
        return is_next

    def _peek(self) -> str:
        """Skips to the next character that is no space, and has more than the longest row in hand from there."""
        while True:
            self._move_to(found.start() if (found := _NO_SPACE.search(self._text, self._at)) else len(self._text))
            if self._has_all or len(self._text) - self._at > MAX_ROW_CHARACTERS + _SLACK:
                return self._text[self._at : self._at + 1]
            more = self._file.read(MAX_ROW_CHARACTERS // 4)
            self._text, self._at, self._has_all = self._text[self._at :] + more, 0, not more

    def _move_to(self, index: int) -> None:
        self._line += self._text.count("\n", self._at, index)
        self._at = index


def _is_too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inside = (value for one in level for value in (one.values() if isinstance(one, dict) else one))
        if not (level := [value for value in inside if value and isinstance(value, dict | list)]):
            return False
    return True


def _unreadable(path: Path, place: str, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return _too_deep(path, place)
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "a number is too long"
    return UserError(f"{path}, {place}: not valid JSON ({cause}).")


def _too_deep(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: nested too deeply. The limit is {MAX_DEPTH} levels.")


def _too_long(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")

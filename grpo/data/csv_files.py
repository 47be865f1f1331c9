"""Reads rows from CSV and TSV."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from grpo.data.rows import (
    CONVERSATIONS,
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    Row,
    bounded_lines,
    column_key,
    missing_column,
    too_many_columns,
)
from grpo.data.text_files import format_of, open_data
from grpo.runtime.errors import UserError

MAX_TITLE_LINES = 20
_ROWS_TO_TELL_SPACING = 20


class _Cell(NamedTuple):
    """`text` is without the `spaces` before it, and starts at `offset` in its record."""

    text: str
    spaces: int
    offset: int
    is_quoted: bool


def read_table(path: Path, header_names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Gives (place, row), every cell a string."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_data(path) as file:
        skipped, separator = _find_header(islice(bounded_lines(file, path), MAX_TITLE_LINES), header_names, path)
        file.seek(0)
        records = _records(islice(bounded_lines(file, path), skipped, None), skipped + 1, separator, path)
        header_line, header = next(records, (0, []))
        names = _names([cell.text for cell in header], f"{path}, line {header_line}")
        spelling = _spelling(names)
        # Joined files repeat the header.
        rows = ((line, cells) for line, cells in records if _spelling([cell.text for cell in cells]) != spelling)
        first = list(islice(rows, _ROWS_TO_TELL_SPACING))
        _check_spacing(header, first, separator, path)
        for line, cells in chain(first, rows):
            place = f"{path}, line {line}"
            _check_width(names, cells, separator, place)
            columns = zip(names, header, cells, strict=False)
            yield f"line {line}", {name: _value(cell, title, place) for name, title, cell in columns if name}


def _records(lines: Iterable[str], line: int, separator: str, path: Path) -> Iterator[tuple[int, list[_Cell]]]:
    """Gives each record that is not empty, with the number of its first line."""
    written: list[str] = []

    def noted() -> Iterator[str]:
        for text in lines:
            written.append(text)
            yield text

    try:
        for texts in csv.reader(noted(), delimiter=separator, skipinitialspace=True, strict=True):
            if any(text.strip() for text in texts[MAX_COLUMNS:]):
                raise too_many_columns(f"{path}, line {line}")
            if any(text.strip() for text in texts):
                yield line, _located(texts[:MAX_COLUMNS], "".join(written))
            line += len(written)
            written.clear()
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}: {error}. Put a cell that holds quotes in "quotes", and double those inside.'
        ) from None


def _located(texts: list[str], record: str) -> list[_Cell]:
    """Finds the spaces that `csv` skipped. It has to skip them to see the quote in `a, "b, c"`."""
    cells = []
    start = 0
    for text in texts:
        offset = start
        while record.startswith(" ", offset):
            offset += 1
        is_quoted = record.startswith('"', offset)
        cells.append(_Cell(text, offset - start, offset, is_quoted))
        quotes = 2 + text.count('"') if is_quoted else 0
        start = offset + len(text) + quotes + 1
    return cells


def _value(cell: _Cell, title: _Cell, place: str) -> str:
    """Spaces around a cell are part of it, unless its column's `title` shows that the file is typed with spaces."""
    if cell.is_quoted or not cell.text:
        return cell.text
    text = cell.text.rstrip(" ") if title.text.endswith(" ") else cell.text
    if not title.spaces:
        return " " * cell.spaces + text
    if cell.spaces > title.spaces and cell.offset != title.offset:
        raise UserError(
            f"{place}: the {cell.spaces} spaces before {text!r:.40} may be padding, as in the header, or indentation. "
            'Put the cell in "quotes", with the spaces that belong to it.'
        )
    return text


def _check_spacing(header: list[_Cell], rows: list[tuple[int, list[_Cell]]], separator: str, path: Path) -> None:
    """Refuses rows that all have a space after each separator, where the header has none."""
    cells = [(line, cell) for line, row in rows for cell in row[1:] if cell.text]
    bare = [(line, cell) for line, cell in cells if not cell.is_quoted]
    if bare and all(cell.spaces == 1 for _, cell in cells) and not any(title.spaces for title in header[1:]):
        line, cell = bare[0]
        raise UserError(
            f"{path}, line {line}: the rows have a space after each {separator!r} and the header has none, so "
            f"{' ' + cell.text!r:.40} may start with one or not. To drop the spaces, type them in the header too. "
            'To keep them, put the cells in "quotes".'
        )


def _find_header(lines: Iterable[str], wanted: Collection[str], path: Path) -> tuple[int, str]:
    """The header is the first line that names most wanted columns; the separator is the one that splits it best."""
    separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    readings = (
        (number, separator, [cell.strip() for cell in cells[: MAX_COLUMNS + 1] if cell.strip()])
        for number, line in enumerate(lines)
        for separator in separators
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if line.strip()
    )
    keys = set(map(column_key, wanted))

    def merit(reading: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        number, _, names = reading
        found = set(map(column_key, names))
        return len(keys & found), "prompt" in keys and CONVERSATIONS in found, -number, len(names)

    best = max(readings, key=merit, default=None)
    if not best:
        raise UserError(f"{path} has no rows.")
    number, separator, names = best
    if len(wanted) == 1 and not any(merit(best)[:2]):
        raise missing_column(path, next(iter(wanted)), names)
    return number, separator


def _spelling(cells: list[str]) -> list[str]:
    """A joined file's byte-order mark comes before its first quote."""
    return [column_key(cell.removeprefix("\ufeff").strip('"')) for cell in cells if cell.strip()]


def _names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise UserError(f"{place}: there are two columns named {name!r:.60}.")
    return names


def _check_width(names: list[str], cells: list[_Cell], separator: str, place: str) -> None:
    named = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < named or any(cell.text.strip() for cell in cells[named:]):
        raise UserError(
            f"{place}: {len(cells)} cells under a header of {named}. "
            f'A cell that holds {separator!r} or a line break must be in "quotes".'
        )

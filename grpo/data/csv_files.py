"""Reads rows from CSV and TSV, as people write them: under a title, with any separator, or padded with spaces."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from grpo.data.rows import (
    CONVERSATIONS,
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    PlacedRow,
    column_key,
    missing_column,
    too_many_columns,
)
from grpo.data.text_files import bounded_lines, format_of, open_data
from grpo.runtime.errors import UserError

MAX_TITLE_LINES = 20
_ROWS_TO_TELL_SPACING = 20


class _Cell(NamedTuple):
    """One cell, and how it was typed."""

    text: str  # without its leading spaces
    leading_spaces: int
    offset: int  # where the text, or its opening quote, starts in the record
    is_quoted: bool


class _Record(NamedTuple):
    """The cells of the header or of one row, which may span several lines."""

    line: int  # the first
    cells: list[_Cell]


class _HeaderCandidate(NamedTuple):
    """A line, as one separator would split it."""

    lines_above: int
    separator: str
    names: list[str]


def read_csv(path: Path, header_names: Collection[str]) -> Iterator[PlacedRow]:
    """The rows of a file, with every cell a string. Its header is the line that has most of `header_names`."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_data(path) as file:
        lines_above, separator, _ = _find_header(islice(bounded_lines(file, path), MAX_TITLE_LINES), header_names, path)
        file.seek(0)
        lines = islice(bounded_lines(file, path), lines_above, None)
        records = _records(lines, first_line=lines_above + 1, separator=separator, path=path)
        header = next(records, _Record(line=0, cells=[]))
        names = _column_names(header, path)

        # Joined files repeat the header.
        header_keys = _as_keys(names)
        rows = (record for record in records if _as_keys(cell.text for cell in record.cells) != header_keys)

        first_rows = list(islice(rows, _ROWS_TO_TELL_SPACING))
        _check_spacing(header, first_rows, separator, path)
        for line, cells in chain(first_rows, rows):
            place = f"{path}, line {line}"
            _check_width(names, cells, separator, place)
            columns = zip(names, header.cells, cells, strict=False)
            yield f"line {line}", {name: _value(cell, heading, place) for name, heading, cell in columns if name}


def _find_header(lines: Iterable[str], wanted: Collection[str], path: Path) -> _HeaderCandidate:
    """The first line that names most of the `wanted` columns, with the separator that splits it best."""
    wanted_keys = set(map(column_key, wanted))

    def wanted_count(candidate: _HeaderCandidate) -> int:
        return len(wanted_keys.intersection(map(column_key, candidate.names)))

    def has_conversations(candidate: _HeaderCandidate) -> bool:
        return "prompt" in wanted_keys and CONVERSATIONS in map(column_key, candidate.names)

    def merit(candidate: _HeaderCandidate) -> tuple[int, bool, int, int]:
        return wanted_count(candidate), has_conversations(candidate), -candidate.lines_above, len(candidate.names)

    best = max(_header_candidates(lines, path), key=merit, default=None)
    if best is None:
        raise UserError(f"{path} has no rows.")
    if len(wanted) == 1 and not wanted_count(best) and not has_conversations(best):
        raise missing_column(path, next(iter(wanted)), best.names)
    return best


def _header_candidates(lines: Iterable[str], path: Path) -> Iterator[_HeaderCandidate]:
    separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"  # the first wins a tie
    for lines_above, line in enumerate(lines):
        if not line.strip():
            continue
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip() for cell in cells[: MAX_COLUMNS + 1] if cell.strip()]
            yield _HeaderCandidate(lines_above, separator, names)


def _records(lines: Iterable[str], first_line: int, separator: str, path: Path) -> Iterator[_Record]:
    """Each record that is not empty."""
    line = first_line
    lines_of_record: list[str] = []

    def remembered_lines() -> Iterator[str]:
        for text in lines:
            lines_of_record.append(text)
            yield text

    try:
        for texts in csv.reader(remembered_lines(), delimiter=separator, skipinitialspace=True, strict=True):
            if any(text.strip() for text in texts[MAX_COLUMNS:]):
                raise too_many_columns(f"{path}, line {line}")
            if any(text.strip() for text in texts):
                yield _Record(line, _cells(texts[:MAX_COLUMNS], "".join(lines_of_record)))
            line += len(lines_of_record)
            lines_of_record.clear()
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}: {error}. Put a cell that holds quotes in "quotes", and double those inside.'
        ) from None


def _cells(texts: list[str], typed: str) -> list[_Cell]:
    """The cells that `csv` parsed from the record `typed`, each with the spaces that it skipped.

    It has to skip them to see the quote in `a, "b, c"`.
    """
    cells = []
    start = 0
    for text in texts:
        offset = start
        while typed.startswith(" ", offset):
            offset += 1
        is_quoted = typed.startswith('"', offset)
        cells.append(_Cell(text, offset - start, offset, is_quoted))
        quotes = 2 + text.count('"') if is_quoted else 0
        start = offset + len(text) + quotes + 1
    return cells


def _column_names(header: _Record, path: Path) -> list[str]:
    names = [cell.text.strip() for cell in header.cells]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise UserError(f"{path}, line {header.line}: there are two columns named {name!r:.60}.")
    return names


def _as_keys(texts: Iterable[str]) -> list[str]:
    """Cells in the form in which headers are compared. A joined file's byte-order mark comes before its first quote."""
    return [column_key(text.removeprefix("\ufeff").strip('"')) for text in texts if text.strip()]


def _value(cell: _Cell, heading: _Cell, place: str) -> str:
    """A cell's text. The spaces around it are part of it, unless its column's `heading` is padded with spaces too."""
    if cell.is_quoted or not cell.text:
        return cell.text
    text = cell.text.rstrip(" ") if heading.text.endswith(" ") else cell.text
    if not heading.leading_spaces:
        return " " * cell.leading_spaces + text
    if cell.leading_spaces > heading.leading_spaces and cell.offset != heading.offset:
        raise UserError(
            f"{place}: the {cell.leading_spaces} spaces before {text!r:.40} may be padding, as in the header, or "
            'indentation. Put the cell in "quotes", with the spaces that belong to it.'
        )
    return text


def _check_spacing(header: _Record, rows: list[_Record], separator: str, path: Path) -> None:
    """Refuses rows that all have a space after each separator, where the header has none."""
    cells = [(row.line, cell) for row in rows for cell in row.cells[1:] if cell.text]
    unquoted = [(line, cell) for line, cell in cells if not cell.is_quoted]
    rows_are_spaced = all(cell.leading_spaces == 1 for _, cell in cells)
    header_is_spaced = any(heading.leading_spaces for heading in header.cells[1:])
    if unquoted and rows_are_spaced and not header_is_spaced:
        line, cell = unquoted[0]
        raise UserError(
            f"{path}, line {line}: the rows have a space after each {separator!r} and the header has none, so "
            f"{' ' + cell.text!r:.40} may start with one or not. To drop the spaces, type them in the header too. "
            'To keep them, put the cells in "quotes".'
        )


def _check_width(names: list[str], cells: list[_Cell], separator: str, place: str) -> None:
    """Refuses a row that ends before the header's last name, or has text after it."""
    width = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < width or any(cell.text.strip() for cell in cells[width:]):
        raise UserError(
            f"{place}: {len(cells)} cells under a header of {width}. "
            f'A cell that holds {separator!r} or a line break must be in "quotes".'
        )

"""Reads rows from CSV and TSV."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from grpo.data.rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    Row,
    bounded_lines,
    column_key,
    missing_column,
    too_many_columns,
)
from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text

MAX_TITLE_LINES = 20


def read_table(path: Path, header_names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Gives (place, row), every cell a string."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        skipped, separator = _find_header(islice(bounded_lines(file, path), MAX_TITLE_LINES), header_names, path)
        file.seek(0)
        reader = csv.reader(
            islice(bounded_lines(file, path), skipped, None), delimiter=separator, skipinitialspace=True, strict=True
        )
        header: list[str] = []
        line = skipped + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    if not header:
                        header = _names(cells, f"{path}, line {line}")
                    elif _spelling(cells) != _spelling(header):  # joined files repeat it
                        yield f"line {line}", _row(header, cells, separator, f"{path}, line {line}")
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f'{path}, line {line}: {error}. Put a cell that holds quotes in "quotes", and double those inside.'
            ) from None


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


def _spelling(cells: list[str]) -> list[str]:
    """A joined file's byte-order mark comes before its first quote."""
    return [column_key(cell.removeprefix("\ufeff").strip('"')) for cell in cells if cell.strip()]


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

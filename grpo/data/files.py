"""Reads JSON and CSV rows exactly as written.

The loaders in `datasets` give each column one inferred type, which turns `007` into 7, `2024-01-01` into a
timestamp and 1 into 1.0. A reward would then compare against an answer that nobody wrote.
"""

import csv
import json
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text

MAX_ROW_CHARACTERS = 16_000_000
MAX_TITLE_LINES = 20

Row = dict[str, Any]


def column_key(name: str) -> str:
    """Column names match whatever their letter case and the spaces around them."""
    return name.strip().casefold()


def read_json(path: Path) -> Iterator[tuple[str, Row]]:
    """Gives (place, row) for a list of objects or for an object on each line, whichever the file holds."""
    with open_text(path) as file:
        first = next((line.strip() for line in iter(lambda: file.readline(1000), "") if line.strip()), "")
        file.seek(0)
        if first.startswith("[") or first == "{":
            whole = _parse(file.read(), path, 1)
            rows = ((f"row {n}", row) for n, row in enumerate(whole if isinstance(whole, list) else [whole], 1))
        else:
            lines = enumerate(_lines(file, path), 1)
            rows = ((f"line {n}", _parse(line.strip(), path, n)) for n, line in lines if line.strip())
        for place, row in rows:
            if not isinstance(row, dict):
                raise UserError(f"{path}, {place}: expected an object with named columns, found {row!r:.60}.")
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
                        header = _names(cells, path)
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


def _find_header(lines: Iterable[str], wanted: Collection[str], path: Path) -> tuple[int, str]:
    """The header is the first line that names most wanted columns; the separator is the one that splits it best."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    readings = [
        (number, separator, [cell.strip() for cell in cells if cell.strip()])
        for number, line in enumerate(lines)
        for separator in separators
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if line.strip()
    ]
    if not readings:
        raise UserError(f"{path} has no rows.")
    keys = set(map(column_key, wanted))
    number, separator, names = max(
        readings, key=lambda one: (len(keys.intersection(map(column_key, one[2]))), -one[0], len(one[2]))
    )
    if len(wanted) == 1 and keys.isdisjoint(map(column_key, names)):
        raise missing_column(path, next(iter(wanted)), names)
    return number, separator


def _names(cells: list[str], path: Path) -> list[str]:
    names = [cell.strip() for cell in cells]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise UserError(f"{path} has two columns named {name!r}.")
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
            raise UserError(f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
        yield line


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line}: nested too deeply, or a number with too many digits.") from None

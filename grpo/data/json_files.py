"""Reads rows from JSON and JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from grpo.data.rows import MAX_ROW_CHARACTERS, PlacedRow, Row, too_long
from grpo.data.text_files import bounded_lines, open_data
from grpo.runtime.errors import UserError

MAX_DEPTH = 100

_NOT_SPACE = re.compile(r"\S")
_SLACK = 16  # an error in a word that is cut off, such as `fals`, is placed at its start


class _RepeatedKey(ValueError):
    """An object has a key twice, of which `json` would silently keep the last."""


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise _RepeatedKey(key)
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_without_repeats)


def read_json(path: Path) -> Iterator[PlacedRow]:
    """The rows of a file that holds a list of objects, or one object after another."""
    with open_data(path) as file:
        values = _json_lines(file, path) if _is_json_lines(file) else _IncrementalReader(file, path).values()
        for place, row in values:
            if not isinstance(row, dict):
                raise UserError(f"{path}, {place}: expected an object with named columns, found {row!r:.60}.")
            if _is_too_deep(row):
                raise _too_deep(path, place)
            yield place, row


def _is_json_lines(file: TextIO) -> bool:
    """Whether the file has a row to a line, judged by its first line, since names often mislead. Rewinds the file."""
    lines = iter(lambda: file.readline(1000), "")
    first = next((line.strip() for line in lines if line.strip()), "")
    file.seek(0)
    return not first.startswith("[") and not first.endswith(("{", "[", ","))


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(bounded_lines(file, path), 1):
        text = line.removeprefix("\ufeff").strip()  # joined files each bring a byte-order mark
        if not text:
            continue
        try:
            value = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise _unreadable(path, f"line {number}", error) from None
        yield f"line {number}", value


class _IncrementalReader:
    """Reads JSON that is not a row to a line, through a window of text that holds at least one row.

    `json.load` would hold all of the file, and could not say where a row is.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._window = ""
        self._position = 0  # in the window
        self._has_read_all = False
        self._line = 1
        self._row_number = 0

    def values(self) -> Iterator[tuple[str, Any]]:
        """Each value at the top level, with its place. A list stands for its items."""
        while self._peek():
            if self._accept("["):
                yield from self._items_of_list()
            else:
                yield self._next_value()

    def _items_of_list(self) -> Iterator[tuple[str, Any]]:
        if self._accept("]"):
            return
        yield self._next_value()
        while self._accept(","):
            yield self._next_value()
        if not self._accept("]"):
            raise UserError(f"{self._path}, line {self._line}: not valid JSON (Expecting ',' or ']').")

    def _next_value(self) -> tuple[str, Any]:
        self._peek()
        self._row_number += 1
        place = self._place()
        try:
            value, end = _DECODER.raw_decode(self._window, self._position)
        except json.JSONDecodeError as error:
            is_cut_by_window = error.msg.startswith("Unterminated") and not self._has_read_all
            if is_cut_by_window or error.pos - self._position > MAX_ROW_CHARACTERS:
                raise too_long(self._path, place) from None
            self._move_to(error.pos)
            raise _unreadable(self._path, self._place(), error) from None
        except (ValueError, RecursionError) as error:
            raise _unreadable(self._path, place, error) from None
        if end - self._position > MAX_ROW_CHARACTERS:
            raise too_long(self._path, place)
        self._move_to(end)
        return place, value

    def _place(self) -> str:
        return f"line {self._line}, row {self._row_number}"

    def _accept(self, mark: str) -> bool:
        """Steps over `mark` if it comes next, and says whether it did."""
        if self._peek() != mark:
            return False
        self._position += 1
        return True

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end. Fills the window past the longest row from there."""
        while True:
            found = _NOT_SPACE.search(self._window, self._position)
            self._move_to(found.start() if found else len(self._window))
            characters_ahead = len(self._window) - self._position
            if self._has_read_all or characters_ahead > MAX_ROW_CHARACTERS + _SLACK:
                return self._window[self._position : self._position + 1]
            more = self._file.read(MAX_ROW_CHARACTERS // 4)
            self._window = self._window[self._position :] + more
            self._position = 0
            self._has_read_all = not more

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position


def _is_too_deep(row: Row) -> bool:
    """Whether the row has more than `MAX_DEPTH` levels of lists and objects. It looks at one level at a time."""
    containers: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if child and isinstance(child, dict | list)]
        if not containers:
            return False
    return True


def _unreadable(path: Path, place: str, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return _too_deep(path, place)
    if isinstance(error, _RepeatedKey):
        return UserError(f"{path}, {place}: the key {error.args[0]!r:.60} is there twice.")
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "a number is too long"
    return UserError(f"{path}, {place}: not valid JSON ({cause}).")


def _too_deep(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: nested too deeply. The limit is {MAX_DEPTH} levels.")

"""Reads rows from JSON and JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from grpo.data.rows import MAX_ROW_CHARACTERS, Row, bounded_lines, too_long
from grpo.data.text_files import open_data
from grpo.runtime.errors import UserError

MAX_DEPTH = 100

_NO_SPACE = re.compile(r"\S")
_SLACK = 16  # an error in a word that is cut off, such as `fals`, is placed at its start


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> Row:
    if len(made := dict(pairs)) < len(pairs):  # `json` would keep the last
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return made


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def read_json(path: Path) -> Iterator[tuple[str, Row]]:
    """Gives (place, row) for a list of objects or for one object after another, whichever the file holds."""
    with open_data(path) as file:
        first = next((line.strip() for line in iter(lambda: file.readline(1000), "") if line.strip()), "")
        file.seek(0)
        is_spread = first.startswith("[") or first.endswith(("{", "[", ","))
        for place, row in _Window(file, path).rows() if is_spread else _json_lines(file, path):
            if not isinstance(row, dict):
                raise UserError(f"{path}, {place}: expected an object with named columns, found {row!r:.60}.")
            if _is_too_deep(row):
                raise _too_deep(path, place)
            yield place, row


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(bounded_lines(file, path), 1):
        if text := line.removeprefix("\ufeff").strip():  # joined files each bring a byte-order mark
            try:
                row = _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise _unreadable(path, f"line {number}", error) from None
            yield f"line {number}", row


class _Window:
    """JSON that is not a row to a line. `json.load` would hold all of the file, and could not say where a row is."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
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
            row, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") and not self._has_all  # by the window's end
            if is_cut or error.pos - self._at > MAX_ROW_CHARACTERS:
                raise too_long(self._path, place) from None
            self._move_to(error.pos)
            raise _unreadable(self._path, f"line {self._line}, row {self._rows}", error) from None
        except (ValueError, RecursionError) as error:
            raise _unreadable(self._path, place, error) from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise too_long(self._path, place)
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
    if isinstance(error, _RepeatedKey):
        return UserError(f"{path}, {place}: the key {error.args[0]!r:.60} is there twice.")
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "a number is too long"
    return UserError(f"{path}, {place}: not valid JSON ({cause}).")


def _too_deep(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: nested too deeply. The limit is {MAX_DEPTH} levels.")

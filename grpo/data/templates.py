"""`data.prompt_template`: text into which a row's columns are filled.

It does not use `str.format`, under which the braces of LaTeX and JSON would need escaping.
"""

import json
import re
from collections.abc import Collection

from grpo.data.rows import Row, column_key
from grpo.runtime.errors import UserError

# A name or nothing, between one or more braces, perhaps after a LaTeX command.
_BRACED = re.compile(r"(?P<command>\\[a-zA-Z]{2,})?(?P<left>\{+)(?P<name>[^\W\d][\w .-]*|)(?P<right>\}+)")


class PromptTemplate:
    r"""A template in which `{name}` is a column, and `{{name}}` gives the text `{name}`.

    All other braces stay as they are. So does `\boxed{answer}`, which would otherwise give the answer away.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self.names = list(dict.fromkeys(found["name"] for found in _BRACED.finditer(text) if _is_column(found)))
        if not self.names:
            raise UserError(f"data.prompt_template names no column, as in {{question}}: {text!r:.80}")

    def check(self, columns: Collection[str], source: str) -> None:
        """Refuses a data set that lacks a column which the template names."""
        for name in self.names:
            if _find_column(name, columns) is None:
                raise UserError(
                    f"data.prompt_template: {source} has no column {name!r}. Its columns are: "
                    f"{', '.join(columns):.1000}. For the text {{{name}}} itself, write {{{{{name}}}}}."
                )

    def fill(self, row: Row, place: str) -> str:
        return _BRACED.sub(lambda found: _replacement(found, row, place), self._text)


def _replacement(found: re.Match[str], row: Row, place: str) -> str:
    """What a braced name becomes. Doubled braces become single, and those that have no partner stay."""
    pairs = _pairs_of_braces(found)
    if _is_column(found):
        inside = _cell_as_text(found["name"], row, place)
    elif pairs % 2 == 0:
        inside = found["name"]
    else:
        return found[0]
    dropped = pairs - pairs // 2  # on each side
    return f"{found['command'] or ''}{found['left'][dropped:]}{inside}{found['right'][dropped:]}"


def _cell_as_text(name: str, row: Row, place: str) -> str:
    value = row.get(_find_column(name, row) or name)
    if value is None:
        raise UserError(f"{place}: data.prompt_template needs {name!r}, which has no value.")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return format(value)


def _pairs_of_braces(found: re.Match[str]) -> int:
    return min(len(found["left"]), len(found["right"]))


def _is_column(found: re.Match[str]) -> bool:
    is_latex = bool(found["command"]) and found["left"] == "{"
    return bool(found["name"]) and _pairs_of_braces(found) % 2 == 1 and not is_latex


def _find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of that very name, or else one that differs only in letter case or spaces."""
    if name in columns:
        return name
    return next((column for column in columns if column_key(str(column)) == column_key(name)), None)

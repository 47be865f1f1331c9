"""Fills a row's columns into `data.prompt_template`. Not with `str.format`, for which LaTeX and JSON need escaping."""

import json
import re
from collections.abc import Collection

from grpo.data.rows import Row, column_key
from grpo.runtime.errors import UserError

_BRACED = re.compile(r"(?P<command>\\[a-zA-Z]{2,})?(?P<left>\{+)(?P<name>[^\W\d][\w .-]*|)(?P<right>\}+)")


class PromptTemplate:
    r"""`{name}` is a column, and `{{name}}` gives `{name}`. All other braces stay as they are.

    So does `\boxed{answer}`, which would otherwise give the answer away.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self.names = list(dict.fromkeys(found["name"] for found in _BRACED.finditer(text) if _is_column(found)))
        if not self.names:
            raise UserError(f"data.prompt_template names no column, as in {{question}}: {text!r:.80}")

    def check(self, columns: Collection[str], table: str) -> None:
        for name in self.names:
            if _column(name, columns) is None:
                raise UserError(
                    f"data.prompt_template: {table} has no column {name!r}. Its columns are: "
                    f"{', '.join(columns):.1000}. For the text {{{name}}} itself, write {{{{{name}}}}}."
                )

    def fill(self, row: Row, place: str) -> str:
        def filled(found: re.Match[str]) -> str:
            pairs, inside = _pairs(found), found["name"]
            if _is_column(found):
                if (value := row.get(_column(inside, row) or inside)) is None:
                    raise UserError(f"{place}: data.prompt_template needs {inside!r}, which has no value.")
                inside = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value
            elif pairs % 2:
                return found[0]
            left, right = (found[side][pairs - pairs // 2 :] for side in ("left", "right"))
            return f"{found['command'] or ''}{left}{inside}{right}"

        return _BRACED.sub(filled, self._text)


def _pairs(found: re.Match[str]) -> int:
    return min(len(found["left"]), len(found["right"]))


def _is_column(found: re.Match[str]) -> bool:
    is_latex = bool(found["command"]) and found["left"] == "{"
    return bool(found["name"]) and _pairs(found) % 2 == 1 and not is_latex


def _column(name: str, columns: Collection[str]) -> str | None:
    alike = (column for column in columns if column_key(str(column)) == column_key(name))
    return name if name in columns else next(alike, None)

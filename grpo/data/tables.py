"""Rows held in memory, with their prompts checked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grpo.data.cells import BadRow, are_messages, check_text, unpacked
from grpo.data.config import DataConfig
from grpo.data.rows import MAX_COLUMNS, Row, column_key, missing_column, too_many_columns
from grpo.data.sources import Placed, tidied
from grpo.data.streams import Stream
from grpo.data.templates import PromptTemplate
from grpo.runtime.errors import UserError


class Part(NamedTuple):
    """One data set of a mixture."""

    name: str
    weight: float
    numbers: range


@dataclass(frozen=True)
class Table:
    """`rows` maps a row's number in its source, which is its prompt id, to the row. Each has every column."""

    name: str
    columns: list[str]
    rows: dict[int, Row]
    places: Sequence[str] | Mapping[int, str]  # by number: where each is in its file, such as "line 7"
    prompt_column: str = "prompt"
    parts: tuple[Part, ...] = ()  # of a mixture, whose rows are numbered one set after another
    stream: Stream | None = None  # of which `rows` are only the first

    def subset(self, numbers: Iterable[int]) -> "Table":
        return replace(self, rows={number: self.rows[number] for number in sorted(numbers)})

    def place(self, number: int) -> str:
        part = next((part for part in self.parts if number in part.numbers), None)
        return f"{(part or self).name}, {self.places[number]}"


def sample(rows: int, size: int) -> set[int]:
    """Not drawn from the run's seed, so that runs with different seeds are measured on the same problems."""
    return set(np.random.default_rng(0).permutation(rows)[:size].tolist())


def checked_table(name: str, placed: Placed, config: DataConfig, wanted: Collection[str]) -> Table:
    """What a template makes is the column `prompt`, so that rewards get the other columns as they were written."""
    prompt_column = "prompt" if config.prompt_template else config.prompt_column
    rows, places, columns = list[Row](), list[str](), dict[str, None]()
    for place, row in tidied(name, placed, (*wanted, prompt_column)):
        rows.append(row)
        places.append(place)
        if not row.keys() <= columns.keys():
            columns |= dict.fromkeys(row)
            if len(columns) > MAX_COLUMNS:  # every row is given every column
                raise too_many_columns(f"{name}, {place}")
    if not rows:
        raise UserError(f"{name} has no rows.")
    if template := config.prompt_template and PromptTemplate(config.prompt_template):
        template.check(columns, name)
        columns["prompt"] = None
    if prompt_column not in columns:
        raise missing_column(name, prompt_column, columns)
    is_text = name.lower().endswith((".csv", ".tsv"))
    for number, (place, given) in enumerate(zip(places, rows, strict=True)):
        row = rows[number] = columns | given
        try:
            if template:
                row["prompt"] = template.fill(given, f"{name}, {place}")
            elif is_text:
                row[prompt_column] = unpacked(row[prompt_column])
            if problem := _prompt_problem(row[prompt_column]):
                raise BadRow(f"{prompt_column!r} {problem}")
            check_text(row[prompt_column])
        except BadRow as error:
            raise UserError(f"{name}, {place}: {error}.") from None
    return Table(name, list(columns), dict(enumerate(rows)), places, prompt_column)


def is_prefilled(prompt: Any) -> bool:
    return isinstance(prompt, list) and column_key(str(prompt[-1]["role"])) == "assistant"


def _prompt_problem(prompt: Any) -> str | None:
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        return "is empty"
    if isinstance(prompt, str):
        return None
    if not are_messages(prompt):
        return f"must be a string or a list of messages with `role` and `content`, not {prompt!r:.80}"
    if len(prompt) == 1 and is_prefilled(prompt):
        return "ends with the assistant's turn, and has nothing before it to answer"
    return None

"""Rows held in memory, with their prompts checked."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grpo.data.config import DataConfig
from grpo.data.files import Row, column_key, missing_column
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
    prompt_column: str = "prompt"
    parts: tuple[Part, ...] = ()  # of a mixture, whose rows are numbered one set after another
    stream: Stream | None = None  # of which `rows` are only the first

    def subset(self, numbers: Iterable[int]) -> "Table":
        return replace(self, rows={number: self.rows[number] for number in sorted(numbers)})

    def place(self, number: int) -> str:
        part = next((part for part in self.parts if number in part.numbers), None)
        return f"{part.name}, row {number - part.numbers.start + 1}" if part else f"{self.name}, row {number + 1}"


def sample(rows: int, size: int) -> set[int]:
    """Not drawn from the run's seed, so that runs with different seeds are measured on the same problems."""
    return set(np.random.default_rng(0).permutation(rows)[:size].tolist())


def checked_table(name: str, placed: Placed, config: DataConfig, wanted: Collection[str]) -> Table:
    """What a template makes is the column `prompt`, so that rewards get the other columns as they were written."""
    prompt_column = "prompt" if config.prompt_template else config.prompt_column
    rows = list(tidied(name, placed, (*wanted, prompt_column)))
    if not rows:
        raise UserError(f"{name} has no rows.")
    columns = list(dict.fromkeys(column for _, row in rows for column in row))
    if config.prompt_template:
        template = PromptTemplate(config.prompt_template)
        template.check(columns, name)
        rows = [(place, row | {"prompt": template.fill(row, f"{name}, {place}")}) for place, row in rows]
        columns = list(dict.fromkeys([*columns, "prompt"]))
    if prompt_column not in columns:
        raise missing_column(name, prompt_column, columns)
    for place, row in rows:
        if problem := _prompt_problem(row.get(prompt_column)):
            raise UserError(f"{name}, {place}: {prompt_column!r} {problem}.")
    blank = dict.fromkeys(columns)
    return Table(name, columns, {number: blank | row for number, (_, row) in enumerate(rows)}, prompt_column)


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in value
    )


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

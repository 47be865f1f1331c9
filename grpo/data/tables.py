"""Rows held in memory, with their prompts checked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grpo.data.cells import BadRow, are_messages, check_no_media, check_text
from grpo.data.config import DataConfig
from grpo.data.messages import is_sharegpt, standardized, unpacked
from grpo.data.rows import CONVERSATIONS, MAX_COLUMNS, Row, column_key, missing_column, too_many_columns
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
    """What is made from a template or from `conversations` is the column `prompt`. The others stay as written."""
    template = PromptTemplate(config.prompt_template) if config.prompt_template else None
    is_made = bool(template) or column_key(config.prompt_column) == CONVERSATIONS
    prompt_column = "prompt" if is_made else config.prompt_column
    named = [CONVERSATIONS, *wanted, *(template.names if template else [config.prompt_column])]
    rows: list[Row] = []
    places: list[str] = []
    columns: dict[str, None] = {}
    for place, row in tidied(name, placed, [CONVERSATIONS, *wanted, prompt_column]):
        try:
            check_no_media(row, named)  # before the other rows' images are decoded
        except BadRow as error:
            raise UserError(f"{name}, {place}: {error}.") from None
        rows.append(row)
        places.append(place)
        if not row.keys() <= columns.keys():
            columns |= dict.fromkeys(row)
            if len(columns) > MAX_COLUMNS:  # every row is given every column
                raise too_many_columns(f"{name}, {place}")
    if not rows:
        raise UserError(f"{name} has no rows.")
    if template:
        template.check(columns, name)
    elif not any(column in columns for column in _sources_of_prompt(config)):
        raise missing_column(name, config.prompt_column, columns)
    columns[prompt_column] = None
    for number, (place, given) in enumerate(zip(places, rows, strict=True)):
        try:
            prompt = template.fill(given, f"{name}, {place}") if template else _prompt_of(given, config)
            if problem := _prompt_problem(prompt):
                raise BadRow(f"{'prompt' if template else _source_of_prompt(given, config)!r} {problem}")
            check_text(prompt)
        except BadRow as error:
            raise UserError(f"{name}, {place}: {error}.") from None
        rows[number] = columns | given | {prompt_column: prompt}
    return Table(name, list(columns), dict(enumerate(rows)), places, prompt_column)


def _sources_of_prompt(config: DataConfig) -> list[str]:
    """The columns that may hold a row's prompt, the best first."""
    if column_key(config.prompt_column) == CONVERSATIONS:
        return [config.prompt_column, CONVERSATIONS]
    return ["prompt", CONVERSATIONS] if config.prompt_column == "prompt" else [config.prompt_column]


def _source_of_prompt(row: Row, config: DataConfig) -> str:
    return next((column for column in _sources_of_prompt(config) if row.get(column) is not None), config.prompt_column)


def _prompt_of(row: Row, config: DataConfig) -> Any:
    column = _source_of_prompt(row, config)
    cell = unpacked(row.get(column))
    prompt = standardized(cell)
    is_whole_conversation = is_sharegpt(cell) or column_key(column) != column_key(config.prompt_column)
    if not is_whole_conversation or not are_messages(prompt):
        return prompt
    while prompt and is_prefilled(prompt):  # the answer, which the model must not see
        prompt = prompt[:-1]
    if not any(column_key(str(turn["role"])) == "user" for turn in prompt):
        raise BadRow(f"{column!r} has no turn from the user")
    system = row.get("system")
    if isinstance(system, str) and system.strip() and column_key(str(prompt[0]["role"])) != "system":
        return [{"role": "system", "content": system}, *prompt]
    return prompt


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

"""`Table`: a data set's rows in memory, each with a prompt that has been checked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grpo.data.config import DataConfig
from grpo.data.messages import are_messages, check_text, is_prefilled, is_sharegpt, role_of, standardized, unpacked
from grpo.data.rows import (
    CONVERSATIONS,
    MAX_COLUMNS,
    BadRow,
    PlacedRow,
    Row,
    check_no_media,
    column_key,
    missing_column,
    too_many_columns,
)
from grpo.data.sources import RowStream, tidied
from grpo.data.templates import PromptTemplate
from grpo.records import Message
from grpo.runtime.errors import UserError


class MixturePart(NamedTuple):
    """One data set of a mixture."""

    name: str
    weight: float
    numbers: range  # of its rows, in the mixture's table


@dataclass(frozen=True)
class Table:
    """Rows held in memory. Each has every column, and is known by its number in its source, which is its prompt id."""

    name: str
    columns: list[str]
    rows: dict[int, Row]  # by number
    places: Sequence[str] | Mapping[int, str]  # by number: where each row is in its file, such as "line 7"
    prompt_column: str = "prompt"
    parts: tuple[MixturePart, ...] = ()  # of a mixture, whose rows are numbered one set after another
    stream: RowStream | None = None  # of streamed data, of which `rows` are only the first

    def subset(self, numbers: Iterable[int]) -> "Table":
        """The table with only these rows, which keep their numbers."""
        return replace(self, rows={number: self.rows[number] for number in sorted(numbers)})

    def place(self, number: int) -> str:
        """How an error names a row: by its data set and its place there."""
        name = next((part.name for part in self.parts if number in part.numbers), self.name)
        return f"{name}, {self.places[number]}"


def sample(rows: int, size: int) -> set[int]:
    """A fixed choice of `size` row numbers below `rows`.

    It is not drawn from the run's seed, so that runs with different seeds are measured on the same problems.
    """
    return set(np.random.default_rng(0).permutation(rows)[:size].tolist())


def checked_table(name: str, placed: Iterable[PlacedRow], config: DataConfig, wanted: Collection[str]) -> Table:
    """Reads rows into a table, and refuses any without a usable prompt. `wanted` columns are asked for by name.

    A prompt that is made from a template or from `conversations` goes in the column `prompt`. The other columns stay
    as written.
    """
    template = PromptTemplate(config.prompt_template) if config.prompt_template else None
    is_prompt_made = template is not None or column_key(config.prompt_column) == CONVERSATIONS
    prompt_column = "prompt" if is_prompt_made else config.prompt_column
    inputs_of_prompt = template.names if template else [config.prompt_column]

    tidy_rows = tidied(name, placed, [CONVERSATIONS, *wanted, prompt_column])
    places, rows, columns = _collect(name, tidy_rows, used_columns=[CONVERSATIONS, *wanted, *inputs_of_prompt])
    if template:
        template.check(columns, name)
    elif not any(column in columns for column in _prompt_columns(config)):
        raise missing_column(name, config.prompt_column, columns)

    blank_row = dict.fromkeys([*columns, prompt_column])
    for number, row in enumerate(rows):
        place = f"{name}, {places[number]}"
        try:
            if template:
                column = "prompt"
                prompt = template.fill(row, place)
            else:
                column = _prompt_column_of(row, config)
                prompt = _prompt_in(row, column, config)
            _check_prompt(prompt, column)
        except BadRow as error:
            raise UserError(f"{place}: {error}.") from None
        rows[number] = blank_row | row | {prompt_column: prompt}
    return Table(name, list(blank_row), dict(enumerate(rows)), places, prompt_column)


def _collect(
    name: str, placed: Iterable[PlacedRow], used_columns: Collection[str]
) -> tuple[list[str], list[Row], list[str]]:
    """The places, the rows, and the columns that any row has."""
    places = []
    rows = []
    columns: dict[str, None] = {}  # a set that keeps its order
    for place, row in placed:
        try:
            check_no_media(row, used_columns)  # before the other rows' images are decoded
        except BadRow as error:
            raise UserError(f"{name}, {place}: {error}.") from None
        places.append(place)
        rows.append(row)
        columns |= dict.fromkeys(row)
        if len(columns) > MAX_COLUMNS:  # every row will be given every column
            raise too_many_columns(f"{name}, {place}")
    if not rows:
        raise UserError(f"{name} has no rows.")
    return places, rows, list(columns)


def _prompt_columns(config: DataConfig) -> list[str]:
    """The columns that may hold a row's prompt, the best first."""
    if config.prompt_column == "prompt" or column_key(config.prompt_column) == CONVERSATIONS:
        return [config.prompt_column, CONVERSATIONS]
    return [config.prompt_column]


def _prompt_column_of(row: Row, config: DataConfig) -> str:
    return next((column for column in _prompt_columns(config) if row.get(column) is not None), config.prompt_column)


def _prompt_in(row: Row, column: str, config: DataConfig) -> Any:
    cell = unpacked(row.get(column))
    prompt = standardized(cell)
    is_whole_conversation = is_sharegpt(cell) or column_key(column) != column_key(config.prompt_column)
    if is_whole_conversation and are_messages(prompt):
        return _prompt_of_conversation(prompt, row, column)
    return prompt


def _prompt_of_conversation(turns: list[Message], row: Row, column: str) -> list[Message]:
    """A whole conversation without its last answer, which the model must not see, and after the row's `system`."""
    while turns and is_prefilled(turns):
        turns = turns[:-1]
    if not any(role_of(turn) == "user" for turn in turns):
        raise BadRow(f"{column!r} has no turn from the user")
    system = row.get("system")
    if isinstance(system, str) and system.strip() and role_of(turns[0]) != "system":
        return [{"role": "system", "content": system}, *turns]
    return turns


def _check_prompt(prompt: Any, column: str) -> None:
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        raise BadRow(f"{column!r} is empty")
    if not isinstance(prompt, str) and not are_messages(prompt):
        raise BadRow(f"{column!r} must be a string or a list of messages with `role` and `content`, not {prompt!r:.80}")
    if len(prompt) == 1 and is_prefilled(prompt):
        raise BadRow(f"{column!r} ends with the assistant's turn, and has nothing before it to answer")
    check_text(prompt)

"""`Table`: a data set's rows in memory, each with a prompt that has been checked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from grpo.data.config import DataConfig
from grpo.data.messages import (
    are_messages,
    check_text,
    image_parts,
    is_prefilled,
    is_sharegpt,
    role_of,
    standardized,
    unpacked,
)
from grpo.data.pictures import Picture, PictureFinder, check_pictures, columns_of_images, in_order
from grpo.data.rows import (
    CONVERSATIONS,
    IMAGE_COLUMNS,
    MAX_COLUMNS,
    BadRow,
    FilePlace,
    PlacedRow,
    Row,
    check_no_media,
    column_key,
    empty_prompt,
    folder_of,
    is_blank,
    missing_column,
    too_many_columns,
)
from grpo.data.sources import RowStream, tidied
from grpo.data.templates import PromptTemplate
from grpo.records import Message, Prompt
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
    pictures: Mapping[int, tuple[Picture, ...]] = field(default_factory=dict)  # by number, of the rows that have any
    image_columns: frozenset[str] = frozenset()  # those of `data.image_columns` that hold images, and not other data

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


class _CheckedRow(NamedTuple):
    """A row with its prompt, and the pictures that were taken out of its messages and its columns."""

    row: Row
    of_messages: list[Picture | None]
    of_columns: list[Picture]


class _RowChecker:
    """Finds the prompt and the pictures in each row of one data set."""

    def __init__(self, name: str, config: DataConfig, wanted: Collection[str]) -> None:
        self._name = name
        self._config = config
        self._wanted = wanted
        self._template = PromptTemplate(config.prompt_template) if config.prompt_template else None
        is_prompt_made = self._template is not None or column_key(config.prompt_column) == CONVERSATIONS
        self.prompt_column = "prompt" if is_prompt_made else config.prompt_column
        inputs_of_prompt = self._template.names if self._template else [config.prompt_column]
        self._used_columns = [CONVERSATIONS, *IMAGE_COLUMNS, *config.image_columns, *wanted, *inputs_of_prompt]
        self._finder = PictureFinder(config, wanted, text=inputs_of_prompt)

    def check_columns(self, columns: Collection[str], is_from_file: bool) -> None:
        """Refuses a data set in which no row has what a prompt is made from, unless it plainly needs none."""
        if self._template:
            self._template.check(columns, self._name)
            return
        if any(column in columns for column in _prompt_columns(self._config)):
            return
        if not self._config.prompt_optional or self._config.prompt_column != "prompt":
            raise missing_column(self._name, self._config.prompt_column, columns)
        # A title that was taken for the header, or an object around the rows, would pass for rows with no prompt.
        if is_from_file and not any(column in columns for column in self._wanted):
            raise UserError(
                f"{missing_column(self._name, 'prompt', columns)} If the rows need no prompt, "
                "give `reset`, the agent or a reward a parameter with the name of one of their columns."
            )

    def checked(self, place: str, row: Row) -> _CheckedRow:
        try:
            check_no_media(row, self._used_columns)
            folder = folder_of(place)
            of_columns = self._finder.in_columns(row, folder)
            column, prompt = self._prompt_of(row, place)
            of_messages = self._finder.in_messages(prompt, folder)
        except BadRow as error:
            raise UserError(f"{self._name}, {place}: {error}.") from None
        if any(of_messages) and column != self.prompt_column:  # the whole conversation stays, without its images
            row[column] = standardized(unpacked(row[column]))
            for part in image_parts(row[column]):
                part.pop("image", None)
        row[self.prompt_column] = prompt
        return _CheckedRow(row, of_messages, of_columns)

    def _prompt_of(self, row: Row, place: str) -> tuple[str, Prompt]:
        """The column that gives a row's prompt, and the prompt."""
        if self._template:
            column = "prompt"
            prompt = self._template.fill(row, f"{self._name}, {place}")
        else:
            column = _prompt_column_of(row, self._config)
            prompt = _prompt_in(row, column, self._config)
            if self._config.prompt_optional and is_blank(prompt):
                return column, empty_prompt()
        _check_prompt(prompt, column)
        return column, prompt


def checked_table(
    name: str,
    placed: Iterable[PlacedRow],
    config: DataConfig,
    wanted: Collection[str],
    image_columns: Collection[str] = (),
) -> Table:
    """Reads rows into a table, and refuses any without a usable prompt. `wanted` columns are asked for by name.

    A prompt that is made from a template or from `conversations` goes in the column `prompt`. The other columns stay
    as written, but for images, whose bytes are not held. `image_columns` held images in a stream's earlier rows.
    """
    checker = _RowChecker(name, config, wanted)
    tidy_rows = tidied(name, placed, [CONVERSATIONS, *wanted, checker.prompt_column])
    places, checked, columns = _collect(name, tidy_rows, checker)
    found = [picture for one in checked for picture in (*one.of_messages, *one.of_columns) if picture]
    check_pictures(found, config.max_image_pixels)
    image_columns = frozenset({*image_columns, *columns_of_images(found)})
    pictures = _pictures_by_row(name, places, checked, image_columns)
    blank_row = dict.fromkeys([*columns, checker.prompt_column])
    if any(any(one.of_messages) for one in checked):
        blank_row["images"] = None  # where rewards get them
    rows = {number: one.row for number, one in enumerate(checked)}
    del checked  # so that each row is freed as it is replaced
    for number, row in rows.items():
        rows[number] = blank_row | row
    return Table(
        name, list(blank_row), rows, places, checker.prompt_column, pictures=pictures, image_columns=image_columns
    )


def _collect(
    name: str, placed: Iterable[PlacedRow], checker: _RowChecker
) -> tuple[list[str], list[_CheckedRow], list[str]]:
    """The places, the rows, and the columns that any row has."""
    places = []
    rows = []
    columns: dict[str, None] = {}  # a set that keeps its order
    mistake = None  # the first in a row. It waits for the check of the columns, since a missing one would explain it.
    is_from_file = False
    for place, row in placed:
        places.append(str(place))
        is_from_file = isinstance(place, FilePlace)
        columns |= dict.fromkeys(row)
        if len(columns) > MAX_COLUMNS:  # every row will be given every column
            raise too_many_columns(f"{name}, {place}")
        if mistake:
            continue
        try:
            rows.append(checker.checked(place, row))
        except UserError as error:
            mistake = error
    if not places:
        raise UserError(f"{name} has no rows.")
    checker.check_columns(columns, is_from_file)
    if mistake:
        raise mistake
    return places, rows, list(columns)


def _pictures_by_row(
    name: str, places: Sequence[str], rows: Sequence[_CheckedRow], image_columns: Collection[str]
) -> dict[int, tuple[Picture, ...]]:
    """The pictures of the rows that have any, by the row's number."""
    pictures = {}
    for number, row in enumerate(rows):
        try:
            own = in_order(row.of_messages, [one for one in row.of_columns if one.column in image_columns])
        except BadRow as error:
            raise UserError(f"{name}, {places[number]}: {error}.") from None
        if own:
            pictures[number] = own
    return pictures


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

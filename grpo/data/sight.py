"""Refuses, by row, the pictures that a model cannot be shown, and says which columns it is not shown."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from grpo.data.config import DataConfig
from grpo.data.image_cells import looks_like_an_image
from grpo.data.pictures import Picture, values_in
from grpo.data.rows import IMAGE_COLUMNS, column_key
from grpo.data.tables import Table
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError

_warn_once = cache(warn)  # a stream is checked a row at a time


def check_can_be_shown(table: Table, config: DataConfig) -> None:
    """For a model that sees: refuses a missing, broken or oversized picture, and a row with too many."""
    rows = _pictures_by_row(table)
    for number, pictures in rows.items():
        if len(pictures) > config.max_images:
            raise UserError(
                f"{table.place(number)}: it has {len(pictures)} images, and data.max_images = {config.max_images}."
            )
        for picture in pictures:
            if picture.problem:
                bad_rows = sum(any(one.problem for one in own) for own in rows.values())
                raise _unusable(picture, table.place(number), other_rows=bad_rows - 1)


def check_needs_no_sight(table: Table, why_blind: str) -> None:
    """For a model that cannot see: refuses any picture, unless a reward or an environment asks for its column."""
    for number, pictures in _pictures_by_row(table).items():
        for picture in pictures:
            if not picture.column:
                raise UserError(
                    f"{table.place(number)}: a message has image content, and the model cannot see: {why_blind}."
                )
            if not picture.is_asked_for:
                raise UserError(
                    f"{table.place(number)}: the model would not see the column {picture.column!r}: {why_blind}. "
                    "If the column is not meant for the model, set data.image_columns to []."
                )
            _warn_once(f"The model is not shown the column {picture.column!r}: {why_blind}.")


def check_image_columns(tables: Sequence[Table], config: DataConfig) -> None:
    """Refuses a name in `data.image_columns` that no table has, but for the default ones."""
    columns = dict.fromkeys(str(column) for table in tables for column in table.columns)
    known = {*IMAGE_COLUMNS, *map(column_key, columns)}
    for name in config.image_columns:
        if column_key(name) not in known:
            raise UserError(
                f"data.image_columns: {tables[0].name} has no {name!r}. It has: {', '.join(columns):.1000}."
            )


def say_what_is_not_shown(tables: Sequence[Table], config: DataConfig) -> None:
    """For a model that sees: says so if no row has an image, and names the columns that may have been meant for it."""
    has_images = any(table.pictures for table in tables)
    if not has_images:
        say("No row has an image for the model, so it reads text alone.")
    if not config.image_columns:
        return
    named = set(map(column_key, config.image_columns))
    notes: dict[str, str] = {}  # by column
    for table in tables:
        for column in table.columns:
            is_named = column_key(str(column)) in named
            if column in table.image_columns or column == table.prompt_column or (has_images and not is_named):
                continue
            note = _why_not_shown(table, column, is_named)
            if note:
                notes.setdefault(column, note)
    for note in notes.values():
        warn(note)


def _why_not_shown(table: Table, column: str, is_named: bool) -> str | None:
    """None for a column that nobody would expect the model to see. `is_named` is by `data.image_columns`."""
    value = _first_value(table, column)
    if is_named and looks_like_an_image(value):
        return f"The column {column!r} is filled into the prompt as text. To show it, leave it out there."
    if is_named and value is not None:
        return f"The model is not shown the column {column!r} of {table.name}: {value!r:.60} is no image."
    if looks_like_an_image(value):
        return f"The column {column!r} seems to hold images. To show them, name it in data.image_columns."
    return None


def _first_value(table: Table, column: str) -> Any:
    """The first item in a column that is not blank, or None."""
    return next((value for row in table.rows.values() for value in values_in(row[column])), None)


def _pictures_by_row(table: Table) -> dict[int, tuple[Picture, ...]]:
    return {number: table.pictures[number] for number in table.rows if number in table.pictures}


def _unusable(picture: Picture, place: str, other_rows: int) -> UserError:
    message = f"{place}: the image {picture.cell.name}: {picture.problem}."
    if other_rows:
        message += f" Other rows with an image that cannot be used: {other_rows}."
    if picture.is_asked_for or not picture.looks_like_one:
        message += f" If {picture.column!r} is not for the model to see, leave it out of data.image_columns."
    return UserError(message)

"""Refuses, by row, the pictures of a table that a model cannot be shown."""

from functools import cache

from grpo.data.config import DataConfig
from grpo.data.pictures import Picture
from grpo.data.tables import Table
from grpo.runtime.console import warn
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


def _pictures_by_row(table: Table) -> dict[int, tuple[Picture, ...]]:
    return {number: table.pictures[number] for number in table.rows if number in table.pictures}


def _unusable(picture: Picture, place: str, other_rows: int) -> UserError:
    message = f"{place}: the image {picture.cell.name}: {picture.problem}."
    if other_rows:
        message += f" Other rows with an image that cannot be used: {other_rows}."
    if picture.is_asked_for:
        message += f" If {picture.column!r} is not for the model to see, leave it out of data.image_columns."
    return UserError(message)

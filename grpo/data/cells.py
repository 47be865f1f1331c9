"""What a cell that holds a prompt or a response may be."""

from collections.abc import Collection
from typing import Any

from grpo.data.rows import Row, column_key

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")


class BadRow(ValueError):
    """The reader adds the file and the line."""


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and "role" in turn and "content" in turn for turn in value
    )


def is_blank(cell: Any) -> bool:
    """Whether a cell holds nothing, in any of the ways in which JSON, a table, pandas and Arrow write that."""
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, list | tuple | dict):
        return all(map(is_blank, cell.values() if isinstance(cell, dict) else cell))
    return cell is None or (isinstance(cell, float) and cell != cell)


def check_no_media(row: Row, wanted: Collection[str]) -> None:
    """Refuses media that nothing would look at. `wanted` are the columns that are asked for by name."""
    for column, cell in row.items():
        key = column_key(str(column))
        if key not in _MEDIA_COLUMNS or key in map(column_key, wanted):
            continue
        if not is_blank(cell) and str(cell) != "[]":  # as a table writes an empty list
            raise BadRow(
                f"the model would not see the column {column!r}, since only text is supported. Remove the column; "
                "or, if it is only for a reward or an environment, name it as a parameter there"
            )


def check_text(cell: Any) -> None:
    """Refuses what a tokenizer would fail on, or a template would print as "None"."""
    for turn in cell if are_messages(cell) else [{"role": "assistant", "content": cell}]:
        if turn["content"] is None and str(turn["role"]).strip().lower() in ("user", "system"):
            raise BadRow(f"the {turn['role']}'s message has no content")
        try:
            str(turn["content"]).encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"{error.object[error.start]!a} is half of a character, as when an emoji is cut") from None

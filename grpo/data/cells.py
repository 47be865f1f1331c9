"""What a cell that holds a prompt or a response may be."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_MAX_PYTHON_CHARACTERS = 1_000_000  # its parser takes hundreds of bytes for each


class BadRow(ValueError):
    """The reader adds the file and the line."""


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and "role" in turn and "content" in turn for turn in value
    )


def unpacked(cell: Any) -> Any:
    """A table's cell holds messages as JSON, or as Python prints them."""
    if not isinstance(cell, str) or not _SAVED_MESSAGES.match(cell):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(cell) <= _MAX_PYTHON_CHARACTERS:
            return ast.literal_eval(cell)
    raise BadRow(f"{cell!r:.60} looks like messages saved as text, and cannot be read. Save the data as JSONL")


def check_text(cell: Any) -> None:
    """Refuses what a tokenizer would fail on, or a template would print as "None"."""
    for turn in cell if are_messages(cell) else [{"role": "assistant", "content": cell}]:
        if turn["content"] is None and str(turn["role"]).strip().lower() in ("user", "system"):
            raise BadRow(f"the {turn['role']}'s message has no content")
        try:
            str(turn["content"]).encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"{error.object[error.start]!a} is half of a character, as when an emoji is cut") from None

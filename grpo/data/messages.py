"""Brings chat messages to the one form that every chat template reads: a `role`, and a string as `content`."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from grpo.data.cells import BadRow, are_messages, is_blank
from grpo.data.rows import column_key

_ROLES = {  # by ShareGPT's speakers
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video")
_MEDIA_KEYS = tuple(kind + ending for kind in _MEDIA for ending in ("", "s", "_url"))

_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role["']\s*:|content["']\s*:|from["']\s*:\s*["'](human|system))""")
_MAX_PYTHON_CHARACTERS = 1_000_000  # its parser takes hundreds of bytes for each


def unpacked(cell: Any) -> Any:
    """The messages in an array, or in a string as JSON or as Python prints them. Any other cell stays as it is."""
    if isinstance(cell, np.ndarray):  # as pandas gives Parquet's lists
        return cell.tolist()
    if not isinstance(cell, str) or not _OBJECTS.match(cell) or not ("role" in cell or "from" in cell):
        return cell
    value = _parsed(cell.strip())
    if value is None and _SAVED_MESSAGES.match(cell):
        raise BadRow(
            f"{cell!r:.60} looks like messages saved as text, and cannot be read. Save them as JSON; "
            "or, if it is meant as text, make it the content of a message"
        )
    turns = [value] if isinstance(value, dict) else value
    is_chat = are_messages(turns) and any(column_key(str(turn["role"])) in _ROLES for turn in turns)
    return turns if is_chat or is_sharegpt(turns) else cell


def _parsed(text: str) -> Any:
    """None if it is broken. Prose that opens with JSON is itself."""
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        return value if end == len(text) else text
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(text) <= _MAX_PYTHON_CHARACTERS:
            return ast.literal_eval(text)
    return None


def is_sharegpt(value: Any) -> bool:
    """Whether these are turns with `from` and `value`. One known speaker tells them from, say, a list of payments."""
    if not isinstance(value, list) or are_messages(value):
        return False
    if not all(isinstance(turn, dict) and "from" in turn and "value" in turn for turn in value):
        return False
    return any(column_key(str(turn["from"])) in _ROLES for turn in value)


def standardized(cell: Any) -> Any:
    """Messages with plain text as their content. A cell that holds no messages is given back as it is."""
    if is_sharegpt(cell):
        cell = [_from_sharegpt(turn) for turn in cell]
    return [_with_text(turn) for turn in cell] if are_messages(cell) else cell


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    role = _ROLES.get(column_key(str(turn["from"])))
    if role is None:
        raise BadRow(f"a turn is from {turn['from']!r:.40}, which is none of {', '.join(_ROLES)}")
    _refuse_attachments(turn)
    return {"role": role, "content": turn["value"]}


def _with_text(turn: dict[str, Any]) -> dict[str, Any]:
    _refuse_attachments(turn)
    content = turn["content"]
    if content is None or isinstance(content, str):
        return turn
    parts = list(content) if isinstance(content, list | tuple | np.ndarray) else [content]
    if column_key(str(turn["role"])) == "tool" and not any(map(_is_part, parts)):
        return turn  # a tool's result, which the template writes as JSON
    if isinstance(content, int | float) and content == content:  # NaN is pandas' empty
        return turn | {"content": str(content)}
    # Nothing goes between parts, as in the templates that read them.
    return turn | {"content": "".join(map(_text_of, parts)) if parts else None}


def _is_part(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return kind in _TEXT_PARTS or any(medium in str(kind) for medium in _MEDIA)


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise BadRow(f"a message's content must be a string or a list of text parts, not {part!r:.60}")
    kind = part.get("type") or "text"
    for medium in _MEDIA:
        if medium in str(kind):
            raise _no_media(medium)
    _refuse_attachments(part)
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise BadRow(f'a part of a message must be {{"type": "text", "text": "..."}}, not {part!r:.80}')
    return str(part["text"])


def _refuse_attachments(holder: dict[str, Any]) -> None:
    """Arrow gives every message and part every key, with None where it had none."""
    for key in holder:
        if key in _MEDIA_KEYS and not is_blank(holder[key]):
            raise _no_media(key)


def _no_media(kind: str) -> BadRow:
    return BadRow(f"a message has {kind} content, which the model would not see. Only text is supported")

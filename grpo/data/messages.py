"""Chat messages: recognises them in a cell, and brings them to the one form that every chat template reads.

That form is a list of dicts, each with a `role` and with a string as its `content`. Only a message with images has
a list of parts: `{"type": "text", "text": ...}` and `{"type": "image"}`, the latter with any image as `image`.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from grpo.data.rows import BadRow, column_key, is_blank, is_nan
from grpo.records import Message, Prompt

_ROLE_OF_SPEAKER = {  # ShareGPT's names
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "observation": "tool",
    "tool": "tool",
    "system": "system",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64")  # under which such a part holds its image
_MEDIA = ("image", "audio", "video")
_MEDIA_KEYS = tuple(kind + ending for kind in _MEDIA for ending in ("", "s", "_url"))

_START_OF_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_START_OF_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role["']\s*:|content["']\s*:|from["']\s*:\s*["'](human|system))"""
)
_MAX_PYTHON_CHARACTERS = 1_000_000  # Python's parser takes hundreds of bytes for each


def are_messages(value: Any) -> bool:
    return _are_dicts_with(value, "role", "content")


def is_sharegpt(value: Any) -> bool:
    """Whether these are ShareGPT's turns, with `from` and `value`.

    One known speaker tells them from, say, a list of payments.
    """
    if are_messages(value) or not _are_dicts_with(value, "from", "value"):
        return False
    return any(column_key(str(turn["from"])) in _ROLE_OF_SPEAKER for turn in value)


def is_conversation(value: Any) -> bool:
    return are_messages(value) or is_sharegpt(value)


def role_of(message: Message) -> str:
    """A message's role, whatever its letter case and the spaces around it."""
    return column_key(str(message["role"]))


def is_prefilled(prompt: Any) -> bool:
    """Whether a prompt ends with the assistant's turn, which the model then continues."""
    return isinstance(prompt, list) and role_of(prompt[-1]) == "assistant"


def image_parts(prompt: Prompt) -> list[dict[str, Any]]:
    """The image parts of standardized messages, in order."""
    if isinstance(prompt, str):
        return []
    lists = [turn["content"] for turn in prompt if isinstance(turn.get("content"), list)]
    return [part for parts in lists for part in parts if isinstance(part, dict) and part.get("type") == "image"]


def unpacked(cell: Any) -> Any:
    """The messages that a cell holds as an array, or as a string of JSON or of Python. Any other cell is unchanged."""
    if isinstance(cell, np.ndarray):  # as pandas gives Parquet's lists
        return cell.tolist()
    may_hold_messages = isinstance(cell, str) and _START_OF_OBJECTS.match(cell) and ("role" in cell or "from" in cell)
    if not may_hold_messages:
        return cell
    value = parsed(cell.strip())
    if value is None and _START_OF_MESSAGES.match(cell):
        raise BadRow(
            f"{cell!r:.60} looks like messages saved as text, and cannot be read. Save them as JSON; "
            "or, if it is meant as text, make it the content of a message"
        )
    turns = [value] if isinstance(value, dict) else value
    is_chat = _have_roles(turns) and any(role_of(turn) in _ROLE_OF_SPEAKER for turn in turns)
    return turns if is_chat or is_sharegpt(turns) else cell


def standardized(cell: Any) -> Any:
    """A cell's messages, each with a role and with its content in the standard form. Any other cell is unchanged."""
    if is_sharegpt(cell):
        cell = [_from_sharegpt(turn) for turn in cell]
    if not are_messages(cell):
        return cell
    return [_with_standard_content(turn) for turn in cell]


def check_text(cell: Any) -> None:
    """Refuses a prompt or a response that a tokenizer would fail on, or that a template would print as "None"."""
    turns = cell if are_messages(cell) else [{"role": "assistant", "content": cell}]
    for turn in turns:
        if turn["content"] is None and str(turn["role"]).strip().lower() in ("user", "system"):
            raise BadRow(f"the {turn['role']}'s message has no content")
        try:
            text_in(turn["content"]).encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"{error.object[error.start]!a} is half of a character, as when an emoji is cut") from None


def text_in(content: Any) -> str:
    """The words of a standardized message's content, without its images."""
    if isinstance(content, list) and any(map(_is_image_part, content)):
        return "".join(part.get("text", "") for part in content)
    return str(content)


def _have_roles(value: Any) -> bool:
    """Whether these are messages, of which one that calls a tool may have no content."""
    return isinstance(value, list) and all(
        are_messages([turn]) or _are_dicts_with([turn], "role", "tool_calls") for turn in value
    )


def _are_dicts_with(value: Any, first_key: str, second_key: str) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(turn, dict) and first_key in turn and second_key in turn for turn in value)


def parsed(text: str) -> Any:
    """The value that `text` spells in JSON or in Python, or None. Prose that only opens with JSON stays text."""
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        return value if end == len(text) else text
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(text) <= _MAX_PYTHON_CHARACTERS:
            return ast.literal_eval(text)
    return None


def _from_sharegpt(turn: dict[str, Any]) -> Message:
    role = _ROLE_OF_SPEAKER.get(column_key(str(turn["from"])))
    if role is None:
        raise BadRow(f"a turn is from {turn['from']!r:.40}, which is none of {', '.join(_ROLE_OF_SPEAKER)}")
    _check_no_attachments(turn)
    return {"role": role, "content": turn["value"]}


def _with_standard_content(turn: Message) -> Message:
    """The message with its content as one string, where that was a number or a list of parts with no image."""
    if not is_blank(turn.get("images")) and isinstance(turn["content"], str):  # Ollama's form
        images = [{"type": "image", "image": image} for image in _as_list(turn["images"])]
        turn = {key: value for key, value in turn.items() if key != "images"} | {"content": [*images, turn["content"]]}
    _check_no_attachments(turn)
    content = turn["content"]
    if content is None or isinstance(content, str):
        return turn
    parts = _as_list(content)
    if role_of(turn) == "tool" and not any(map(_is_content_part, parts)):
        return turn  # a tool's result, which the template writes as JSON
    if isinstance(content, int | float) and not is_nan(content):
        return turn | {"content": str(content)}
    if any(map(_is_image_part, parts)):
        if role_of(turn) == "assistant":
            raise BadRow("the assistant's message has an image, which the model could not have written")
        return turn | {"content": [_standard_part(part) for part in parts]}
    # Nothing goes between parts, as in the templates that read them.
    text = "".join(map(_text_of, parts)) if parts else None
    return turn | {"content": text}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def _is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type"):
        return part["type"] in _IMAGE_PARTS
    return not is_blank(part.get("image")) or not is_blank(part.get("image_url"))


def _standard_part(part: Any) -> dict[str, Any]:
    if not _is_image_part(part):
        return {"type": "text", "text": _text_of(part)}
    key = next((key for key in _IMAGE_KEYS if not is_blank(part.get(key))), None)
    if key is None:
        return {"type": "image"}
    is_bare_base64 = key == "base64" and not str(part[key]).startswith("data:")
    return {"type": "image", "image": f"data:;base64,{part[key]}" if is_bare_base64 else part[key]}


def _is_content_part(value: Any) -> bool:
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
            raise _unseen_media(medium)
    _check_no_attachments(part)
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise BadRow(f'a part of a message must be {{"type": "text", "text": "..."}}, not {part!r:.80}')
    return str(part["text"])


def _check_no_attachments(holder: dict[str, Any]) -> None:
    """Refuses a message or a part that has media. A blank key passes, since Arrow gives each of them every key."""
    for key, value in holder.items():
        if key in _MEDIA_KEYS and not is_blank(value):
            raise _unseen_media(key)


def _unseen_media(kind: str) -> BadRow:
    return BadRow(
        f"a message has {kind} content, which the model would not see. Only text and image parts are supported"
    )

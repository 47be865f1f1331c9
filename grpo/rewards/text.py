"""Conversions between the forms that a prompt, a completion or a tool's result takes: text, messages and JSON."""

import json
from typing import Any

from grpo.records import Prompt


def as_text(text: Prompt) -> str:
    """A string as it is, or the contents of messages with a blank line between them."""
    return text if isinstance(text, str) else "\n\n".join(map(_content, text))


def as_messages(text: Prompt, role: str) -> list[dict[str, Any]]:
    """Messages as they are, or a string as one message of `role`. An empty prompt is no message at all."""
    if not isinstance(text, str):
        return text
    if not text and role != "assistant":
        return []
    return [{"role": role, "content": text}]


def as_json(value: Any) -> Any:
    """A value from a user's code, in JSON's types. An array becomes a list, and any other object its `str`."""
    try:
        return json.loads(json.dumps(value, default=_list_or_string))
    except (TypeError, ValueError, RecursionError):  # a tuple as a key, or a cycle
        return str(value)


def _list_or_string(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_logged(completion: Prompt) -> Prompt:
    """A completion as the logs hold it, with each tool's result in JSON's types."""
    if isinstance(completion, str):
        return completion
    return [turn | {"content": as_json(turn["content"])} if turn["role"] == "tool" else turn for turn in completion]


def reply_text(value: Any) -> str:
    """What a tool or an environment returned, as a model reads it."""
    return value if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)


def _content(turn: dict[str, Any]) -> str:
    if turn.get("role") == "tool":
        return reply_text(turn["content"])
    content = turn.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return "".join(map(_text_of_part, parts))


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict):
        return str(part.get("text") or "")
    return str(part)

"""Rewards for the form of a response."""

import json
import re
from collections.abc import Sequence
from typing import Any

from grpo.data.tags import first_tag
from grpo.records import Prompt

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*"
THINK_THEN_ANSWER = rf"<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>"


def completion_text(completion: Prompt) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def as_text(text: Prompt) -> str:
    return text if isinstance(text, str) else "\n\n".join(map(_content, text))


def as_messages(text: Prompt, role: str) -> list[dict[str, Any]]:
    """An empty prompt is no turn, and an empty response is one."""
    if not isinstance(text, str):
        return text
    return [{"role": role, "content": text}] if text or role == "assistant" else []


def as_json(value: Any) -> Any:
    """A value from a user's code, in JSON's types. An array becomes a list, and any other object its `str`."""
    try:
        return json.loads(json.dumps(value, default=_plain))
    except (TypeError, ValueError, RecursionError):  # a tuple as a key, or a cycle
        return str(value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_logged(completion: Prompt) -> Prompt:
    """With each tool's result in JSON's types."""
    if isinstance(completion, str):
        return completion
    return [turn | {"content": as_json(turn["content"])} if turn["role"] == "tool" else turn for turn in completion]


def reply_text(value: Any) -> str:
    """What a tool or an environment returned, as a model reads it."""
    return value if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)


def _content(turn: dict[str, Any]) -> str:
    if turn.get("role") == "tool":
        return reply_text(turn["content"])
    content = turn["content"] or ""
    parts = content if isinstance(content, list) else [content]
    return "".join(str(part.get("text") or "" if isinstance(part, dict) else part) for part in parts)


def length(completions: Sequence[Prompt], **_: Any) -> list[float]:
    """The response's characters: the baseline that a reward model has to beat."""
    return [float(len(as_text(item))) for item in completions]


def format_check(
    completions: Sequence[Prompt],
    *,
    pattern: str = THINK_THEN_ANSWER,
    completion_prefix: Sequence[str] | None = None,
    **_: Any,
) -> list[float]:
    """1.0 where the whole response, less surrounding space, matches `pattern`, in which `.` matches newlines too.

    The pattern may include a tag that the prompt opened, or leave it out. A response that opens it again fails.
    """

    def matches(text: str) -> bool:
        return bool(re.fullmatch(pattern, text.strip(), re.DOTALL))

    scores = []
    for prefix, text in _with_prefixes(completions, completion_prefix):
        opened = first_tag(prefix)
        may_stand_alone = opened is not None and opened not in text
        scores.append(float(matches(prefix + text) or (may_stand_alone and matches(text))))
    return scores


def tag_count(
    completions: Sequence[Prompt],
    *,
    tags: Sequence[str] = _TAGS,
    completion_prefix: Sequence[str] | None = None,
    **_: Any,
) -> list[float]:
    """The share of `tags` that the response has exactly once, with those that the prompt opened: part marks."""
    if not isinstance(tags, list | tuple) or not tags or not all(tags):
        raise ValueError("tags must be a list of strings, none of them empty")
    texts = [prefix + text for prefix, text in _with_prefixes(completions, completion_prefix)]
    return [sum(text.count(tag) == 1 for tag in tags) / len(tags) for text in texts]


def _with_prefixes(completions: Sequence[Prompt], prefixes: Sequence[str] | None) -> list[tuple[str, str]]:
    return list(zip(prefixes or [""] * len(completions), map(completion_text, completions), strict=True))


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, free_tokens: int = 0, max_tokens: int = 512, **_: Any
) -> list[float]:
    """0.0 up to `free_tokens`, falling in a straight line to -1.0 at `max_tokens` and beyond."""
    if max_tokens <= free_tokens:
        raise ValueError(f"max_tokens ({max_tokens}) must be more than free_tokens ({free_tokens})")
    return [max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens))) for ids in completion_ids]

"""Rewards for the form of a response."""

import re
from collections.abc import Sequence
from typing import Any

from grpo.runtime.records import Prompt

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


def _content(turn: dict[str, Any]) -> str:
    content = turn["content"] or ""
    parts = content if isinstance(content, list) else [content]
    return "".join(str(part.get("text") or "" if isinstance(part, dict) else part) for part in parts)


def length(completions: Sequence[Prompt], **_: Any) -> list[float]:
    """The response's characters: the baseline that a reward model has to beat."""
    return [float(len(as_text(item))) for item in completions]


def format_check(completions: Sequence[Prompt], *, pattern: str = THINK_THEN_ANSWER, **_: Any) -> list[float]:
    """1.0 where the whole response, less surrounding space, matches `pattern`, in which `.` matches newlines too."""
    return [float(bool(re.fullmatch(pattern, completion_text(item).strip(), re.DOTALL))) for item in completions]


def tag_count(completions: Sequence[Prompt], *, tags: Sequence[str] = _TAGS, **_: Any) -> list[float]:
    """The share of `tags` that the response has exactly once: part marks for a format."""
    if not isinstance(tags, list | tuple) or not tags or not all(tags):
        raise ValueError("tags must be a list of strings, none of them empty")
    return [sum(completion_text(item).count(tag) == 1 for tag in tags) / len(tags) for item in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, free_tokens: int = 0, max_tokens: int = 512, **_: Any
) -> list[float]:
    """0.0 up to `free_tokens`, falling in a straight line to -1.0 at `max_tokens` and beyond."""
    if max_tokens <= free_tokens:
        raise ValueError(f"max_tokens ({max_tokens}) must be more than free_tokens ({free_tokens})")
    return [max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens))) for ids in completion_ids]

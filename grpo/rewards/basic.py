"""The simple built-in rewards: for a response's length, for its format, and for an episode's return."""

import re
from collections.abc import Sequence
from typing import Any

from grpo.data.tags import first_tag
from grpo.records import Prompt
from grpo.rewards.text import as_text

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*"
THINK_THEN_ANSWER = rf"<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>"


def length(completions: Sequence[Prompt], **_: Any) -> list[float]:
    """The number of characters in the response: the baseline that a reward model has to beat."""
    return [float(len(as_text(item))) for item in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, free_tokens: int = 0, max_tokens: int = 512, **_: Any
) -> list[float]:
    """0.0 up to `free_tokens`, falling in a straight line to -1.0 at `max_tokens` and beyond."""
    if max_tokens <= free_tokens:
        raise ValueError(f"max_tokens ({max_tokens}) must be more than free_tokens ({free_tokens})")
    penalties = [(free_tokens - len(ids)) / (max_tokens - free_tokens) for ids in completion_ids]
    return [max(-1.0, min(0.0, penalty)) for penalty in penalties]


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
    """The share of `tags` that the response has exactly once. A tag that the prompt opened counts."""
    if not isinstance(tags, list | tuple) or not tags or not all(tags):
        raise ValueError("tags must be a list of strings, none of them empty")
    texts = [prefix + text for prefix, text in _with_prefixes(completions, completion_prefix)]
    return [sum(text.count(tag) == 1 for tag in tags) / len(tags) for text in texts]


def episode_return(env_reward: Sequence[float | None], **_: Any) -> list[float | None]:
    """The sum of the rewards that the environment gave. It does not apply to an episode that was given none."""
    return list(env_reward)


def return_where(
    env_reward: Sequence[float | None], environment: Sequence[Any] = (), *, names: Sequence[Any], **_: Any
) -> list[float | None]:
    """As `episode_return`, where the row's `environment` is one of `names`. It does not apply elsewhere."""
    return [reward if name in names else None for reward, name in zip(env_reward, environment, strict=True)]


def _with_prefixes(completions: Sequence[Prompt], prefixes: Sequence[str] | None) -> list[tuple[str, str]]:
    """For each completion, what its prompt wrote of the response (such as `<think>`), and its last message's text."""
    texts = [one if isinstance(one, str) else as_text(one[-1:]) for one in completions]
    return list(zip(prefixes or [""] * len(completions), texts, strict=True))

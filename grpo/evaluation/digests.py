"""Digests of what settings only name (data, a model's files, code), by which a resume tells that it has changed."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo.rewards import episode_return, format_check, length, length_penalty, math_answer, math_solution, tag_count
from grpo.rewards.digests import digest_of_code
from grpo.rewards.functions import Reward
from grpo.rewards.service import Service

# What stored evaluations hold for the text of each built-in reward, fixed so that the text is free to be edited.
_BUILT_IN_TEXTS = (
    (episode_return, "e692a80d6da1fb68"),
    (format_check, "ab109eb35ddd1783"),
    (length, "546c9e4c17afb966"),
    (length_penalty, "9f3a15c564e8bbec"),
    (math_answer, "2652ecc96645b123"),
    (math_solution, "26186622ba558f03"),
    (tag_count, "c958eb7715893446"),
)


def digest(values: Iterable[Any]) -> str:
    """A digest of values as JSON, in which any other object counts by its type alone."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(json.dumps(value, default=lambda one: type(one).__name__).encode())
    return hasher.hexdigest()[:16]


def digest_of_model(name: str) -> str:
    """A digest of a folder's files by size and time, since reading them is as slow as loading; or else of the name."""
    files = sorted(path for path in Path(name).expanduser().glob("*") if path.is_file())
    if not files:
        return digest([name])
    return digest((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)


def digests_of_code(
    rewards: Sequence[Reward], sources: Iterable[str | Callable[..., Any] | None] = ()
) -> dict[str, str]:
    """A digest for each reward, and each name, class or function in `sources`, with the modules that they import."""
    digests = {}
    for source in sources:
        if isinstance(source, type):
            digests[f"the code behind the class {source.__name__}"] = digest_of_code(source)
        elif callable(source):
            digests["the code behind the agent"] = digest_of_code(source)
        elif source:
            digests[f"the code behind {source}"] = digest_of_code(None, source)
    for reward in rewards:
        if not isinstance(reward.function, Service):
            digests[f"the code behind {reward.name}"] = digest_of_code(reward.function, reward.source)
        elif reward.function.model_name:
            digests[f"the model of {reward.name}"] = digest_of_model(reward.function.model_name)
            if reward.function.base_name:
                digests[f"the base model of {reward.name}"] = digest_of_model(reward.function.base_name)
    return digests


def digests_of_rewards(
    rewards: Sequence[Reward], sources: Iterable[str | Callable[..., Any] | None] = ()
) -> dict[str, str]:
    """`digests_of_code`, and a digest of each function's own text, which is all that a folder of 0.1.0 has."""
    digests = {}
    for reward in rewards:
        if not isinstance(reward.function, Service):
            with suppress(OSError, TypeError):  # Python cannot find the text of every callable
                digests[f"the code of {reward.name}"] = _digest_of_text(reward.function, reward.code)
    return digests | digests_of_code(rewards, sources)


def _digest_of_text(function: Any, file_text: bytes | None) -> str:
    if file_text:
        return digest([repr(file_text)])
    for built_in, fixed in _BUILT_IN_TEXTS:
        if function is built_in:
            return fixed
    return digest([repr(inspect.getsource(function))])

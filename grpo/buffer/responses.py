"""The public buffer that takes single responses, and collects them into groups."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from grpo.buffer.advantages import group_advantages
from grpo.buffer.groups import trajectory_from_state, trajectory_to_state
from grpo.buffer.ledger import GroupLedger, is_scored
from grpo.records import Trajectory


@dataclass(eq=False)
class GroupBufferEntry:
    """The responses to one prompt. Each list has an item per response, in the order they were added."""

    group_id: int
    prompt_id: Hashable
    policy_version: int
    """The oldest version that wrote any of its tokens."""
    responses: list[Any] = field(default_factory=list)
    log_probs: list[Any] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    versions: list[Any] = field(default_factory=list)
    advantages: list[float | None] = field(default_factory=list)
    """Empty until the group is complete; None for a response whose reward is missing."""

    @property
    def is_complete(self) -> bool:
        return bool(self.advantages)


class GroupAwareReplayBuffer(GroupLedger[GroupBufferEntry]):
    """Collects responses of any type into groups, and gives out complete ones with their advantages. Thread-safe.

    Args:
        group_size: Responses in a complete group.
        max_groups: The most groups held, complete or not. Past it the oldest is dropped.
        max_staleness: A group is dropped once the learner is more than this many versions ahead of it.
        expire_after: Seconds after which a half-filled group is dropped.
        advantage_fn: Gives a complete group's advantages from its rewards, of which a missing one is None.
    """

    def __init__(
        self,
        group_size: int = 8,
        max_groups: int = 512,
        *,
        max_staleness: int | None = None,
        expire_after: float | None = 3600.0,
        advantage_fn: Callable[[Sequence[float | None]], list[float | None]] = group_advantages,
    ) -> None:
        super().__init__(group_size, max_groups, max_staleness, expire_after)
        self._advantage_fn = advantage_fn
        self._filling: dict[Hashable, int] = {}  # the group that a prompt's responses join when they name none

    def add_response(
        self,
        prompt_id: Hashable,
        response: Any,
        log_prob: Any,
        reward: float | None,
        version: Any,
        *,
        group_id: int | None = None,
    ) -> None:
        """Adds a response to the group `group_id`, or else to its prompt's half-filled group, or to a new one.

        `version` is one number, or one for each token. A reward that is None or not finite is missing.
        A response that arrives after its group has left is ignored.
        """
        oldest = int(np.min(np.asarray(version)))
        reward = float(reward) if reward is not None and math.isfinite(reward) else None
        with self._changed:
            self._drop_expired()
            if group_id is None:
                if prompt_id not in self._filling:
                    self._filling[prompt_id] = self.start_group(prompt_id, oldest)
                group_id = self._filling[prompt_id]
            group = self._group_to_fill(group_id)
            if group is None:
                return
            if group.prompt_id != prompt_id:
                raise ValueError(f"group {group_id} is for prompt {group.prompt_id!r}, not {prompt_id!r}")
            if group.is_complete:
                raise ValueError(f"group {group_id} already has its {self.group_size} responses")
            group.policy_version = min(group.policy_version, oldest) if group.responses else oldest
            group.responses.append(response)
            group.log_probs.append(log_prob)
            group.rewards.append(reward)
            group.versions.append(version)
            if len(group.responses) == self.group_size:
                self._complete(group)

    def state_dict(self) -> dict[str, Any]:
        """The groups that it holds, complete or half-filled, and the counts."""
        with self._changed:
            return super().state_dict() | {"filling": list(self._filling.values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces what it holds. Half-filled groups get their full time again."""
        with self._changed:
            super().load_state_dict(state)
            self._filling = {self._groups[group_id].prompt_id: group_id for group_id in state["filling"]}

    def _complete(self, group: GroupBufferEntry) -> None:
        if is_scored(group.rewards):
            group.advantages = self._advantage_fn(group.rewards)
            self._stop_waiting_for(group)
        else:
            self._remove(group.group_id, "dropped/unscored")

    def _stop_waiting_for(self, group: GroupBufferEntry) -> None:
        super()._stop_waiting_for(group)
        if self._filling.get(group.prompt_id) == group.group_id:
            del self._filling[group.prompt_id]

    def _empty_group(self, group_id: int, prompt_id: Hashable, version: int) -> GroupBufferEntry:
        return GroupBufferEntry(group_id, prompt_id, version)

    def _is_complete(self, group: GroupBufferEntry) -> bool:
        return group.is_complete

    def _to_state(self, group: GroupBufferEntry) -> dict[str, Any]:
        return entry_to_state(group)

    def _from_state(self, stored: dict[str, Any]) -> GroupBufferEntry:
        return entry_from_state(stored)


def entry_to_state(entry: GroupBufferEntry) -> dict[str, Any]:
    """An entry as a dict that later responses do not change."""
    responses = [_response_to_state(response) for response in entry.responses]
    return _with_lists_copied(vars(entry)) | {"responses": responses}


def entry_from_state(stored: dict[str, Any]) -> GroupBufferEntry:
    entry = GroupBufferEntry(**_with_lists_copied(stored))
    entry.responses = [_response_from_state(response) for response in stored["responses"]]
    return entry


def _with_lists_copied(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, list) else value for name, value in fields.items()}


def _response_to_state(response: Any) -> dict[str, Any]:
    if isinstance(response, Trajectory):
        return {"trajectory": trajectory_to_state(response)}
    if type(response) is SimpleNamespace:
        return {"record": dict(vars(response))}
    return {"value": response}


def _response_from_state(stored: dict[str, Any]) -> Any:
    """A `record` comes back as an object with its fields. States of format 1 hold grpo's own responses so."""
    if "trajectory" in stored:
        return trajectory_from_state(stored["trajectory"])
    if "record" in stored:
        return SimpleNamespace(**stored["record"])
    return stored["value"]

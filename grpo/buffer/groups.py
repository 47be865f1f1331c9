"""The buffer between rollout workers and the learner."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from grpo.buffer.advantages import group_advantages
from grpo.records import Response

_DROP_REASONS = ("overflow", "stale", "expired", "unscored", "filtered")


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


class GroupAwareReplayBuffer:
    """Collects responses into groups and gives out complete ones, oldest first. Thread-safe.

    A group is started, filled, and then either trained on (given out) or dropped, so that always
    started = trained + dropped + held. It is dropped as `overflow` when it is the oldest of more than
    `max_groups`, complete or not; as `stale` when the learner is more than `max_staleness` versions ahead
    of it; as `expired` when still half-filled after `expire_after` seconds; as `unscored` when fewer
    than two of its responses have a reward; and as `filtered` by `reject`.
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
        if group_size < 2:
            raise ValueError(f"group_size is {group_size}, but advantages need at least 2 responses")
        if max_groups < 1:
            raise ValueError(f"max_groups is {max_groups}, but must be at least 1")
        self.group_size = group_size
        self.max_groups = max_groups
        self._max_staleness = math.inf if max_staleness is None else max_staleness
        self._expire_after = math.inf if expire_after is None else expire_after
        self._advantage_fn = advantage_fn
        self._changed = threading.Condition()
        self._groups: dict[int, GroupBufferEntry] = {}  # oldest first
        self._deadlines: dict[int, float] = {}  # of the half-filled groups, oldest first
        self._filling: dict[Hashable, int] = {}  # the group that a prompt's responses join when they name none
        self._counts = dict.fromkeys(("started", "trained", *(f"dropped/{why}" for why in _DROP_REASONS)), 0)

    def __len__(self) -> int:
        """The number of groups held, complete or not."""
        return self.counts()["held"]

    def start_group(self, prompt_id: Hashable, version: int) -> int:
        """Returns a new group's id, which keeps it apart from other groups of the same prompt."""
        with self._changed:
            self._expire()
            if len(self._groups) == self.max_groups:
                self._remove(next(iter(self._groups)), "dropped/overflow")
            group_id = self._counts["started"]
            self._counts["started"] += 1
            self._groups[group_id] = GroupBufferEntry(group_id, prompt_id, version)
            self._deadlines[group_id] = time.monotonic() + self._expire_after
            return group_id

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
        """`version` is one number, or one for each token. A reward that is None or not finite is missing.

        With no `group_id` the response joins its prompt's half-filled group, or starts one.
        A response that arrives after its group has left is ignored.
        """
        oldest = int(np.min(np.asarray(version)))
        reward = None if reward is None or not math.isfinite(reward) else float(reward)
        with self._changed:
            self._expire()
            if group_id is None:
                if prompt_id not in self._filling:
                    self._filling[prompt_id] = self.start_group(prompt_id, oldest)
                group_id = self._filling[prompt_id]
            elif not 0 <= group_id < self._counts["started"]:
                raise ValueError(f"group {group_id} was never started; take ids from start_group()")
            if (group := self._groups.get(group_id)) is None:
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

    def reject(self, group_id: int) -> bool:
        """Drops a group as `filtered`, and says whether it was still held."""
        with self._changed:
            if is_held := group_id in self._groups:
                self._remove(group_id, "dropped/filtered")
            return is_held

    def sample_ready(self, current_version: int | None = None) -> GroupBufferEntry | None:
        """Removes and returns the oldest complete group. Given the learner's version, drops stale ones first."""
        with self._changed:
            self._drop_stale(current_version)
            group = next((group for group in self._groups.values() if group.is_complete), None)
            return self._remove(group.group_id, "trained") if group else None

    def sample_batch(
        self, size: int, current_version: int | None = None, timeout: float | None = None
    ) -> list[GroupBufferEntry]:
        """Waits for the `size` oldest complete groups and removes them, or raises TimeoutError and removes none.

        A half-filled group is passed over only while later batches of this size can still take it in time,
        and is otherwise waited for: dropping those would bias training against long responses.
        """
        if not 1 <= size <= self.max_groups:
            raise ValueError(f"a batch of {size} cannot come from a buffer of {self.max_groups} groups")
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        with self._changed:
            while True:
                self._drop_stale(current_version)
                if len(batch := self._due(size, current_version)) == size:
                    return [self._remove(group.group_id, "trained") for group in batch]
                if (now := time.monotonic()) >= give_up:
                    raise TimeoutError(f"{size} complete groups did not arrive within {timeout} s")
                wake = min(give_up, next(iter(self._deadlines.values()), math.inf))
                self._changed.wait(None if wake == math.inf else wake - now)

    def counts(self) -> dict[str, int]:
        """Groups by fate: `started`, `trained`, `dropped/<reason>` and `held`."""
        with self._changed:
            self._expire()
            return {**self._counts, "held": len(self._groups)}

    def state_dict(self) -> dict[str, Any]:
        with self._changed:
            groups = [stored_group(group) for group in self._groups.values()]
            filling = list(self._filling.values())
            return {"group_size": self.group_size, "groups": groups, "filling": filling, "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Half-filled groups get their full time again."""
        if state["group_size"] != self.group_size or len(state["groups"]) > self.max_groups:
            raise ValueError(f"the state's {len(state['groups'])} groups of {state['group_size']} do not fit")
        groups = [restored_group(group) for group in state["groups"]]
        deadline = time.monotonic() + self._expire_after
        with self._changed:
            self._groups = {group.group_id: group for group in groups}
            self._deadlines = {group.group_id: deadline for group in groups if not group.is_complete}
            self._filling = {self._groups[group_id].prompt_id: group_id for group_id in state["filling"]}
            self._counts = dict.fromkeys(self._counts, 0) | state["counts"]  # an older state has fewer reasons
            self._changed.notify_all()

    def _due(self, size: int, version: int | None) -> list[GroupBufferEntry]:
        batch: list[GroupBufferEntry] = []
        passed_over = 0
        for group in self._groups.values():
            if group.is_complete:
                batch.append(group)
            else:
                passed_over += 1
                later_batches = math.inf if version is None else group.policy_version + self._max_staleness - version
                if passed_over > later_batches * size:
                    break
            if len(batch) == size:
                break
        return batch

    def _complete(self, group: GroupBufferEntry) -> None:
        if sum(reward is not None for reward in group.rewards) < 2:
            self._remove(group.group_id, "dropped/unscored")
        else:
            group.advantages = self._advantage_fn(group.rewards)
            self._stop_filling(group)

    def _remove(self, group_id: int, fate: str) -> GroupBufferEntry:
        group = self._groups.pop(group_id)
        self._counts[fate] += 1
        self._stop_filling(group)
        return group

    def _stop_filling(self, group: GroupBufferEntry) -> None:
        self._deadlines.pop(group.group_id, None)
        if self._filling.get(group.prompt_id) == group.group_id:
            del self._filling[group.prompt_id]
        self._changed.notify_all()

    def _expire(self) -> None:
        now = time.monotonic()
        while self._deadlines and self._deadlines[oldest := next(iter(self._deadlines))] <= now:
            self._remove(oldest, "dropped/expired")

    def _drop_stale(self, version: int | None) -> None:
        self._expire()
        if version is None:
            return
        for group in list(self._groups.values()):
            if group.policy_version + self._max_staleness < version:
                self._remove(group.group_id, "dropped/stale")


def stored_group(group: GroupBufferEntry) -> dict[str, Any]:
    return {**_copied(vars(group)), "responses": [_stored(response) for response in group.responses]}


def restored_group(stored: dict[str, Any]) -> GroupBufferEntry:
    return GroupBufferEntry(**{**_copied(stored), "responses": [_restored(item) for item in stored["responses"]]})


def _copied(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, list) else value for name, value in fields.items()}


def _stored(response: Any) -> dict[str, Any]:
    return {"record": vars(response)} if isinstance(response, Response) else {"value": response}


def _restored(stored: dict[str, Any]) -> Any:
    return Response(**stored["record"]) if "record" in stored else stored["value"]

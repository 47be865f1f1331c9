"""The bookkeeping that both group buffers share: which groups are held, which leave next, and what became of each."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

STATE_VERSION = 3

_DROP_REASONS = ("overflow", "stale", "expired", "unscored", "filtered")


class _Held(Protocol):
    @property
    def group_id(self) -> int: ...

    @property
    def policy_version(self) -> int: ...


G = TypeVar("G", bound=_Held)


def is_scored(rewards: Sequence[float | None]) -> bool:
    """Whether a group has the two rewards that a comparison needs."""
    return sum(reward is not None for reward in rewards) >= 2


class GroupLedger(ABC, Generic[G]):
    """Holds groups from their start, and gives out complete ones, oldest first. Thread-safe.

    A group is started, completed, and then either trained on (given out) or dropped, so that always
    started = trained + dropped + held. It is dropped as:

    - `overflow` when it is the oldest of more than `max_groups`, complete or not
    - `stale` when the learner is more than `max_staleness` versions ahead of it
    - `expired` when it is still incomplete after `expire_after` seconds
    - `unscored` when fewer than two of its responses have a reward
    - `filtered` by `reject`

    A subclass says how a group is filled, and how it is stored.
    """

    def __init__(self, group_size: int, max_groups: int, max_staleness: int | None, expire_after: float | None) -> None:
        if group_size < 2:
            raise ValueError(f"group_size is {group_size}, but advantages need at least 2 responses")
        if max_groups < 1:
            raise ValueError(f"max_groups is {max_groups}, but must be at least 1")
        self.group_size = group_size
        self.max_groups = max_groups
        self._max_staleness = math.inf if max_staleness is None else max_staleness
        self._expire_after = math.inf if expire_after is None else expire_after
        self._changed = threading.Condition()
        self._groups: dict[int, G] = {}  # oldest first
        self._incomplete: dict[int, float] = {}  # when each incomplete group expires, oldest first
        self._counts = {"started": 0, "trained": 0} | {f"dropped/{reason}": 0 for reason in _DROP_REASONS}

    def __len__(self) -> int:
        """The number of groups held, complete or not."""
        return self.counts()["held"]

    def start_group(self, prompt_id: Hashable, version: int) -> int:
        """Returns a new group's id, which keeps it apart from other groups of the same prompt."""
        with self._changed:
            self._drop_expired()
            if len(self._groups) == self.max_groups:
                oldest = next(iter(self._groups))
                self._remove(oldest, "dropped/overflow")
            group_id = self._counts["started"]
            self._counts["started"] += 1
            self._groups[group_id] = self._empty_group(group_id, prompt_id, version)
            self._incomplete[group_id] = time.monotonic() + self._expire_after
            return group_id

    def reject(self, group_id: int) -> bool:
        """Drops a group as `filtered`, and says whether it was still held."""
        with self._changed:
            if group_id not in self._groups:
                return False
            self._remove(group_id, "dropped/filtered")
            return True

    def sample_ready(self, current_version: int | None = None) -> G | None:
        """Removes and returns the oldest complete group. Given the learner's version, drops stale ones first."""
        with self._changed:
            self._drop_expired()
            self._drop_stale(current_version)
            for group_id in self._groups:
                if group_id not in self._incomplete:
                    return self._remove(group_id, "trained")
            return None

    def sample_batch(self, size: int, current_version: int | None = None, timeout: float | None = None) -> list[G]:
        """Waits for the `size` oldest complete groups and removes them, or raises TimeoutError and removes none.

        An incomplete group is passed over only while later batches of this size can still take it in time,
        and is otherwise waited for: dropping those would bias training against long responses.
        """
        if not 1 <= size <= self.max_groups:
            raise ValueError(f"a batch of {size} cannot come from a buffer of {self.max_groups} groups")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._changed:
            while True:
                self._drop_expired()
                self._drop_stale(current_version)
                batch = self._next_batch(size, current_version)
                if len(batch) == size:
                    return [self._remove(group_id, "trained") for group_id in batch]
                now = time.monotonic()
                if now >= deadline:
                    raise TimeoutError(f"{size} complete groups did not arrive within {timeout} s")
                next_expiry = next(iter(self._incomplete.values()), math.inf)
                wake = min(deadline, next_expiry)
                self._changed.wait(None if wake == math.inf else wake - now)

    def counts(self) -> dict[str, int]:
        """Groups by fate: `started`, `trained`, `dropped/<reason>` and `held`."""
        with self._changed:
            self._drop_expired()
            return {**self._counts, "held": len(self._groups)}

    def state_dict(self) -> dict[str, Any]:
        """The groups that it holds, complete or not, and the counts."""
        with self._changed:
            return {
                "format_version": STATE_VERSION,
                "group_size": self.group_size,
                "groups": [self._to_state(group) for group in self._groups.values()],
                "counts": dict(self._counts),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces what it holds. Incomplete groups get their full time again."""
        if state.get("format_version", 1) > STATE_VERSION:
            raise ValueError(f"The state has format {state['format_version']}, which needs a later grpo.")
        if state["group_size"] != self.group_size or len(state["groups"]) > self.max_groups:
            raise ValueError(f"the state's {len(state['groups'])} groups of {state['group_size']} do not fit")
        groups = [self._from_state(stored) for stored in state["groups"]]
        expiry = time.monotonic() + self._expire_after
        with self._changed:
            self._groups = {group.group_id: group for group in groups}
            self._incomplete = {group.group_id: expiry for group in groups if not self._is_complete(group)}
            self._counts = dict(state["counts"])
            self._changed.notify_all()

    @abstractmethod
    def _empty_group(self, group_id: int, prompt_id: Hashable, version: int) -> G: ...

    @abstractmethod
    def _is_complete(self, group: G) -> bool: ...

    @abstractmethod
    def _to_state(self, group: G) -> dict[str, Any]: ...

    @abstractmethod
    def _from_state(self, stored: dict[str, Any]) -> G: ...

    def _group_to_fill(self, group_id: int) -> G | None:
        """The started group of this id, or None if it has since left."""
        if not 0 <= group_id < self._counts["started"]:
            raise ValueError(f"group {group_id} was never started; take ids from start_group()")
        return self._groups.get(group_id)

    def _stop_waiting_for(self, group: G) -> None:
        """Notes that a group is complete, or has left."""
        self._incomplete.pop(group.group_id, None)
        self._changed.notify_all()

    def _remove(self, group_id: int, fate: str) -> G:
        group = self._groups.pop(group_id)
        self._counts[fate] += 1
        self._stop_waiting_for(group)
        return group

    def _next_batch(self, size: int, version: int | None) -> list[int]:
        """The ids of up to `size` complete groups, stopping at an incomplete one that must be waited for."""
        batch: list[int] = []
        passed_over = 0
        for group_id, group in self._groups.items():
            if group_id in self._incomplete:
                passed_over += 1
                later_batches = math.inf if version is None else group.policy_version + self._max_staleness - version
                if passed_over > later_batches * size:
                    break
            else:
                batch.append(group_id)
                if len(batch) == size:
                    break
        return batch

    def _drop_expired(self) -> None:
        now = time.monotonic()
        while self._incomplete:
            oldest = next(iter(self._incomplete))
            if self._incomplete[oldest] > now:
                break
            self._remove(oldest, "dropped/expired")

    def _drop_stale(self, version: int | None) -> None:
        if version is None:
            return
        for group in list(self._groups.values()):
            if group.policy_version + self._max_staleness < version:
                self._remove(group.group_id, "dropped/stale")

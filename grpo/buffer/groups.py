"""The buffer between the rollout workers and the learner, which takes whole groups."""

import sys
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from grpo.buffer.ledger import GroupLedger, is_scored
from grpo.records import Group, Image, TokenSequence, Trajectory


class GroupBuffer(GroupLedger[Group]):
    """Keeps a place for each started group, and gives out the very `Group` that was added for it.

    Nothing overflows or expires: the scheduler bounds how many groups it starts, and a worker finishes every group
    or ends the run, however long that takes.
    """

    def __init__(self, group_size: int, max_staleness: int) -> None:
        super().__init__(group_size, max_groups=sys.maxsize, max_staleness=max_staleness, expire_after=None)

    def add_group(self, group: Group) -> None:
        """Completes the group whose id `start_group` gave. One that has since been dropped is ignored."""
        if len(group.trajectories) != self.group_size:
            raise ValueError(f"group {group.group_id} has {len(group.trajectories)} of {self.group_size} trajectories")
        with self._changed:
            started = self._group_to_fill(group.group_id)
            if started is None:
                return
            if started.trajectories:
                raise ValueError(f"group {group.group_id} was already added")
            if is_scored(group.rewards):
                self._groups[group.group_id] = group
                self._stop_waiting_for(group)
            else:
                self._remove(group.group_id, "dropped/unscored")

    def _empty_group(self, group_id: int, prompt_id: Hashable, version: int) -> Group:
        return Group(group_id, prompt_id, version, trajectories=())

    def _is_complete(self, group: Group) -> bool:
        return bool(group.trajectories)

    def _to_state(self, group: Group) -> dict[str, Any]:
        return group_to_state(group)

    def _from_state(self, stored: dict[str, Any]) -> Group:
        return group_from_state(stored)


def group_to_state(group: Group) -> dict[str, Any]:
    """A group as the dicts, lists, arrays and bytes that a checkpoint can hold."""
    return vars(group) | {"trajectories": [trajectory_to_state(trajectory) for trajectory in group.trajectories]}


def group_from_state(stored: dict[str, Any]) -> Group:
    trajectories = tuple(trajectory_from_state(trajectory) for trajectory in stored["trajectories"])
    return replace(Group(**stored), trajectories=trajectories)


def trajectory_to_state(trajectory: Trajectory) -> dict[str, Any]:
    return vars(trajectory) | {"sequences": [_sequence_to_state(sequence) for sequence in trajectory.sequences]}


def trajectory_from_state(stored: dict[str, Any]) -> Trajectory:
    sequences = tuple(_sequence_from_state(sequence) for sequence in stored["sequences"])
    return replace(Trajectory(**stored), sequences=sequences)


def _sequence_to_state(sequence: TokenSequence) -> dict[str, Any]:
    return vars(sequence) | {"images": [{"data": image.data, "places": image.places} for image in sequence.images]}


def _sequence_from_state(stored: dict[str, Any]) -> TokenSequence:
    """A state of format 2 has no `images` or `routing`."""
    images = tuple(Image(**image) for image in stored.get("images", ()))
    return replace(TokenSequence(**stored), images=images)

"""The buffer between the rollout workers and the learner, which takes whole groups."""

import sys
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from grpo.buffer.branches import Fork, common_length, forks, whole_ids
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
    trajectories = [trajectory_to_state(trajectory) for trajectory in group.trajectories]
    return vars(group) | {"trajectories": trajectories, "images": _images_to_state(group.images)}


def group_from_state(stored: dict[str, Any]) -> Group:
    trajectories = tuple(trajectory_from_state(trajectory) for trajectory in stored["trajectories"])
    return replace(Group(**stored), trajectories=trajectories, images=_images_from_state(stored))


def trajectory_to_state(trajectory: Trajectory) -> dict[str, Any]:
    """Its sequences after the first are `branches`, which leave out what an earlier sequence has."""
    sequences = trajectory.sequences
    branches = [
        _branch_to_state(sequence, fork, sequences[fork.parent])
        for sequence, fork in zip(sequences[1:], forks(sequences), strict=True)
    ]
    return vars(trajectory) | {"sequences": [_sequence_to_state(sequences[0])], "branches": branches}


def trajectory_from_state(stored: dict[str, Any]) -> Trajectory:
    fields = dict(stored)
    sequences = [_sequence_from_state(sequence) for sequence in fields.pop("sequences")]
    for branch in fields.pop("branches", ()):
        sequences.append(_branch_from_state(branch, sequences[branch["parent"]]))
    return Trajectory(sequences=tuple(sequences), **fields)


def _branch_to_state(sequence: TokenSequence, fork: Fork, parent: TokenSequence) -> dict[str, Any]:
    routing = sequence.routing
    shared_routing = 0
    if routing is not None and parent.routing is not None:
        shared_routing = common_length(routing, parent.routing)
        routing = routing[shared_routing:]
    rest = replace(
        sequence,
        prompt_ids=sequence.prompt_ids[fork.shared :],
        images=sequence.images[fork.shared_images :],
        routing=routing,
    )
    return fork._asdict() | {"shared_routing": shared_routing, "rest": _sequence_to_state(rest)}


def _branch_from_state(stored: dict[str, Any], parent: TokenSequence) -> TokenSequence:
    rest = _sequence_from_state(stored["rest"])
    routing = rest.routing
    if routing is not None and parent.routing is not None:
        routing = np.concatenate([parent.routing[: stored["shared_routing"]], routing])
    return replace(
        rest,
        prompt_ids=np.concatenate([whole_ids(parent)[: stored["shared"]], rest.prompt_ids]),
        images=parent.images[: stored["shared_images"]] + rest.images,
        routing=routing,
    )


def _sequence_to_state(sequence: TokenSequence) -> dict[str, Any]:
    return vars(sequence) | {"images": _images_to_state(sequence.images)}


def _sequence_from_state(stored: dict[str, Any]) -> TokenSequence:
    """A state of format 2 has no `images` or `routing`."""
    return replace(TokenSequence(**stored), images=_images_from_state(stored))


def _images_to_state(images: Iterable[Image]) -> list[dict[str, Any]]:
    return [{"data": image.data, "places": image.places} for image in images]


def _images_from_state(stored: dict[str, Any]) -> tuple[Image, ...]:
    return tuple(Image(**image) for image in stored.get("images", ()))

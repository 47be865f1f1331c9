"""Changes to a scheduler's stored state: bringing an earlier layout up to date, and dropping its rewards.

The layout of format 3:

- `source`: the task source's state
- `buffer`: the `GroupBuffer`'s. A group that is still being generated is there with no trajectories.
- `unfinished`: for each such group its `group_id`, `prompt_id`, `prompt_ids`, `image_digests` and `drafts`
- `filter`: the group filter's state, if the run has one
"""

from typing import Any

from grpo.buffer import ledger
from grpo.curriculum.sources import Moves
from grpo.records import Image
from grpo.rollout.engines.interface import NOTHING

STATE_VERSION = 3

State = dict[str, Any]


def upgraded(state: State) -> State:
    """A scheduler's state in the present layout. Format 1, which checkpoints of formats 2 and 3 hold, has no number."""
    version = state.get("format_version", 1)
    if version < 2:
        state = state | {"buffer": _upgraded_buffer(state["buffer"])}
    if version < 3:  # it had no images or routing
        state = state | {"unfinished": [saved | {"image_digests": []} for saved in state["unfinished"]]}
    return state | {"format_version": STATE_VERSION}


def _upgraded_buffer(old: State) -> State:
    return {
        "format_version": ledger.STATE_VERSION,
        "group_size": old["group_size"],
        "groups": [_upgraded_group(group) for group in old["groups"]],
        "counts": old["counts"],
    }


def _upgraded_group(group: State) -> State:
    """Format 1 also had lists of advantages, and of the log-probs, rewards and versions that its responses repeat."""
    return {
        "group_id": group["group_id"],
        "prompt_id": group["prompt_id"],
        "policy_version": group["policy_version"],
        "trajectories": [_upgraded_response(response["record"]) for response in group["responses"]],
    }


def _upgraded_response(response: State) -> State:
    """In format 1 a response was its one sequence, and an episode's messages were among its extras."""
    trajectory = dict(response)
    sequence = {name: trajectory.pop(name) for name in ("prompt_ids", "ids", "logprobs", "versions", "loss_mask")}
    extras = dict(response["extras"])
    is_episode = extras.keys() >= {"messages", "env_reward", "end"}  # a reward may log a column of such a name
    messages = extras.pop("messages") if is_episode else None
    return trajectory | {"sequences": [sequence], "messages": messages, "extras": extras}


def with_rewards_dropped(state: State, moves: Moves) -> State:
    """A scheduler's state in which no held group has rewards, for a run whose data or reward code has changed.

    Single responses stay, as finished drafts, and are scored again. Episodes are played again. `moves` gives a prompt's
    new id, or None if its row is gone: its groups are then dropped as stale.
    """
    state = upgraded(state)
    buffer = state["buffer"]
    was_unfinished = {saved["group_id"]: saved for saved in state["unfinished"]}
    counts = dict(buffer["counts"])
    groups = []
    unfinished = []
    for group in buffer["groups"]:
        prompt_id = moves.get(group["prompt_id"], group["prompt_id"])
        if prompt_id is None:
            counts["dropped/stale"] += 1
            continue
        saved = was_unfinished.get(group["group_id"]) or _as_unfinished(group)
        groups.append(group | {"prompt_id": prompt_id, "trajectories": []})
        unfinished.append(saved | {"prompt_id": prompt_id})
    return state | {"buffer": buffer | {"groups": groups, "counts": counts}, "unfinished": unfinished}


def _as_unfinished(group: State) -> State:
    trajectories = group["trajectories"]
    sequence = trajectories[0]["sequences"][0]
    return {
        "group_id": group["group_id"],
        "prompt_ids": sequence["prompt_ids"],
        "image_digests": [Image(**image).digest for image in sequence.get("images", ())],
        "drafts": [_as_draft(trajectory) for trajectory in trajectories],
    }


def _as_draft(trajectory: State) -> State:
    if trajectory["messages"] is not None:
        return vars(NOTHING)
    (sequence,) = trajectory["sequences"]
    return {
        "ids": sequence["ids"],
        "logprobs": sequence["logprobs"],
        "versions": sequence["versions"],
        "finish_reason": trajectory["finish_reason"],
        "routing": sequence.get("routing"),
    }

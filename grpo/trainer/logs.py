"""What a batch adds to `metrics.jsonl` and to `rollouts/`."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from grpo.algorithms.rewards import is_flat
from grpo.records import Group, Image, Trajectory
from grpo.runtime.thumbnails import logged_images


def trajectory_metrics(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """Means leave missing rewards out, and are None where there is nothing else."""
    rewards = [trajectory.reward for trajectory in trajectories]
    lengths = [len(trajectory.completion_ids) for trajectory in trajectories]
    mean, std = _mean_and_std(rewards)
    metrics = {"reward": mean, "reward_std": std}
    for name in trajectories[0].scores:
        mean, std = _mean_and_std([trajectory.scores[name] for trajectory in trajectories])
        metrics |= {f"rewards/{name}/mean": mean, f"rewards/{name}/std": std}
    return metrics | {
        "rewards/missing": rewards.count(None),
        "completions/count": len(trajectories),
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(trajectory.finish_reason == "length" for trajectory in trajectories),
    }


def batch_metrics(groups: Sequence[Group], version: int) -> dict[str, Any]:
    """`version` is that of the weights that were trained on the batch."""
    staleness = [version - group.policy_version for group in groups]
    return trajectory_metrics([trajectory for group in groups for trajectory in group.trajectories]) | {
        "frac_reward_zero_std": fmean(is_flat(group.rewards) for group in groups),
        "staleness/max": max(staleness),
        "staleness/mean": fmean(staleness),
    }


def rollout_rows(groups: Sequence[Group], step: int, max_tokens: int) -> Iterator[dict[str, Any]]:
    """A row for each trajectory of the groups that fit in about `max_tokens`."""
    for group in _groups_to_log(groups, max_tokens):
        for trajectory in group.trajectories:
            (sequence,) = trajectory.sequences  # the row's format has room for one
            messages = {} if trajectory.messages is None else {"messages": trajectory.messages}
            yield {
                "step": step,
                "group_id": group.group_id,
                "prompt_id": group.prompt_id,
                "prompt": trajectory.prompt,
                "string_prompt": trajectory.string_prompt,
                **logged_images(sequence.images),
                "completion": trajectory.text,
                "reward": trajectory.reward,
                "advantage": trajectory.advantage,
                "finish_reason": trajectory.finish_reason,
                "rewards": trajectory.scores,
                "extras": messages | trajectory.extras,
                "prompt_ids": sequence.prompt_ids.tolist(),
                "completion_ids": sequence.ids.tolist(),
                "logprobs": sequence.logprobs.tolist(),
                "versions": sequence.versions.tolist(),
                "loss_mask": sequence.loss_mask.astype(int).tolist(),
            }


def rollout_images(groups: Sequence[Group], max_tokens: int) -> list[Image]:
    """The pictures that `rollout_rows` names."""
    logged = _groups_to_log(groups, max_tokens)
    return [image for group in logged for image in group.trajectories[0].sequences[0].images]


def _groups_to_log(groups: Sequence[Group], max_tokens: int) -> list[Group]:
    """Whole groups at even intervals: choosing by size would hide the long responses."""
    if not max_tokens:
        return []
    sequences = [sequence for group in groups for trajectory in group.trajectories for sequence in trajectory.sequences]
    tokens = sum(len(sequence.prompt_ids) + len(sequence.ids) for sequence in sequences)
    count = min(len(groups), max(1, len(groups) * max_tokens // tokens))
    return [groups[index * len(groups) // count] for index in range(count)]


def _mean_and_std(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    present = [value for value in values if value is not None]
    if not present:
        return None, None
    return fmean(present), float(np.std(present))

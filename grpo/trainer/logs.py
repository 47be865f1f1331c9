"""What a batch adds to `metrics.jsonl` and to `rollouts/`."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from grpo.algorithms.rewards import is_flat
from grpo.buffer.branches import Fork, distinct_tokens, forks
from grpo.records import Group, Image, TokenSequence, Trajectory
from grpo.runtime.response_rows import logged_task
from grpo.runtime.thumbnails import logged_images


def logged_reward(trajectory: Trajectory) -> float | None:
    """Its total, or None in a run that has no rewards."""
    return trajectory.reward if trajectory.scores else None


def trajectory_metrics(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """Means leave missing rewards out, and are None where there is nothing else."""
    lengths = [len(trajectory.completion_ids) for trajectory in trajectories]
    mean, std = _mean_and_std([logged_reward(trajectory) for trajectory in trajectories])
    metrics = {"reward": mean, "reward_std": std}
    for name in trajectories[0].scores:
        mean, std = _mean_and_std([trajectory.scores[name] for trajectory in trajectories])
        metrics |= {f"rewards/{name}/mean": mean, f"rewards/{name}/std": std}
    return metrics | {
        "rewards/missing": sum(trajectory.reward is None for trajectory in trajectories),
        "completions/count": len(trajectories),
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(trajectory.finish_reason == "length" for trajectory in trajectories),
    }


def batch_metrics(groups: Sequence[Group], version: int) -> dict[str, Any]:
    """`version` is that of the weights that were trained on the batch."""
    staleness = [version - group.policy_version for group in groups]
    metrics = trajectory_metrics([trajectory for group in groups for trajectory in group.trajectories])
    has_rewards = metrics["reward"] is not None
    return metrics | {
        "frac_reward_zero_std": fmean(is_flat(group.rewards) for group in groups) if has_rewards else None,
        "staleness/max": max(staleness),
        "staleness/mean": fmean(staleness),
    }


def rollout_rows(groups: Sequence[Group], step: int, max_tokens: int) -> Iterator[dict[str, Any]]:
    """A row for each trajectory of the groups that fit in about `max_tokens`."""
    for group in _groups_to_log(groups, max_tokens):
        for trajectory in group.trajectories:
            first, *later = trajectory.sequences
            branches = list(map(_branch, later, forks(trajectory.sequences)))
            task = {} if group.prompt is None else logged_task(group.prompt, group.images, trajectory)
            messages = {} if trajectory.messages is None else {"messages": trajectory.messages}
            yield {
                "step": step,
                "group_id": group.group_id,
                "prompt_id": group.prompt_id,
                **task,
                "prompt": trajectory.prompt,
                "string_prompt": trajectory.string_prompt,
                **logged_images(first.images),
                "completion": trajectory.text,
                "reward": logged_reward(trajectory),
                "advantage": trajectory.advantage,
                "finish_reason": trajectory.finish_reason,
                "rewards": trajectory.scores,
                "extras": messages | trajectory.extras,
                "prompt_ids": first.prompt_ids.tolist(),
                **_after_prompt(first),
                **({"branches": branches} if branches else {}),
            }


def rollout_images(groups: Sequence[Group], max_tokens: int) -> list[Image]:
    """The pictures that `rollout_rows` names, each once."""
    images: list[Image] = []
    for group in _groups_to_log(groups, max_tokens):
        images += group.images
        images += (image for trajectory in group.trajectories for image in trajectory.images)
    return list({image.data: image for image in images}.values())


def _branch(sequence: TokenSequence, fork: Fork) -> dict[str, Any]:
    """A later sequence of an episode, less the leading ids and images that it has in common with its parent."""
    return {
        "parent": fork.parent,
        "shared": fork.shared,
        "prompt_ids": sequence.prompt_ids[fork.shared :].tolist(),
        **_after_prompt(sequence),
        **({"shared_images": fork.shared_images} if fork.shared_images else {}),
        **logged_images(sequence.images[fork.shared_images :]),
    }


def _after_prompt(sequence: TokenSequence) -> dict[str, Any]:
    return {
        "completion_ids": sequence.ids.tolist(),
        "logprobs": sequence.logprobs.tolist(),
        "versions": sequence.versions.tolist(),
        "loss_mask": sequence.loss_mask.astype(int).tolist(),
    }


def _groups_to_log(groups: Sequence[Group], max_tokens: int) -> list[Group]:
    """Whole groups at even intervals: choosing by size would hide the long responses."""
    if not max_tokens:
        return []
    tokens = sum(distinct_tokens(trajectory.sequences) for group in groups for trajectory in group.trajectories)
    count = min(len(groups), max(1, len(groups) * max_tokens // max(tokens, 1)))
    return [groups[index * len(groups) // count] for index in range(count)]


def _mean_and_std(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    present = [value for value in values if value is not None]
    if not present:
        return None, None
    return fmean(present), float(np.std(present))

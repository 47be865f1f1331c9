"""What a batch adds to `metrics.jsonl` and to `rollouts/`."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from grpo.buffer import GroupBufferEntry
from grpo.buffer.advantages import is_flat
from grpo.records import Response


def response_metrics(responses: Sequence[Response]) -> dict[str, Any]:
    """Means leave missing rewards out, and are None where there is nothing else."""
    rewards = [response.reward for response in responses]
    lengths = [len(response.ids) for response in responses]
    metrics = dict(zip(("reward", "reward_std"), _mean_and_std(rewards), strict=True))
    for name in responses[0].scores:
        mean, std = _mean_and_std([response.scores[name] for response in responses])
        metrics |= {f"rewards/{name}/mean": mean, f"rewards/{name}/std": std}
    return metrics | {
        "rewards/missing": rewards.count(None),
        "completions/count": len(responses),
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(response.finish_reason == "length" for response in responses),
    }


def batch_metrics(groups: Sequence[GroupBufferEntry], version: int) -> dict[str, Any]:
    return response_metrics([response for group in groups for response in group.responses]) | {
        "frac_reward_zero_std": fmean(is_flat(group.rewards) for group in groups),
        "staleness/max": max(version - group.policy_version for group in groups),
        "staleness/mean": fmean(version - group.policy_version for group in groups),
    }


def rollout_rows(groups: Sequence[GroupBufferEntry], step: int, max_tokens: int) -> Iterator[dict[str, Any]]:
    """Past `max_tokens`, whole groups at even intervals: choosing by size would hide the long responses."""
    tokens = sum(len(response.prompt_ids) + len(response.ids) for group in groups for response in group.responses)
    kept = min(len(groups), max(1, len(groups) * max_tokens // tokens)) if max_tokens else 0
    for group in (groups[index * len(groups) // kept] for index in range(kept)):
        for response, advantage in zip(group.responses, group.advantages, strict=True):
            yield {
                "step": step,
                "group_id": group.group_id,
                "prompt_id": group.prompt_id,
                "prompt": response.prompt,
                "string_prompt": response.string_prompt,
                "completion": response.text,
                "reward": response.reward,
                "advantage": advantage,
                "finish_reason": response.finish_reason,
                "rewards": response.scores,
                "extras": response.extras,
                "prompt_ids": response.prompt_ids.tolist(),
                "completion_ids": response.ids.tolist(),
                "logprobs": response.logprobs.tolist(),
                "versions": response.versions.tolist(),
                "loss_mask": response.loss_mask.astype(int).tolist(),
            }


def _mean_and_std(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    present = [value for value in values if value is not None]
    return (fmean(present), float(np.std(present))) if present else (None, None)

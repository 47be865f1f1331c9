"""Decides which GPUs the servers get."""

import torch

from grpo.rollout.config import RolloutConfig, VllmConfig
from grpo.runtime.errors import UserError


def worker_gpus(rollout: RolloutConfig, learner: torch.device) -> int:
    """How many GPUs each Ray worker gets."""
    default = rollout.vllm.tensor_parallel_size if learner.type == "cuda" else 0
    return default if rollout.ray.gpus is None else rollout.ray.gpus


def assign_gpus(config: VllmConfig, visible: list[str], learners: list[int]) -> list[list[str]]:
    """Each managed server's GPUs. By default they are those that the learner leaves, and its own if those are too few.

    `learners` are indices into `visible`. On a machine without GPUs, each server gets an empty list.
    """
    size = config.tensor_parallel_size
    if not visible:
        if config.gpus or size > 1:
            raise UserError("rollout.vllm.gpus and tensor_parallel_size need GPUs, and this machine shows none.")
        return [[] for _ in range(config.servers or 1)]
    if len(set(config.gpus)) < len(config.gpus) or any(index >= len(visible) for index in config.gpus):
        raise UserError(f"rollout.vllm.gpus = {config.gpus}: name each once, from 0 to {len(visible) - 1}.")
    others = [index for index in range(len(visible)) if index not in learners]
    least = size * (config.servers or 1)
    offered = config.gpus or (others if len(others) >= least else [*others, *learners])
    servers = config.servers or max(1, len(offered) // size)
    if len(offered) < least or (config.gpus and len(offered) != servers * size):
        where = " in rollout.vllm.gpus" if config.gpus else ""
        raise UserError(
            f"rollout.vllm: {servers} servers x tensor_parallel_size {size} take {servers * size} GPUs, "
            f"and there are {len(offered)}{where}."
        )
    return [[visible[index] for index in offered[first : first + size]] for first in range(0, servers * size, size)]

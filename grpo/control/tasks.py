"""Gives each environment a task from the curriculum whenever it resets, and reports each episode's return."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo.curriculum.config import CurriculumConfig
from grpo.curriculum.space import Parameters
from grpo.curriculum.stream import Outcome, TaskStream
from grpo.runtime.errors import UserError


class EpisodeTasks:
    """The task that each environment is playing, and its return so far."""

    def __init__(self, env: Any, config: CurriculumConfig, seed: int) -> None:
        if not hasattr(env, "set_tasks"):
            raise UserError("A curriculum needs the environment to have a method set_tasks(env_ids, parameters).")
        self._env = env
        self._stream = TaskStream(config, seed)
        self._current: dict[int, Parameters] = {}
        self._returns = torch.zeros(env.num_envs, dtype=torch.float64)
        self._partial: set[int] = set()  # episodes whose return says little of their task

    def begin(self, at_random_lengths: bool) -> None:
        """Assigns the first tasks, unless there are some."""
        if not self._current:
            self._assign(range(self._env.num_envs))
        if at_random_lengths:
            self._partial = set(self._current)

    def count(self, rewards: Tensor, dones: Tensor) -> list[int]:
        """Adds a step's rewards to the returns. Returns the environments whose episode has ended."""
        self._returns = self._returns.to(rewards.device) + rewards
        return dones.nonzero().flatten().tolist()

    def replace(self, ended: Sequence[int]) -> list[Outcome]:
        """Gives these environments new tasks. Returns the outcomes of their last, which the curriculum has seen."""
        outcomes = [
            {"parameters": self._current[index], "performance": total}
            for index, total in zip(ended, self._returns[ended].tolist(), strict=True)
            if index not in self._partial
        ]
        self._stream.observe(outcomes)
        self._assign(ended)
        return outcomes

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)

    def _assign(self, indices: Sequence[int]) -> None:
        self._returns[list(indices)] = 0  # first, since an interrupt may land in a long proposal
        tasks = self._stream.take(len(indices))
        set_tasks(self._env, indices, tasks)
        self._current |= zip(indices, tasks, strict=True)
        self._partial.difference_update(indices)


def set_tasks(env: Any, indices: Sequence[int], tasks: Sequence[Parameters]) -> None:
    """Calls the environment's `set_tasks`, which takes a tensor for each parameter."""
    columns = {name: torch.tensor([task[name] for task in tasks], device=env.device) for name in tasks[0]}
    env.set_tasks(torch.tensor(indices, device=env.device), columns)

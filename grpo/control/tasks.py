"""Gives each episode a task from the curriculum, and reports the episode's return."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.curriculum.config import ControlCurriculumConfig
from grpo.curriculum.episodes import EpisodeStream
from grpo.curriculum.space import Parameters, Points
from grpo.curriculum.stream import Outcome
from grpo.runtime.errors import UserError

LOGGED_ENVS = 64  # the episodes of these first environments stand for all in the log, which would else fill the disk
BLOCK_STEPS = 16  # between two reads of the device, for an environment that takes its tasks ahead

EnvIds = NDArray[np.intp]


class Ended(NamedTuple):
    """The episodes that one step ended."""

    env_ids: EnvIds
    points: Points  # their tasks
    returns: NDArray[np.float64]
    is_whole: NDArray[np.bool_]  # the return of one that began at a random length says little of its task


class EpisodeTasks:
    """The task that each environment is playing, and its return so far. Both are kept on the host.

    `set_tasks` must be told which environments have reset, so the host waits for the device at every step. An
    environment with `set_next_tasks` takes up a task by itself when it resets, so its steps are read in blocks.
    """

    def __init__(self, env: Any, config: ControlCurriculumConfig, seed: int) -> None:
        if not hasattr(env, "set_tasks"):
            raise UserError("A curriculum needs the environment to have a method set_tasks(env_ids, parameters).")
        self._env = env
        self._stream = EpisodeStream(config, env.num_envs, seed)
        # Tasks set ahead are replaced whether or not they were played, so none could be sure of its repeats.
        self._sets_ahead = hasattr(env, "set_next_tasks") and self._stream.num_repeat == 1
        self._has_begun = False
        self._current = np.zeros((env.num_envs, len(config.parameters)))
        self._next = self._current.copy()  # what each environment plays once it resets
        self._returns = np.zeros(env.num_envs)
        self._is_whole = np.ones(env.num_envs, dtype=bool)
        self._unread: list[Tensor] = []  # each step's rewards and dones, on the device
        self._ended: list[Ended] = []

    def begin(self, at_random_lengths: bool) -> None:
        """Assigns the first tasks, unless there are some."""
        if not self._has_begun:
            self._assign(np.arange(self._env.num_envs))
            if self._sets_ahead:
                self._assign_ahead()
            self._has_begun = True
        if at_random_lengths:
            self._read()
            self._is_whole[:] = False

    def count(self, rewards: Tensor, dones: Tensor) -> list[Ended]:
        """Counts a step. If it returns any episodes, pass them to `replace` before the next."""
        self._unread.append(torch.stack([rewards, dones.to(rewards.dtype)]))
        self._stream.count_step()
        if self._sets_ahead and len(self._unread) < BLOCK_STEPS:
            return []
        self._read()
        ended = self._ended
        self._ended = []
        return ended

    def replace(self, ended: Sequence[Ended]) -> list[Outcome]:
        """Reports these episodes to the curriculum, and hands out new tasks. Returns the outcomes to log."""
        env_ids, points, returns, is_whole = map(np.concatenate, zip(*ended, strict=True))
        self._stream.observe(points[is_whole], returns[is_whole])
        if self._sets_ahead:
            self._assign_ahead()
        else:
            self._assign(env_ids)
        is_logged = is_whole & (env_ids < LOGGED_ENVS)
        return [
            {"parameters": self._stream.space.task_at(point), "performance": total}
            for point, total in zip(points[is_logged], returns[is_logged].tolist(), strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)

    def close(self) -> None:
        """Ends the active sampler's process."""
        self._stream.close()

    def _read(self) -> None:
        """Brings the unread steps to the host in one transfer, and follows each environment through them."""
        if not self._unread:
            return
        steps = torch.stack(self._unread).cpu().numpy()
        self._unread = []
        for rewards, dones in steps:
            self._returns += rewards
            env_ids = np.flatnonzero(dones)
            if len(env_ids):
                ended = Ended(env_ids, self._current[env_ids], self._returns[env_ids], self._is_whole[env_ids])
                self._ended.append(ended)
                self._current[env_ids] = self._next[env_ids]
                self._returns[env_ids] = 0
                self._is_whole[env_ids] = True

    def _assign(self, env_ids: EnvIds) -> None:
        """Sets the tasks of the episodes that these environments have just begun."""
        points = self._stream.take(len(env_ids))
        self._env.set_tasks(torch.tensor(env_ids, device=self._env.device), self._parameters(points))
        self._current[env_ids] = points
        self._next[env_ids] = points

    def _assign_ahead(self) -> None:
        """Sets every environment's next task. Those not yet played are replaced too, by ones from newer results."""
        points = self._stream.take(self._env.num_envs)
        self._env.set_next_tasks(self._parameters(points))
        self._next = points

    def _parameters(self, points: Points) -> dict[str, Tensor]:
        """A tensor for each parameter, on the environment's device."""
        space = self._stream.space
        return {
            name: torch.tensor(values).to(self._env.device, torch.long if space.ranges[name].integer else torch.float)
            for name, values in space.columns_at(points).items()
        }


def set_tasks(env: Any, indices: Sequence[int], tasks: Sequence[Parameters]) -> None:
    """Calls the environment's `set_tasks`, which takes a tensor for each parameter."""
    columns = {name: torch.tensor([task[name] for task in tasks], device=env.device) for name in tasks[0]}
    env.set_tasks(torch.tensor(indices, device=env.device), columns)

"""Two small tasks in torch with the interface of rsl_rl's `VecEnv`, to try a runner or a curriculum with no simulator.

They run on any device, and their `step` never makes the host wait for it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from grpo.runtime.errors import UserError


class _TorchEnv(ABC):
    """Environments whose states are the rows of one tensor. An episode that ends starts again in the same step.

    Actions are clipped to [-1, 1]. No tensor that was handed out is written to again, as rsl_rl requires.
    """

    num_actions = 2
    max_episode_length: int

    def __init__(self, num_envs: int, device: str | torch.device, seed: int) -> None:
        if num_envs < 1:
            raise UserError(f"num_envs must be at least 1, not {num_envs}.")
        self.num_envs = num_envs
        self.device = torch.device(device)
        self.cfg = {"task": type(self).__name__, "num_envs": num_envs, "seed": seed}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._generator = torch.Generator(device).manual_seed(seed)
        self._state = self._starts()

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self._observe()}, [self.num_envs], device=self.device)

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        if actions.shape != (self.num_envs, self.num_actions):
            raise UserError(f"actions must have the shape {[self.num_envs, self.num_actions]}, not {[*actions.shape]}.")
        rewards, terminated = self._advance(actions.detach().clamp(-1, 1))
        self.episode_length_buf = self.episode_length_buf + 1
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~terminated
        dones = terminated | time_outs
        final = self.get_observations()
        self._restart(dones)
        extras = {"time_outs": time_outs, "final_observation": final, "final_obs": final}  # rsl_rl reads the last
        return self.get_observations(), rewards, dones.long(), extras

    def _restart(self, chosen: Tensor) -> None:
        """Starts new episodes where the mask is on. Starts are drawn for all, so that the host need not count them."""
        self._state = self._starts().where(chosen[:, None], self._state)
        self.episode_length_buf = self.episode_length_buf.masked_fill(chosen, 0)

    def _uniform(self, low: float, high: float) -> Tensor:
        """A random number for each environment."""
        return torch.empty(self.num_envs, device=self.device).uniform_(low, high, generator=self._generator)

    @abstractmethod
    def _starts(self) -> Tensor:
        """A first state for every environment, [environments, features]."""

    @abstractmethod
    def _observe(self) -> Tensor:
        """What the policy sees of the state, [environments, features]."""

    @abstractmethod
    def _advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Moves the state on by one step. Returns the rewards, and which states are terminal."""


class Reach(_TorchEnv):
    """A level arm of two links, driven by the torques at its joints, must bring its tip to a target and hold it there.

    Each step costs the tip's distance from the target in metres, and a little for the torques. The arm starts at rest
    in any pose, and the target is anywhere from 0.2 to 0.9 m from the shoulder. An episode lasts 50 steps of 0.05 s.

    The policy sees the cosines and sines of the two joints, their speeds, the target, and the way from the tip to it.
    """

    max_episode_length = 50

    _SECONDS = 0.05  # of a step
    _LENGTH = 0.5  # of each link, in m
    _MASS = 1.0  # at the end of each link, in kg
    _ROTOR_INERTIA = 0.1  # of each joint, in kg m^2
    _DAMPING = 1.0  # in N m s
    _TORQUE = 5.0  # at an action of 1, in N m
    _TORQUE_COST = 0.01

    def __init__(self, num_envs: int = 1024, device: str | torch.device = "cpu", seed: int = 0) -> None:
        super().__init__(num_envs, device, seed)

    def _starts(self) -> Tensor:
        """The joints' angles, their speeds, and the target."""
        angles = torch.stack([self._uniform(-math.pi, math.pi), self._uniform(-math.pi, math.pi)], 1)
        target = self._uniform(0.2, 0.9)[:, None] * _direction(self._uniform(-math.pi, math.pi))
        return torch.cat([angles, torch.zeros_like(angles), target], 1)

    def _observe(self) -> Tensor:
        angles, speeds, target = self._state.chunk(3, 1)
        return torch.cat([angles.cos(), angles.sin(), speeds, target, target - self._tip(angles)], 1)

    def _advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        angles, speeds, target = self._state.chunk(3, 1)
        torques = self._TORQUE * actions - self._DAMPING * speeds
        speeds = speeds + self._SECONDS * self._accelerations(angles, speeds, torques)
        angles = angles + self._SECONDS * speeds
        self._state = torch.cat([angles, speeds, target], 1)
        rewards = -(target - self._tip(angles)).norm(dim=1) - self._TORQUE_COST * actions.square().sum(1)
        return rewards, torch.zeros_like(rewards, dtype=torch.bool)

    def _accelerations(self, angles: Tensor, speeds: Tensor, torques: Tensor) -> Tensor:
        """Solves the arm's equations of motion: inertia matrix x accelerations = torques - Coriolis terms."""
        link = self._MASS * self._LENGTH**2
        bend = angles[:, 1]
        shoulder_speed, elbow_speed = speeds.unbind(1)
        shoulder_inertia = link * (3 + 2 * bend.cos()) + self._ROTOR_INERTIA
        elbow_inertia = link + self._ROTOR_INERTIA
        coupling = link * (1 + bend.cos())
        on_shoulder = torques[:, 0] + link * bend.sin() * elbow_speed * (2 * shoulder_speed + elbow_speed)
        on_elbow = torques[:, 1] - link * bend.sin() * shoulder_speed**2
        determinant = shoulder_inertia * elbow_inertia - coupling**2
        shoulder = elbow_inertia * on_shoulder - coupling * on_elbow
        elbow = shoulder_inertia * on_elbow - coupling * on_shoulder
        return torch.stack([shoulder, elbow], 1) / determinant[:, None]

    def _tip(self, angles: Tensor) -> Tensor:
        return self._LENGTH * (_direction(angles[:, 0]) + _direction(angles.sum(1)))


class Dock(_TorchEnv):
    """A puck with no friction, pushed by thrusters along two axes, must stop at a dock. Only that is rewarded.

    It has docked when it is within 0.1 m and slower than 0.2 m/s. That earns 1 and ends the episode, which otherwise
    lasts 40 steps of 0.1 s. So a mean return is a rate of success. The policy sees the puck's place, with the dock at
    the origin, and its velocity.

    The task's one parameter is the `distance` at which the puck starts, at rest and in any direction. It is meant to
    range over `DISTANCES`. Until a task is set, each environment has its own distance, spread evenly over them.
    """

    DISTANCES = (0.15, 3.0)  # in m
    max_episode_length = 40

    _SECONDS = 0.1  # of a step
    _ACCELERATION = 1.0  # at an action of 1, in m/s^2
    _RADIUS = 0.1
    _SPEED_LIMIT = 0.2

    def __init__(self, num_envs: int = 1024, device: str | torch.device = "cpu", seed: int = 0) -> None:
        nearest, farthest = self.DISTANCES
        shares = (torch.arange(max(num_envs, 0), device=device) + 0.5) / num_envs
        self._distances = nearest + (farthest - nearest) * shares  # for each environment's next start
        super().__init__(num_envs, device, seed)

    def set_tasks(self, env_ids: Tensor, parameters: Mapping[str, Tensor]) -> None:
        """Gives those environments their distances, and starts their episodes again."""
        self._distances = self._distances.index_copy(0, env_ids, self._distances_in(parameters))
        self._restart(torch.zeros_like(self._distances, dtype=torch.bool).index_fill(0, env_ids, True))

    def set_next_tasks(self, parameters: Mapping[str, Tensor]) -> None:
        """Gives every environment the distance for the episodes that it starts from now on."""
        self._distances = self._distances_in(parameters)

    def _distances_in(self, parameters: Mapping[str, Tensor]) -> Tensor:
        if set(parameters) != {"distance"}:
            raise UserError(f"Dock has one parameter, distance, and was given: {', '.join(parameters)}.")
        return parameters["distance"].to(self._distances, copy=True)

    def _starts(self) -> Tensor:
        """The puck's place and its velocity."""
        place = self._distances[:, None] * _direction(self._uniform(-math.pi, math.pi))
        return torch.cat([place, torch.zeros_like(place)], 1)

    def _observe(self) -> Tensor:
        return self._state.clone()

    def _advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        place, velocity = self._state.chunk(2, 1)
        velocity = velocity + self._SECONDS * self._ACCELERATION * actions
        place = place + self._SECONDS * velocity
        self._state = torch.cat([place, velocity], 1)
        has_docked = (place.norm(dim=1) < self._RADIUS) & (velocity.norm(dim=1) < self._SPEED_LIMIT)
        return has_docked.float(), has_docked


def _direction(angles: Tensor) -> Tensor:
    """The unit vector at each angle, [angles, 2]."""
    return torch.stack([angles.cos(), angles.sin()], 1)

"""The policy, from raw observations to actions in the environment's units. Inside it an action lies in [-1, 1]."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grpo.control.ensemble import Ensemble
from grpo.control.losses import gaussian
from grpo.control.observations import joined
from grpo.runtime.errors import UserError

_STD_FLOOR = 0.01  # added, so that a feature that has hardly varied yet is not blown up


class Normalizer(nn.Module):
    """Standardises observations by the mean and deviation of all that it has observed. Until then it changes none."""

    sums: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, dim, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("std", torch.ones(dim))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std

    @staticmethod
    def power_sums(obs: Tensor) -> Tensor:
        """The count, sum and sum of squares, [3, features]. Those of several ranks add up."""
        obs = obs.double()
        return torch.stack([torch.ones_like(obs), obs, obs * obs]).sum(1)

    def observe(self, power_sums: Tensor) -> None:
        self.sums += power_sums
        _, mean, mean_square = self.sums / self.sums[0]
        self.mean.copy_(mean)
        self.std.copy_((mean_square - mean * mean).clamp(min=0).sqrt() + _STD_FLOOR)


class SACPolicy(nn.Module):
    """The actor with its normaliser and action bounds. Called, it gives the mean action, in the environment's units."""

    center: Tensor
    radius: Tensor

    def __init__(self, obs_dim: int, hidden_dims: Sequence[int], low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.groups: Sequence[str] = ("policy",)  # what it takes from a dict of observations
        self.normalizer = Normalizer(obs_dim)
        self.actor = Ensemble(1, [obs_dim, *hidden_dims, 2 * len(low)])
        self.register_buffer("center", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)

    def forward(self, obs: Tensor | Mapping[str, Any]) -> Tensor:
        obs = obs if isinstance(obs, Tensor) else joined(obs, self.groups, self.center.device)
        width = len(self.normalizer.mean)
        if obs.shape[-1] != width:  # a width of 1 would broadcast
            raise UserError(
                f"The policy takes {width} features, and got the shape {list(obs.shape)}. "
                "In a dict, each group has a row for each environment."
            )
        joints = len(self.center)
        rows = obs.to(self.center).reshape(-1, width)
        mean = self.actor(self.normalizer(rows))[0, :, :joints]
        return self._scaled(mean.tanh()).reshape(*obs.shape[:-1], joints)

    def explore(self, obs: Tensor, generator: torch.Generator, is_uniform: bool) -> Tensor:
        """Samples actions, from the actor's distribution or uniformly within the bounds."""
        if is_uniform:
            return self._scaled(obs.new_empty(len(obs), len(self.center)).uniform_(-1, 1, generator=generator))
        mean, log_std, _ = gaussian(self.actor(self.normalizer(obs))[0])
        return self._scaled(torch.normal(mean, log_std.exp(), generator=generator).tanh())

    def _scaled(self, actions: Tensor) -> Tensor:
        return actions * self.radius + self.center

"""The policy, from raw observations to actions in the environment's units. Inside it an action lies in [-1, 1]."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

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
    """The actor with its normaliser and action bounds. Called, it gives the mean action, in the environment's units.

    Where it has an `average` of the actor, that gives the mean action, and the actor itself only explores.

    A joint whose bounds are equal is held there. The networks know only the others, the free joints.
    """

    center: Tensor
    radius: Tensor
    free_joints: Tensor
    columns: Tensor  # for each joint, the actor's output that moves it; any, for one that is held

    def __init__(self, network: Any, obs_dim: int, hidden_dims: Sequence[int], low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.groups: Sequence[str] = ("policy",)  # what it takes from a dict of observations
        self.obs_dim = obs_dim
        is_free = low < high
        self.normalizer = Normalizer(obs_dim)
        self.actor = network(1, [obs_dim, *hidden_dims, 2 * int(is_free.sum())])
        self.average: nn.Module | None = None
        self.register_buffer("center", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)
        self.register_buffer("free_joints", is_free.nonzero()[:, 0], persistent=False)
        self.register_buffer("columns", (is_free.cumsum(0) - 1).clamp(min=0), persistent=False)

    def forward(self, obs: Tensor | Mapping[str, Any]) -> Tensor:
        obs = obs if isinstance(obs, Tensor) else joined(obs, self.groups, self.center.device)
        width = self.obs_dim
        if obs.shape[-1] != width:  # a width of 1 would broadcast
            raise UserError(
                f"The policy takes {width} features, and got the shape {list(obs.shape)}. "
                "In a dict, each group has a row for each environment."
            )
        rows = obs.type_as(self.center).reshape(-1, width)  # `to` would fix the device in a trace
        mean = (self.average or self.actor)(self.normalizer(rows))[0, :, : len(self.free_joints)]
        return self._scaled(mean.tanh()).reshape(*obs.shape[:-1], len(self.center))

    def reset(self, dones: Tensor | None = None) -> None:
        """Does nothing, since the policy has no memory. rsl_rl's users call it after each step."""

    def explore(self, obs: Tensor, generator: torch.Generator, is_uniform: bool) -> Tensor:
        """Samples actions, from the actor's distribution or uniformly within the bounds."""
        if is_uniform:
            return self._scaled(obs.new_empty(len(obs), len(self.free_joints)).uniform_(-1, 1, generator=generator))
        mean, log_std, _ = gaussian(self.actor(self.normalizer(obs))[0])
        noise = torch.randn(
            mean.shape, generator=generator, device=mean.device
        )  # `normal` would wait, to check the std
        return self._scaled(torch.addcmul(mean, log_std.exp_(), noise).tanh_())

    def unscaled(self, actions: Tensor) -> Tensor:
        """From actions in the environment's units, those of the free joints in [-1, 1]."""
        return ((actions - self.center) / self.radius).index_select(1, self.free_joints)

    def _scaled(self, actions: Tensor) -> Tensor:
        return actions.index_select(1, self.columns) * self.radius + self.center

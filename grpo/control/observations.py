"""An environment's named groups of observations, as the flat tensors that networks take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo.runtime.errors import UserError


def joined(obs: Mapping[str, Any], groups: Sequence[str], device: torch.device, where: str = "") -> Tensor:
    """The groups side by side, [environments, features]. It is a copy, since a simulator may reuse its tensors."""
    parts = [_group(obs, name, where).to(device, torch.float32) for name in groups]
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1)


def is_finite(values: Tensor) -> bool:
    """Whether all values are finite, told by one sum, at a fraction of the cost of `isfinite`."""
    return math.isfinite(values.sum(dtype=torch.float64))


def group_names(obs: Mapping[str, Any]) -> list[str]:
    if not hasattr(obs, "keys"):
        raise UserError(f"Observations must be a TensorDict or a dict of groups, not a {type(obs).__name__}.")
    return list(obs.keys())


def _group(obs: Mapping[str, Any], name: str, where: str) -> Tensor:
    group = obs.get(name) if hasattr(obs, "keys") else None
    if group is None:
        offered = ", ".join(group_names(obs))
        raise UserError(f"{where or 'obs_groups'}: there is no observation group {name!r}. On offer: {offered}.")
    if hasattr(group, "keys"):
        raise UserError(f"The observation group {name!r} holds separate terms. Have the environment concatenate them.")
    return torch.as_tensor(group)

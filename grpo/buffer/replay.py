"""Transitions for an off-policy learner, in one preallocated tensor on its device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.runtime.errors import UserError


class Transitions(NamedTuple):
    """A batch of transitions, whose target is `rewards + discounts * value(next_obs)`.

    `rewards` and `discounts` are [rows], and the rest [rows, features].
    """

    obs: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_obs: Tensor


class ReplayBuffer:
    """A ring of n-step transitions.

    A row starts as one step, and the next n - 1 steps of its episode each extend it in place. So every row is
    a valid, if shorter, return at any time, and a batch is a single gather.
    """

    def __init__(
        self, capacity: int, obs_dim: int, n_act: int, num_envs: int, n_steps: int, device: torch.device
    ) -> None:
        if capacity < n_steps * num_envs:
            raise UserError(f"buffer_size is {capacity}, but must hold {n_steps} steps of {num_envs} environments.")
        self._widths = [obs_dim, n_act, 1, 1, obs_dim]
        try:
            self._rows = torch.empty(capacity, sum(self._widths), device=device)
        except RuntimeError:
            size = f"{4 * capacity * sum(self._widths) / 1e9:,.1f} GB"
            raise UserError(f"buffer_size = {capacity} takes {size}, which {device} does not have free.") from None
        self._columns = self._as_transitions(self._rows)
        self._size = 0
        self._next = 0  # the row that is written next
        # For each age and environment, the row that its next step extends, or -1.
        self._growing = torch.full((n_steps - 1, num_envs), -1, device=device)

    def __len__(self) -> int:
        return self._size

    def saved_bytes(self, more: int) -> int:
        """The size of its state once that many more transitions have come."""
        return min(self._size + more, len(self._rows)) * self._rows[0].nbytes

    def add(self, step: Transitions, ended: Tensor, usable: Tensor | None = None) -> None:
        """Takes one step of every environment. One that is not `usable` is left out, and extends nothing."""
        rows = torch.column_stack(step)
        rows = rows if usable is None else rows[usable]
        places = torch.arange(self._next, self._next + len(rows), device=rows.device) % len(self._rows)
        if len(self._growing):
            newest = places
            if usable is not None:
                self._growing[:, ~usable] = -1
                newest = torch.full_like(self._growing[0], -1).masked_scatter(usable, places)
            self._extend(step)
            self._growing[:] = torch.cat([newest[None], self._growing[:-1]]).masked_fill(ended, -1)
        self._rows[places] = rows
        self._next = (self._next + len(rows)) % len(self._rows)
        self._size = min(self._size + len(rows), len(self._rows))

    def cut(self) -> None:
        """Says that the next step may not follow from the last."""
        self._growing.fill_(-1)

    def sample(self, size: int, generator: torch.Generator) -> Transitions:
        places = torch.randint(self._size, (size,), generator=generator, device=self._rows.device)
        return self._as_transitions(self._rows.index_select(0, places))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows[: self._size].to("cpu", copy=True), "next": self._next}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces what it holds. If there is less room now, the newest rows are kept."""
        capacity = len(self._rows)
        rows = state["rows"]
        if rows.shape[1] != self._rows.shape[1]:
            raise UserError("The saved replay buffer has other observations or joints. Load the rest without it.")
        next_row = state["next"]
        if len(rows) != capacity:
            rows = rows.roll(-next_row, 0)[-capacity:]  # oldest first
            next_row = len(rows)
        self._size = len(rows)
        self._next = next_row % capacity
        self._rows[: self._size] = rows
        self.cut()

    def _extend(self, step: Transitions) -> None:
        """Adds a step to the n-step returns that are still growing."""
        ages, envs = (self._growing >= 0).nonzero(as_tuple=True)
        places = self._growing[ages, envs]
        held = self._columns
        discounts = held.discounts[places]
        held.rewards[places] += discounts * step.rewards[envs]
        held.discounts[places] = discounts * step.discounts[envs]
        held.next_obs[places] = step.next_obs[envs]

    def _as_transitions(self, rows: Tensor) -> Transitions:
        obs, actions, rewards, discounts, next_obs = rows.split_with_sizes(self._widths, 1)
        return Transitions(obs, actions, rewards[:, 0], discounts[:, 0], next_obs)

"""Transitions for an off-policy learner, in one preallocated tensor on its device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.buffer.ring import Ring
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
    a valid, if shorter, return at any time, and a batch is a single gather. Neither `add` nor `sample` makes the
    host wait for the device.
    """

    def __init__(
        self, capacity: int, obs_dim: int, n_act: int, num_envs: int, n_steps: int, device: torch.device
    ) -> None:
        if capacity < n_steps * num_envs:
            raise UserError(f"buffer_size is {capacity}, but must hold {n_steps} steps of {num_envs} environments.")
        self._widths = [obs_dim, n_act, 1, 1, obs_dim]
        try:
            self._ring = Ring(capacity, sum(self._widths), device)
        except RuntimeError:
            size = f"{4 * capacity * sum(self._widths) / 1e9:,.1f} GB"
            raise UserError(f"buffer_size = {capacity} takes {size}, which {device} does not have free.") from None
        self._columns = self._as_transitions(self._ring.rows)
        # For each age and environment, the row that its next step extends. Where there is none, the ring's spare.
        self._growing = torch.full((n_steps - 1, num_envs), self._ring.spare, device=device)

    def __len__(self) -> int:
        return len(self._ring)

    def saved_bytes(self, more: int) -> int:
        """The size of its state once that many more transitions have come."""
        return min(len(self) + more, self._ring.capacity) * self._ring.rows[0].nbytes

    def add(self, step: Transitions, ended: Tensor, usable: Tensor) -> None:
        """Takes one step of every environment. One that is not `usable` is left out, and extends nothing."""
        places = self._ring.append(torch.column_stack(step), usable)
        if len(self._growing):
            self._growing.masked_fill_(~usable, self._ring.spare)
            self._extend(step)
            self._growing.copy_(torch.cat([places[None], self._growing[:-1]]).masked_fill_(ended, self._ring.spare))

    def cut(self) -> None:
        """Says that the next step may not follow from the last."""
        self._growing.fill_(self._ring.spare)

    def clear(self) -> None:
        self._ring.clear()
        self.cut()

    def sample(self, quantiles: Tensor) -> Transitions:
        """The transitions at these quantiles of age: from 0, the oldest, to just under 1, the newest."""
        return self._as_transitions(self._ring.at(quantiles))

    def state_dict(self) -> dict[str, Any]:
        rows, next_place = self._ring.held()
        return {"rows": rows, "next": next_place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces what it holds. If there is less room now, the newest rows are kept."""
        self._ring.restore(state["rows"], state["next"])
        self.cut()

    def _extend(self, step: Transitions) -> None:
        """Adds a step to the n-step returns that are still growing."""
        places = self._growing
        held = self._columns
        discounts = held.discounts[places]
        held.rewards[places] += discounts * step.rewards
        held.discounts[places] = discounts * step.discounts
        held.next_obs[places] = step.next_obs

    def _as_transitions(self, rows: Tensor) -> Transitions:
        obs, actions, rewards, discounts, next_obs = rows.split_with_sizes(self._widths, 1)
        return Transitions(obs, actions, rewards[:, 0], discounts[:, 0], next_obs)
